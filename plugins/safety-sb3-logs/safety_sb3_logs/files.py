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
from safety_sb3_logs.bags import Fields, Margin
from safety_sb3_logs.log import Log
from safety_sb3_logs.own_columns import OwnColumns

NOTES = logging.getLogger("safety_sb3_logs")
_ARRAYS = ("episode", "obs", "action", "g")


def read_log(
    path: str | os.PathLike[str],
    decimal: str | None = None,
    *,
    encoding: str = "utf-8",
    obs: Fields | None = None,
    action: Fields | None = None,
    g: Margin | None = None,
    l: Margin | None = None,
    episode: str | None = None,
    time: str | None = None,
    rate: float | None = None,
    time_unit: str | None = None,
    max_age: float | None = None,
) -> Log:
    """Read an NPZ or a CSV file of at most 100 MB. How a CSV was read is told to the logger `safety_sb3_logs`.

    The keywords from `obs` on are for a CSV whose columns have other names than ours.

    Args:
        path: The file. Unless its name ends in `.npz`, it is taken as CSV.
        decimal: `"."` or `","`, for a CSV whose numbers leave the decimal mark open. The other then groups thousands.
        encoding: A CSV's encoding, such as `"cp1252"` or `"utf-16"`.
        obs: The observation's columns in order. A unit in brackets may be left out.
        action: Those of the action.
        g: Columns whose minimum is the safety margin, or a function from rows of observations to margins.
        l: The same for the target margin.
        episode: The column of the episodes. Without one, the file is one episode.
        time: The column of the time, if it is not named `time`, `timestamp` or the like.
        rate: Resample to this many rows a second, as `read_bag` does. By default each row is a step.
        time_unit: With `rate`, one of `"s"`, `"ms"`, `"us"` and `"ns"`, unless the column's name gives it.
        max_age: With `rate`, the seconds for which a value is held.
    """
    file, named = LogFile(path, decimal, encoding), (obs, action, g, l, episode, time, time_unit, rate, max_age)
    return file.read() if all(one is None for one in named) else file.read_as(OwnColumns(*named))


def add_to_log(path: str | os.PathLike[str], log: Log, decimal: str | None = None, *, encoding: str = "utf-8") -> Log:
    """Write a log, after the episodes that the file already has. If that fails, the file stays as it was.

    A CSV keeps all its text, and gets the new rows in its own style. An NPZ keeps any further arrays.

    Args:
        path: The file: NPZ if its name ends in `.npz`, and otherwise CSV.
        log: The new episodes. In a file that exists, they get the next numbers.
        decimal: As in `read_log`.
        encoding: Likewise.

    Returns:
        All that the file now holds.
    """
    return LogFile(path, decimal, encoding).add(log)


class LogFile:
    """A log's file. It is parsed once, unless another program changes it."""

    _log: Log

    def __init__(self, path: str | os.PathLike[str], decimal: str | None, encoding: str) -> None:
        if decimal not in (None, ".", ","):
            raise s3.ContractError(f"{decimal!r} is no decimal mark. Pass '.' or ','.")
        try:
            "a".encode(encoding)
        except LookupError as error:
            raise s3.ContractError(f"{encoding!r} is no encoding. Pass one such as utf-8 or cp1252.") from error
        self._path, self._decimal, self._encoding = Path(path), decimal, encoding
        self._is_npz = self._path.suffix.lower() == ".npz"
        self._content: bytes | None = None

    @property
    def has_content(self) -> bool:
        """Whether it exists, and is not empty."""
        return self._path.exists() and self._path.stat().st_size > 0

    def read(self) -> Log:
        """What it holds now."""
        require_small(path := self._path, path.stat().st_size)
        if (content := path.read_bytes()) == self._content:
            return self._log
        if self._is_npz:
            self._arrays = read_arrays(path)
            self._log = _from_arrays(self._arrays, path)
        else:
            self._log, self._layout, notes = csv_file.read(self._decoded(content), str(path), self._decimal)
            for note in notes:
                NOTES.info("%s: %s.", path.name, note)
        self._content = content
        return self._log

    def read_as(self, columns: OwnColumns) -> Log:
        """What it holds in the user's own columns."""
        require_small(path := self._path, path.stat().st_size)
        if self._is_npz:
            raise s3.ContractError(f"{path} is an NPZ file, which has no columns to name. Leave those keywords out.")
        return columns.read(self._decoded(path.read_bytes()), str(path), self._decimal)

    def _decoded(self, content: bytes) -> str:
        if content.startswith(b"PK\x03\x04"):
            raise s3.ContractError(
                f"{self._path} is a workbook or an archive. Save it as CSV, or if it is NPZ, name it .npz."
            )
        try:
            return content.decode(self._encoding)
        except UnicodeDecodeError as error:
            raise s3.ContractError(
                f"{self._path} is not {self._encoding} text (at byte {error.start:,}). Save it as CSV UTF-8, or name "
                "its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from error

    def add(self, log: Log) -> Log:
        """Write more episodes, and return all."""
        (path := self._path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            earlier = self.read() if self.has_content else None
            whole = log if earlier is None else earlier.merged(log)
            if self._is_npz:
                content = _as_npz(whole, {} if earlier is None else self._arrays)
            else:
                content = self._encoded(csv_file.whole(log) if earlier is None else self._text_with(earlier, log))
            require_small(f"With the new episodes, {path}", len(content))
            with s3.write_atomically(path) as file:
                file.write(content)
        return whole

    def _text_with(self, earlier: Log, log: Log) -> str:
        if self._layout.ends_in_quote:
            raise s3.ContractError(f"{self._path} ends within a quote, which would swallow the new rows. Close it.")
        text = self._decoded(self._content or b"")
        text += self._layout.newline * (not text.endswith(("\n", "\r")))
        return text + csv_file.rows_of(earlier.continuation(log), self._layout)

    def _encoded(self, text: str) -> bytes:
        try:
            return text.encode(self._encoding)
        except UnicodeEncodeError as error:
            raise s3.ContractError(
                f"{self._encoding} lacks {text[error.start]!r}, which the log has. Use utf-8."
            ) from error


def _as_npz(log: Log, kept: dict[str, Any]) -> bytes:
    arrays = {name: getattr(log, name) for name in (*_ARRAYS, "l", "names") if getattr(log, name) is not None}
    arrays["episode"] = np.array(log.episode.tolist())
    if any(str(text).endswith("\0") for text in (*log.names, *log.episode[log.is_last])):
        raise s3.ContractError(
            "A name or a label ends in a NUL character, which NumPy would drop. Strip it, or use CSV."
        )
    arrays["format_version"] = 1
    np.savez(buffer := io.BytesIO(), **kept | arrays)
    return buffer.getvalue()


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
