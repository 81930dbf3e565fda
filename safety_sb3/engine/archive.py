"""The checkpoint file: SB3's zip with one more entry, the manifest."""

import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from safety_sb3.errors import ContractError

MANIFEST = "safety_sb3.json"
FORMAT_VERSION = 1

File: TypeAlias = str | os.PathLike[str] | io.BufferedIOBase


def write_checkpoint(file: File, sb3_zip: io.BytesIO, manifest: dict[str, Any]) -> None:
    """Add the manifest to SB3's zip and write it out. A file of that name stays whole until the new one is."""
    with zipfile.ZipFile(sb3_zip, "a") as archive:
        archive.writestr(
            MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1, allow_nan=False)
        )
    if not isinstance(file, str | os.PathLike):
        file.write(sb3_zip.getbuffer())
        return
    path = Path(file) if Path(file).suffix else Path(f"{os.fspath(file)}.zip")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as out:
            out.write(sb3_zip.getbuffer())
            out.flush()
            os.fsync(out.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def locate(file: File) -> Any:
    """The file to read. As in SB3, a path may leave out `.zip`."""
    if not isinstance(file, str | os.PathLike):
        return file
    for path in (Path(file), Path(f"{os.fspath(file)}.zip")):
        if path.is_file():
            return path
    raise FileNotFoundError(f"There is no checkpoint at {os.fspath(file)}, with or without .zip.")


@contextmanager
def open_checkpoint(file: File) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """The zip and its manifest, which is in a format that this version reads."""
    try:
        with zipfile.ZipFile(locate(file)) as archive:
            if MANIFEST not in archive.namelist():
                raise ContractError(f"{file} has no safety_sb3 manifest. Open a stock SB3 model with its own class.")
            manifest = json.loads(archive.read(MANIFEST))
            if manifest.get("format_version") != FORMAT_VERSION:
                raise ContractError(
                    f"{file} is in checkpoint format {manifest.get('format_version')!r}, and this version reads "
                    f"format {FORMAT_VERSION}. Upgrade safety_sb3."
                )
            yield archive, manifest
    except (zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise ContractError(f"{file} is damaged, cut off or no checkpoint ({error}). Use another copy.") from error
