"""`load_c`."""

import ctypes
import json
import os
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_deploy import compiler
from safety_sb3_deploy.exporting import DESCRIPTION, FORMAT_VERSION


def load_c(
    folder: str | os.PathLike[str], model: Any, *, certificate: s3.Certificate | None = None
) -> s3.ExportedFilter:
    """Compile an export for this machine, and load it as a filter, which `evaluate` and `certify` take.

    This runs the C code in the folder, so load only what you trust. The compiler is the variable `CC`, or else `cc`.

    Args:
        folder: What `export_c` wrote.
        model: The model that it was exported from. It values the starts, and on a game plays the adversary.
        certificate: What `certify` returned for this code.
    """
    if not (path := Path(folder) / DESCRIPTION).is_file():
        raise s3.ContractError(f"{folder} has no {DESCRIPTION}. Pass a folder that export_c wrote.")
    try:
        description = json.loads(path.read_bytes())
        if description["format_version"] != FORMAT_VERSION:
            raise s3.ContractError(f"{path} is in a later format. Upgrade safety-sb3-deploy.")
        prefix, weights, threshold, settings = (
            description[k] for k in ("prefix", "weights_sha256", "threshold", "filter")
        )
        kind = {"BarrierFilter": s3.BarrierFilter, "ValueFilter": s3.ValueFilter}[settings.pop("kind")]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise s3.ContractError(f"{path} is damaged ({error!r}). Export the filter anew.") from error
    if s3.ValueFilter(model).controller.fingerprint() != weights:
        raise s3.ContractError(f"{folder} was exported from other weights. Pass that model, or export this one.")
    source, header = ((Path(folder) / f"{prefix}.{ending}").read_text() for ending in "ch")
    original, library = kind(model, threshold, **settings), Library(prefix, source, header)
    return s3.ExportedFilter(original, library, compiler.code_hash(source, header), certificate=certificate)


@lru_cache(8)
def _compiled(prefix: str, source: str, header: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (file := Path(scratch, f"{prefix}.c")).write_text(source)
        file.with_suffix(".h").write_text(header)
        step = ctypes.CDLL(str(compiler.build(file.with_suffix(".so"), "-shared", "-fPIC", file)))[f"{prefix}_step"]
    step.argtypes = [ctypes.c_void_p] * 4
    return step


class Library:
    """The compiled code, as a function of batches. A copy in another process compiles it again."""

    def __init__(self, prefix: str, source: str, header: str) -> None:
        self._arguments = prefix, source, header
        self._step = _compiled(prefix, source, header)

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, self._arguments

    def __call__(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        action, memory = np.array(feed["action"], np.float32, order="C"), feed.get("state")
        obs = np.hstack([rows for name, rows in feed.items() if name.startswith("obs")]).astype(np.float32, order="C")
        fields: list[Any] = [("value", np.float32), ("intervened", np.intc)]
        states = np.zeros(len(obs), fields + ([] if memory is None else [("memory", np.float32, memory.shape[1:])]))
        states["intervened"] = feed.get("latched", 0)
        if memory is not None:
            states["memory"] = memory
        # The safe action takes the proposal's place.
        for pointers in zip(*map(_addresses, (states, obs, action, action)), strict=True):
            self._step(*pointers)
        return [action, *(states[name].copy() for name in states.dtype.names or ())]


def _addresses(rows: np.ndarray) -> range:
    return range(rows.ctypes.data, rows.ctypes.data + rows.nbytes, rows[:1].nbytes or 1)
