"""The checkpoint file: SB3's zip with one more entry, the manifest."""

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch as th

from safety_sb3._torch import widest_float
from safety_sb3.errors import ContractError
from safety_sb3.files import limits
from safety_sb3.files.atomic import File, write_atomically

MANIFEST = "safety_sb3.json"
FORMAT_VERSION = 3


class DamagedError(ContractError):
    """A checkpoint's contents are not what `save` wrote."""


def write_checkpoint(file: File, sb3_zip: io.BytesIO, manifest: dict[str, Any]) -> None:
    """Add the manifest to SB3's zip and write it out. A file of that name stays whole until the new one is."""
    with zipfile.ZipFile(sb3_zip, "a") as archive:
        text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1, allow_nan=False)
        archive.writestr(MANIFEST, text)
    with write_atomically(file, ".zip") as out:
        out.write(sb3_zip.getbuffer())


def locate(file: File) -> Any:
    """The file to read. As in SB3, a path may leave out `.zip`."""
    if not isinstance(file, str | os.PathLike):
        return file
    for path in (Path(file), Path(f"{os.fspath(file)}.zip")):
        if path.is_file():
            return path
    raise FileNotFoundError(f"There is no checkpoint at {os.fspath(file)}, with or without .zip.")


class Checkpoint:
    """An open checkpoint, whose `manifest` is in a format that this version reads."""

    def __init__(self, file: File, archive: zipfile.ZipFile, max_bytes: int) -> None:
        self._archive, self._max_bytes = archive, max_bytes
        if MANIFEST not in archive.namelist():
            raise ContractError(f"{file} has no safety_sb3 manifest. Open a stock SB3 model with its own class.")
        self._require_small(archive)
        limits.require_within("its manifest's bytes", self.size_of(MANIFEST), limits.MANIFEST_BYTES)
        self.manifest = limits.parsed_manifest(self._read(MANIFEST))
        if self.manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ContractError(
                f"{file} is in checkpoint format {self.manifest['format_version']!r}, and this version reads "
                f"formats up to {FORMAT_VERSION}. Upgrade safety_sb3."
            )

    def _require_small(self, archive: zipfile.ZipFile) -> None:
        size = sum(entry.file_size for entry in archive.infolist())
        limits.require_within("its unpacked bytes", size, self._max_bytes, "If that is right, pass a higher max_bytes.")

    def _read(self, name: str) -> bytes:
        # Asking for the declared size keeps an entry that lies about it from being unpacked in full.
        with self._archive.open(name) as entry:
            return entry.read(self.size_of(name) + 1)

    def inner(self, name: str) -> io.BytesIO:
        """An entry that is a checkpoint itself, and holds no further one."""
        with zipfile.ZipFile(entry := io.BytesIO(self._read(name))) as archive:
            if any(inner.endswith(".zip") for inner in archive.namelist()):
                raise ValueError(f"{name} holds checkpoints of its own")
        return entry

    def size_of(self, name: str) -> int:
        """An entry's unpacked bytes."""
        return self._archive.getinfo(name).file_size

    def size_of_tensors(self) -> int:
        """The unpacked bytes of all that SB3 stored as tensors. A learner may keep networks beside its policy."""
        return sum(entry.file_size for entry in self._archive.infolist() if entry.filename.endswith(".pth"))

    def tensors(self, name: str, device: th.device) -> Any:
        """What SB3 stored under this name, if it is only tensors and plain data."""
        stored = io.BytesIO(self._read(f"{name}.pth"))
        # torch's file is a zip too.
        with zipfile.ZipFile(stored) as inner:
            self._require_small(inner)
        stored.seek(0)
        data = th.load(stored, map_location=device if widest_float(device) is th.float64 else "cpu", weights_only=True)
        limits.check_tensors(data, self._max_bytes)
        return data


# What reading a zip, and building objects from its contents, can raise when those are not what `save` wrote.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, pickle.UnpicklingError, MemoryError, ArithmeticError),
    *(AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
)


@contextmanager
def open_checkpoint(file: File, max_bytes: int = limits.MAX_BYTES) -> Iterator[Checkpoint]:
    """The checkpoint. Whatever its contents break within the block is reported as damage."""
    with damage_reported(file, "checkpoint"), zipfile.ZipFile(locate(file)) as archive:
        yield Checkpoint(file, archive, max_bytes)


@contextmanager
def damage_reported(file: File, what: str) -> Iterator[None]:
    """Turns what a file's contents break into an error that names the file and the cause."""
    try:
        yield
    except ContractError:
        raise
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        if isinstance(error, pickle.UnpicklingError):
            # torch's own text advises switching the protection off.
            cause = "its weights hold something other than tensors"
        raise DamagedError(f"{file} is damaged, cut off or no {what} ({cause}). Use another copy.") from error
