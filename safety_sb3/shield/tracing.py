"""A filter's step as a module of flat tensors, which is what torch's exporters take."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch as th
from torch import nn

from safety_sb3._observations import from_parts, parts
from safety_sb3._swap import swapped
from safety_sb3.controller import Controller, observed_space
from safety_sb3.shield.decision import Decision, FilterState


class Function(nn.Module):
    """A function of tensors, with the controller whose weights it reads."""

    def __init__(self, model: Controller, function: Callable[..., Sequence[th.Tensor]]) -> None:
        super().__init__()
        self.model, self.function, self.training = model, function, False

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        return tuple(self.function(*tensors))


def frozen_trial(shield: Any) -> Any:
    """A filter on trial, around a frozen copy of its controller on the CPU."""
    vars(twin := shield.on_trial()).update(_pinned=shield.controller.snapshot())
    return twin


def present(state: FilterState) -> list[th.Tensor]:
    """The fields that are not None."""
    return [rows for rows in state if rows is not None]


def filled(like: FilterState, tensors: Sequence[Any]) -> FilterState:
    """The inverse of `present`."""
    waiting = iter(tensors)
    return FilterState(*(None if rows is None else next(waiting) for rows in like))


def whole_step(shield: Any) -> Function:
    """From the observation's parts, the proposals and the state, to the decision and the next state."""
    space, like = observed_space(shield.controller), shield.initial_state()
    keys = list(parts(space))

    def step(*tensors: th.Tensor) -> list[th.Tensor]:
        obs, (proposals, *state) = from_parts(dict(zip(keys, tensors, strict=False)), space), tensors[len(keys) :]
        decision, after = shield.step(filled(like, state), obs, proposals)
        return [*decision, *present(after)]

    return Function(shield.controller, step)


def unpacked(like: FilterState, outputs: Sequence[Any]) -> tuple[Decision, FilterState]:
    """What `whole_step` gave."""
    n = len(Decision._fields)
    return Decision(*outputs[:n]), filled(like, [*map(th.as_tensor, outputs[n:])])


def free_batch(n_inputs: int) -> Any:
    """The `dynamic_shapes` of a `Function`: one dimension on the first input, which the others are found to share."""
    return (({0: th.export.Dim("batch")}, *[{0: th.export.Dim.DYNAMIC}] * (n_inputs - 1)),)


@contextmanager
def tracing() -> Iterator[None]:
    """No argument checks in torch's distributions, which branch on values, and none of the exporters' chatter."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    with th.no_grad(), warnings.catch_warnings(), swapped(th.distributions.Distribution, _validate_args=False):
        warnings.filterwarnings("ignore", module=r"torch\.|onnx|copyreg|contextlib")
        warnings.filterwarnings("ignore", category=th.jit.TracerWarning)
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        for logger in levels:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def session_for(content: bytes) -> Any:
    """An ONNX graph in onnxruntime. Ours are too small to gain from more than one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_pattern = 1, 3, False
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
