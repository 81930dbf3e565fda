"""An exported filter, in onnxruntime."""

import json
import math
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from safety_sb3_ros.errors import SetupError

_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}
_NO_CHOICE = -(2**31)
_REMEDY = "Write it with: safety-sb3 export-ros FILTER"


class Verdict(NamedTuple):
    """`action` is None if the filter has none. `covered` is None if the graph cannot tell."""

    action: np.ndarray | None
    value: float
    cause: str
    covered: bool | None


class Graph:
    """One machine's filter, with its latch and its memory.

    Args:
        path: What `export_onnx` or `export` wrote. Anything else is taken as a saved filter, and exported first.
    """

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        content = path.read_bytes() if path.suffix.lower() == ".onnx" else _exported(path)
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no other base
            raise SetupError(f"{path} is no graph that onnxruntime can run ({error}). {_REMEDY}") from error
        told, inputs = self._session.get_modelmeta().custom_metadata_map, self._session.get_inputs()
        if "filter" not in told or any(isinstance(one.shape[0], int) and one.shape[0] != 1 for one in inputs):
            raise SetupError(f"{path} holds no filter, or one for a larger batch. {_REMEDY}")
        if not any(one.name == "obs" and one.type == "tensor(float)" for one in inputs):
            raise SetupError(
                f"The filter in {path} observes a Dict, an image or a category. Use one on a Box of floats."
            )
        self._blank: dict[str, np.ndarray] = {
            one.name: np.zeros([1, *one.shape[1:]], _TYPES[one.type]) for one in inputs
        }
        self._outputs = [one.name for one in self._session.get_outputs()]
        self.n_obs, self.n_action = self._blank["obs"].size, self._blank["action"].size
        self.has_memory, self.emergency_action = "state" in self._blank, json.loads(told["filter"])["emergency_action"]
        self.parameters: dict[str, list[float]] = json.loads(told.get("parameters", "{}"))
        proof = json.loads(told.get("certificate", "{}"))
        self._start_level = proof.get("start_level", proof.get("threshold"))
        # The first run is the slowest.
        self._session.run(None, self._blank)
        self._carried: dict[str, np.ndarray] = {}

    def forget(self, *, latch: bool) -> None:
        """Clear the memory, and perhaps open the latch."""
        self._carried = {name: rows for name, rows in self._carried.items() if name == "latched" and not latch}

    def step(self, obs: np.ndarray, proposal: np.ndarray, parameters: Mapping[str, float], latches: bool) -> Verdict:
        """Filter a flat proposal at a finite observation. If the proposal is not finite, the fallback acts."""
        feed = self._blank | self._carried
        is_sound = bool(np.isfinite(proposal).all())
        if feed["action"].dtype == np.int64 and not (is_sound := is_sound and (proposal % 1 == 0).all()):
            proposal = np.full(self.n_action, _NO_CHOICE)
        given = {"obs": obs, "action": proposal} | {f"parameter.{name}": parameters[name] for name in self.parameters}
        feed |= {name: np.asarray(one, feed[name].dtype).reshape(feed[name].shape) for name, one in given.items()}
        found = dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        action, value = found["safe_action"].ravel().astype(float), found["value"].item()
        if not np.isfinite(action).all() or (action == _NO_CHOICE).any() or found.get("next_n_blind", 0) > 0:
            return Verdict(None, math.nan, "bad input", False)
        if "latched" in feed and latches:
            self._carried["latched"] = found["intervened"]
        if self.has_memory:
            self._carried["state"] = found["next_state"]
        cause = "range" if math.isnan(value) else "latch" if feed.get("latched", False) else "value"
        covered = False if self._start_level is None else None
        if (start := found.get("start.value")) is not None:
            covered = self._start_level is not None and start.item() >= self._start_level
            cause = "outside" if cause == "value" and self.parameters and start.item() < 0 else cause
        return Verdict(action, value, (cause if is_sound else "bad input") * found["intervened"].item(), covered)


def _exported(path: Path) -> bytes:
    if not all(map(find_spec, ("safety_sb3", "torch", "onnx"))):
        raise SetupError(f"{path} is no .onnx file, and a saved filter opens only where safety_sb3[onnx] is. {_REMEDY}")
    import safety_sb3 as s3
    from safety_sb3_ros.exporting import export

    with tempfile.TemporaryDirectory() as folder:
        try:
            export(s3.load_filter(path), file := Path(folder, "shield.onnx"))
        except s3.ContractError as error:
            raise SetupError(str(error)) from error
        return file.read_bytes()
