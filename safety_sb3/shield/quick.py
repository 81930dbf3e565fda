"""A filter's step in onnxruntime, for a control loop. On a few rows, torch spends its time between the operations."""

import io
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, parts, storage_dtype
from safety_sb3._swap import has_swapped_methods
from safety_sb3._torch import has_forward_hooks, outside_inference_mode
from safety_sb3.controller import Controller, Learned, observed_space
from safety_sb3.errors import one_line
from safety_sb3.shield.decision import Decision, FilterState
from safety_sb3.shield.tracing import frozen_trial, present, session_for, tracing, unpacked, whole_step
from safety_sb3.shield.vouching import is_built_in

FEW = 32
"""The most rows that it compiles for. A graph seeks a better action in every row, and torch only where needed."""


class Quick:
    """It compiles once, at the first step of a few rows, so that no later step stalls. After a change it declines."""

    def __init__(self) -> None:
        self._is_new, self._n = True, -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Quick, ()

    def step(
        self, shield: Any, model: Controller, state: FilterState, obs: Obs, proposals: np.ndarray
    ) -> tuple[Decision, FilterState] | None:
        """The filter's step with a decision of arrays, or None if torch must take it."""
        if self._is_new and len(proposals) <= FEW:
            shield.require_ready()
            self._is_new = False
            if _suits(shield, model):
                self._compile(shield, shield.controller, len(proposals))
        if len(proposals) != self._n or _stamp(shield, model) != self._stamp:
            return None
        given, held = parts(obs), present(state)
        seen = [given[key].numpy() for key in self._types]
        # A cast would turn 0.5 into a category.
        if len(held) != self._n_held or any(
            a.dtype.kind == "f" != b.kind for a, b in zip(seen, self._types.values(), strict=True)
        ):
            return None
        with np.errstate(over="ignore"):
            inputs = [*map(np.asarray, seen, self._types.values()), proposals, *map(th.Tensor.numpy, held)]
        return unpacked(self._like, self._session.run(self._outputs, {name: inputs[i] for i, name in self._read}))

    @outside_inference_mode()
    def _compile(self, shield: Any, model: Controller, n: int) -> None:
        spaces, self._like = parts(observed_space(model)), shield.initial_state(n)
        obs = [th.zeros(n, *own.shape, dtype=storage_dtype(own)) for own in spaces.values()]
        inputs = *obs, self._like.last_action.clone(), *present(self._like)
        content, names = io.BytesIO(), [f"input{i}" for i in range(len(inputs))]
        th.onnx.register_custom_op_symbolic("aten::sinh", lambda graph, x: graph.op("Sinh", x), 9)
        try:
            with tracing():
                # The newer exporter takes some twenty times as long.
                th.onnx.export(whole_step(frozen_trial(shield)), inputs, content, input_names=names, dynamo=False)  # type: ignore[arg-type]
        except th.onnx.errors.UnsupportedOperatorError as error:
            warnings.warn(f"The filter runs in torch, which is slower. {one_line(error)}", stacklevel=6)
            return
        self._session, self._n, self._n_held = session_for(content.getvalue()), n, len(present(self._like))
        self._types = {key: rows.numpy().dtype for key, rows in zip(spaces, obs, strict=True)}
        self._read = [(names.index(one.name), one.name) for one in self._session.get_inputs()]
        self._outputs = [one.name for one in self._session.get_outputs()]
        # It settles what training left waiting, which would otherwise count as a change.
        model.known_range()
        self._stamp = _stamp(shield, model)


def _suits(shield: Any, model: Controller) -> bool:
    """A trace is complete only for code that is known not to branch on values."""
    is_plain = shield.kind == type(shield).__name__ in ("BarrierFilter", "ValueFilter", "Combination")
    is_plain = is_plain and is_built_in(shield)
    is_plain = is_plain and not has_swapped_methods(shield) and isinstance(model, Learned) and model.is_plain()
    return is_plain and model.device.type == "cpu" and all(map(find_spec, ("onnx", "onnxruntime")))


def _stamp(shield: Any, model: Controller) -> Any:
    # A filter whose method is replaced gains an attribute.
    own = shield.threshold, shield.latch, shield.settings(), len(vars(shield)), shield.certificate
    # With a certificate, the graph holds the very weights that it names.
    return model, own, shield.certificate or (model.revision(), model.mode, has_forward_hooks())
