"""The one way in which the library and its plugins write a file."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

File: TypeAlias = str | os.PathLike[str] | io.BufferedIOBase


@contextmanager
def write_atomically(file: File, suffix: str = "") -> Iterator[io.BufferedIOBase]:
    """Open a binary file that takes its name only once it is complete. If writing fails, an earlier file stays whole.

    Args:
        file: The path. Missing folders are made, and an earlier file's permissions are kept. A file that is already
            open is used as it is.
        suffix: Added to a path that has none.
    """
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file) if Path(file).suffix else Path(f"{os.fspath(file)}{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as out:
            if path.exists():
                shutil.copymode(path, partial)
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
