"""A torch module as plain data: the operations that `torch.export` finds, and its tensors.

Running them again needs none of the module's code. Only torch's own arithmetic can be named.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from safety_sb3.errors import ContractError

_ON_SIZES = {name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv", "neg")}
_WITH_TEXT = {"div", "einsum", "gelu", "pad", "scatter_reduce", "searchsorted", "conv1d", "conv2d", "conv3d"}
"""No other operation is given a string, so that none can be given a file's name."""
_PLAINER = {"lift_fresh_copy.default": "clone.default", "detach_.default": "detach.default"}
"""How torch marks a constant that the code made."""
_CONSTANTS = th.dtype, th.layout, th.memory_format


def recorded(module: nn.Module, examples: Sequence[th.Tensor], shapes: Any) -> tuple[dict[str, Any], list[th.Tensor]]:
    """The operations as JSON data, and the tensors that they read. `shapes` are torch's `dynamic_shapes`."""
    # An empty table keeps the operations as they are, but leaves none that writes in place or switches gradients.
    exported = th.export.export(module, tuple(examples), dynamic_shapes=shapes).run_decompositions({})
    graph, specs = exported.graph, exported.graph_signature.input_specs
    held = exported.state_dict | exported.constants
    targets = {spec.arg.name: spec.target for spec in specs if spec.target is not None}
    steps, inputs, tensors, outputs = dict[str, Any](), [], list[th.Tensor](), []
    for node in graph.nodes:
        if node.op == "output":
            outputs = [one.name for one in node.args[0]]
            if len(outputs) != len(exported.graph_signature.user_outputs):
                raise ContractError("it writes to its inputs or its own tensors")
        elif node.op == "placeholder" and node.name not in targets:
            inputs.append(node.name)
        elif node.op == "placeholder" and node.users:
            steps[node.name] = {"tensor": len(tensors)}
            tensors.append(held[targets[node.name]].detach().clone())
        elif node.op != "placeholder" and node.users:
            name = getattr(node.target, "__name__", str(node.target))
            if node.op != "call_function" or _operation(name) is not node.target:
                raise ContractError(f"it uses {node.target}, which is none of torch's plain operations")
            steps[node.name] = {
                "call": _PLAINER.get(name, name),
                "args": _encoded(node.args),
                "kwargs": _encoded(list(node.kwargs.items())),
            }
    return {"inputs": inputs, "steps": steps, "outputs": outputs}, tensors


def _operation(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(th.ops.aten, packet, None), overload, None) if overload else _ON_SIZES.get(name)


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_encoded, value)]
    if isinstance(value, th.fx.Node):
        return {"step": value.name}
    if isinstance(value, th.device):
        return {"device": None}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


class Operations(nn.Module):
    """What `recorded` gave, ready to run."""

    def __init__(self, data: dict[str, Any], tensors: Sequence[th.Tensor]) -> None:
        super().__init__()
        self.data, self.training = data, False
        for i, tensor in enumerate(tensors):
            self.register_buffer(f"tensor{i}", tensor)
        self._needed = [self._steps_for(name) for name in data["outputs"]]
        for step in data["steps"].values():
            is_known = "tensor" in step or _operation(step["call"]) is not None
            if not is_known or ("call" in step and _has_text(step) and step["call"].split(".")[0] not in _WITH_TEXT):
                raise ContractError(f"The file names the operation {step['call']!r:.80}, which is not run here.")

    def _steps_for(self, output: str) -> set[str]:
        """Those that an output depends on."""
        needed, steps = {output}, self.data["steps"]
        for name in reversed(steps):
            if "call" in steps[name] and name in needed:
                needed |= {name, *_names([steps[name]["args"], steps[name]["kwargs"]])}
        return needed

    def forward(self, inputs: Sequence[th.Tensor], wanted: Sequence[int]) -> list[th.Tensor]:
        """The outputs with these indices."""
        known: dict[str, Any] = dict(zip(self.data["inputs"], inputs, strict=True))
        needed = set().union(*(self._needed[i] for i in wanted))

        def decoded(value: Any) -> Any:
            match value:
                case list():
                    return [*map(decoded, value)]
                case {"step": name}:
                    return known[name]
                case {"device": _}:
                    return inputs[0].device
                case {"torch": name} if isinstance(getattr(th, name), _CONSTANTS):
                    return getattr(th, name)
                case {"float": text}:
                    return float(text)
            return value

        for name, step in self.data["steps"].items():
            if name in needed and "tensor" in step:
                known[name] = self.get_buffer(f"tensor{step['tensor']}")
            elif name in needed:
                call = _converted if step["call"] == "_to_copy.default" else _operation(step["call"])
                known[name] = call(*decoded(step["args"]), **dict(decoded(step["kwargs"])))
        return [known[self.data["outputs"][i]] for i in wanted]


def _converted(tensor: th.Tensor, dtype: Any = None, device: Any = None, **_layout: Any) -> th.Tensor:
    """`aten._to_copy` in the form that torch's exporters know."""
    return tensor.to(device or tensor.device, dtype or tensor.dtype)


def _names(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for one in value for name in _names(one)]
    return [value["step"]] if isinstance(value, dict) and "step" in value else []


def _has_text(step: dict[str, Any]) -> bool:
    waiting = [*step["args"], *(value for _, value in step["kwargs"])]
    while waiting and not isinstance(waiting[-1], str):
        waiting += one if isinstance(one := waiting.pop(), list) else ()
    return bool(waiting)
