"""A filter's ONNX graph for one observation, and cases with which to test a translation of it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import safety_sb3 as s3
from safety_sb3_deploy.program import Tensor, Value, positions

_CASES = 48
_TOLERANCE = 1e-3
"""Of an output's range."""
_NUDGES = 8
IN_C = {
    "action": "action",
    "latched": "intervened",
    "state": "memory",
    "last_action": "last_action",
    "n_blind": "n_blind",
}
"""The arrays of the C function that hold the inputs besides the observation."""


class Graph:
    """What `export_onnx` makes of a filter or a model."""

    def __init__(self, source: Any, folder: Path) -> None:
        path, hold = folder / "graph.onnx", isinstance(source, s3.SafetyFilter)
        s3.export_onnx(source, path, hold=hold, batch_size=1, examples=folder / "examples.npz")
        self.model, self._session = onnx.load(path), onnxruntime.InferenceSession(path.read_bytes())
        self.metadata = {one.key: one.value for one in self.model.metadata_props}
        self.shapes = {one.name: tuple(one.shape) for one in self._session.get_inputs()}
        self.observed = {name: math.prod(shape) for name, shape in self.shapes.items() if name.startswith("obs")}
        self.parameters = [name for name in self.shapes if name.startswith("parameter.")]
        self.outputs = [one.name for one in self._session.get_outputs()]
        with np.load(folder / "examples.npz") as examples:
            self.given = {name: examples[f"in.{name}"] for name in self.shapes}
            self.wanted = {name: _rows(examples[f"out.{name}"]) for name in self.outputs}

    def inputs(self) -> dict[str, Value]:
        """Its inputs, in the arrays of the C function. The parts of an observation follow each other in one."""
        starts = dict(zip(self.observed, np.cumsum([0, *self.observed.values()]), strict=False))
        starts |= {name: i for i, name in enumerate(self.parameters)}
        arrays = IN_C | dict.fromkeys(self.parameters, "parameters")
        return {
            name: Tensor.of(arrays.get(name, "obs"), starts.get(name, 0) + positions(shape))
            for name, shape in self.shapes.items()
        }

    def run(self, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Its outputs as flat rows, for any number of inputs."""
        rows = range(len(next(iter(feed.values()))))
        answers = [self._session.run(None, {name: feed[name][[i]] for name in self.shapes}) for i in rows]
        return dict(zip(self.outputs, (_rows(np.concatenate(one)) for one in zip(*answers, strict=True)), strict=True))


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).astype(np.float32)


def self_test(step: Graph, start: Graph) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Inputs and answers by their names in C, and how far each answer may be off."""
    at_start = {name: rows * 0 if name == "state" else rows for name, rows in step.given.items()}
    wanted = step.wanted | {"start_value": start.run(at_start)["value"]}
    tolerances = {}
    for name, rows in wanted.items():
        # The median, so that a wild input does not widen it.
        sizes = np.ma.median(np.ma.masked_invalid(np.abs(rows)), axis=0).filled(0)
        spans = np.ptp(rows, axis=0) if name == "safe_action" else 4 * sizes
        tolerances[name] = _TOLERANCE * (spans + 1e-3)
    if "next_state" in wanted:
        tolerances["next_state"] = tolerances["next_state"].clip(min=tolerances["safe_action"].max())

    # A case whose answer changes with the last digits of its input is a tie, which rounding may decide either way.
    is_clear, rng = np.ones(len(wanted["value"]), bool), np.random.default_rng(0)
    for _ in range(_NUDGES):
        factors = {name: rng.normal(1, 2e-6, step.given[name].shape) for name in step.observed}
        nudged = {name: (step.given[name] * factors[name]).astype(np.float32) for name in factors}
        got = step.run(step.given | {name: rows for name, rows in nudged.items() if step.given[name].dtype.kind == "f"})
        for name in ("safe_action", "value", "intervened"):
            is_clear &= np.isclose(got[name], wanted[name], 0, tolerances[name] / 4, equal_nan=True).all(1)
    if is_clear.sum() < _CASES:
        raise s3.ContractError(
            "The filter's answers hang on the last digits of its inputs. Train or refine it further."
        )
    names = IN_C | {"latched": "latched"}
    given = {names[name]: _rows(rows) for name, rows in step.given.items() if name in names}
    cases = {"obs": np.hstack([_rows(step.given[name]) for name in step.observed]), **given, **wanted}
    if step.parameters:
        cases["parameters"] = np.hstack([_rows(step.given[name]) for name in step.parameters])
    del tolerances["intervened"], tolerances["next_n_blind"], tolerances["next_last_action"]
    # From the end, where the unusable ones are, and in turns, so that a rare decision is tested too.
    clear = np.flatnonzero(is_clear)[::-1]
    steps_in = wanted["intervened"][clear, 0] > 0
    chosen = clear[np.argsort(np.where(steps_in, steps_in.cumsum(), (~steps_in).cumsum()), kind="stable")[:_CASES]]
    return {name: rows[chosen] for name, rows in cases.items()}, tolerances
