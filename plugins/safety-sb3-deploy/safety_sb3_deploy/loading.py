"""`load_c`."""

import ctypes
import json
import os
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import safety_sb3 as s3
from safety_sb3_deploy import compiler

DESCRIPTION, FORMAT_VERSION = "filter.json", 2
"""The code of format 1 does not hold its last action."""


def load_c(
    folder: str | os.PathLike[str], model: Any, *, certificate: s3.Certificate | None = None
) -> s3.ExportedFilter:
    """Compile an export for this machine, and load it as a filter, which `evaluate` and `certify` take.

    This runs the C code in the folder, so load only what you trust. The compiler is the variable `CC`, or else `cc`.

    Args:
        folder: What `export_c` wrote.
        model: The filter that was exported, or its model. It values the starts, and on a game plays the adversary.
        certificate: What `certify` returned for this code.
    """
    if not (path := Path(folder) / DESCRIPTION).is_file():
        raise s3.ContractError(f"{folder} has no {DESCRIPTION}. Pass a folder that export_c wrote.")
    try:
        description = json.loads(path.read_bytes())
        if (version := description["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise s3.ContractError(f"{path} is in a later format. Upgrade safety-sb3-deploy.")
        prefix, weights, threshold, settings = (
            description[k] for k in ("prefix", "weights_sha256", "threshold", "filter")
        )
        original = _Described(model.controller if isinstance(model, s3.SafetyFilter) else model, threshold, **settings)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise s3.ContractError(f"{path} is damaged ({error!r}). Export the filter anew.") from error
    if original.controller.fingerprint() != weights:
        raise s3.ContractError(f"{folder} was exported from other weights. Pass that model, or export this one.")
    source, header = ((Path(folder) / f"{prefix}.{ending}").read_text() for ending in "ch")
    digest, options = compiler.code_hash(source, header), {"start_level": description.get("start_level")}
    library = Library(prefix, source, header)
    return s3.ExportedFilter(original, library, digest, certificate=certificate, hold=version > 1, **options)


class _Described(s3.SafetyFilter):
    """The filter as `filter.json` has it. Its rule is in the code, so a user's class need not be at hand."""

    def __init__(self, model: Any, threshold: float, /, kind: str, latch: bool, **settings: Any) -> None:
        own = {name: settings.get(name) for name in ("release", "emergency_action", "hold_steps")}
        super().__init__(model, threshold, latch=latch, **own)
        self._kind, self._settings = kind, settings

    @property
    def kind(self) -> str:
        return self._kind

    def settings(self) -> dict[str, Any]:
        return self._settings

    def judge(self, case: Any) -> NoReturn:
        raise s3.ContractError("The rule is inside the exported code. Call what load_c returned.")


@lru_cache(8)
def _compiled(prefix: str, source: str, header: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (file := Path(scratch, f"{prefix}.c")).write_text(source)
        file.with_suffix(".h").write_text(header)
        return ctypes.CDLL(str(compiler.build(file.with_suffix(".so"), "-shared", "-fPIC", file)))[f"{prefix}_step"]


class Library:
    """The compiled code, as a function of batches. A copy in another process compiles it again."""

    def __init__(self, prefix: str, source: str, header: str) -> None:
        self._arguments = prefix, source, header
        self._step = _compiled(prefix, source, header)

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, self._arguments

    def __call__(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        action, memory = np.array(feed["action"], np.float32, order="C"), feed.get("state", np.empty((1, 0)))
        obs = np.hstack([rows for name, rows in feed.items() if name.startswith("obs")]).astype(np.float32, order="C")
        # The header's struct. That of format 1 ends with the memory.
        fields: list[Any] = [("value", np.float32), ("latched", np.intc), ("state", np.float32, memory.shape[1:])]
        fields += [("n_blind", np.intc), ("must_stop", np.intc), ("last_action", np.float32, action.shape[1:])]
        states, carried = (
            np.zeros(len(obs), fields),
            [one for one in ("last_action", "n_blind", "state") if one in feed],
        )
        for name in ("latched", *carried):
            states[name] = feed.get(name, 0)
        parameters = [rows.tolist() for name, rows in feed.items() if name.startswith("parameter.")]
        self._step.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_float] * len(parameters)
        # The safe action takes the proposal's place.
        for arguments in zip(*map(_addresses, (states, obs, action, action)), *parameters, strict=True):
            self._step(*arguments)
        return [action, *(states[name].copy() for name in ("value", "latched", *carried))]


def _addresses(rows: np.ndarray) -> range:
    return range(rows.ctypes.data, rows.ctypes.data + rows.nbytes, rows[:1].nbytes or 1)
