"""Read a log, and add to one."""

import io
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import safety_sb3 as s3
from safety_sb3_logs import csv_file
from safety_sb3_logs.archives import read_arrays, require_small
from safety_sb3_logs.log import Log

NOTES = logging.getLogger("safety_sb3_logs")
_ARRAYS = ("episode", "obs", "action", "g")


def read_log(path: str | os.PathLike[str], decimal: str | None = None) -> Log:
    """Read an NPZ or a CSV file of at most 100 MB. How a CSV was read is told to the logger `safety_sb3_logs`.

    Args:
        path: The file. Unless its name ends in `.npz`, it is taken as CSV.
        decimal: `"."` or `","`, for a CSV whose numbers leave the decimal mark open. The other then groups thousands.
    """
    return _opened(Path(path), decimal)[0]


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _opened(path: Path, decimal: str | None) -> tuple[Log, Any]:
    """The log, and an NPZ's arrays or a CSV's layout."""
    if decimal not in (None, ".", ","):
        raise s3.ContractError(f"{decimal!r} is no decimal mark. Pass '.' or ','.")
    require_small(path, path.stat().st_size)
    if _is_npz(path):
        return _from_arrays(arrays := read_arrays(path), path), arrays
    if (content := path.read_bytes()).startswith(b"PK\x03\x04"):
        raise s3.ContractError(f"{path} is a workbook or an archive. Save it as CSV, or if it is NPZ, name it .npz.")
    log, layout, notes = csv_file.read(content, str(path), decimal)
    for note in notes:
        NOTES.info("%s: %s.", path.name, note)
    return log, layout


def _from_arrays(arrays: dict[str, np.ndarray], path: Path) -> Log:
    if np.ravel(arrays.get("format_version", 1)).tolist() != [1]:
        raise s3.ContractError(f"{path} is in a later format. Upgrade safety-sb3-logs.")
    if absent := [name for name in _ARRAYS if name not in arrays]:
        raise s3.ContractError(
            f"{path} has no array {' or '.join(absent)}. A log has {', '.join(_ARRAYS)} and optionally l."
        )
    try:
        names = tuple(map(str, arrays.get("names", ())))
        return Log(**{name: arrays[name] for name in _ARRAYS}, l=arrays.get("l"), names=names)
    except s3.ContractError as error:
        raise s3.ContractError(f"{path}: {error}") from error


def add_to_log(path: str | os.PathLike[str], log: Log, decimal: str | None = None) -> Log:
    """Write a log, after the episodes that the file already has. If that fails, the file stays as it was.

    A CSV keeps every byte, and gets the new rows in its own style. An NPZ keeps any further arrays.

    Args:
        path: The file: NPZ if its name ends in `.npz`, and otherwise CSV.
        log: The new episodes. In a file that exists, they get the next numbers.
        decimal: As in `read_log`.

    Returns:
        All that the file now holds.
    """
    (path := Path(path).resolve()).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        kept: Any
        earlier, kept = _opened(path, decimal) if path.exists() and path.stat().st_size else (None, None)
        whole = log if earlier is None else earlier.merged(log)
        if _is_npz(path):
            arrays = {
                name: getattr(whole, name) for name in (*_ARRAYS, "l", "names") if getattr(whole, name) is not None
            }
            arrays["episode"] = np.array(whole.episode.tolist())
            np.savez(buffer := io.BytesIO(), **(kept or {}) | arrays | {"format_version": 1})
            content = buffer.getvalue()
        elif earlier is None:
            layout = csv_file.Layout(["episode", *log.columns()])
            content = f"{','.join(layout.header)}\n".encode() + csv_file.rows_of(log, layout)
        else:
            content, newline = path.read_bytes(), kept.newline.encode(kept.encoding)
            content += newline * (not content.endswith(newline)) + csv_file.rows_of(earlier._continued_by(log), kept)
            if len(csv_file.read(content, str(path), kept.decimal)[0].g) != len(whole.g):
                raise s3.ContractError(
                    f"{path} would not read back with the new rows. Look for a lone quote at its end."
                )
        require_small(f"With the new episodes, {path}", len(content))
        with s3.write_atomically(path) as file:
            file.write(content)
    return whole
