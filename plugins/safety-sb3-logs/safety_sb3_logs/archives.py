"""NumPy archives, within a size limit and without pickle."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

import safety_sb3 as s3

MAX_BYTES = 100_000_000


def require_small(source: object, size: int, limit: int = MAX_BYTES) -> None:
    """Refuse more than the limit."""
    if size > limit:
        raise s3.ContractError(
            f"{source} is too large: {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:.0f} MB. Split it by episodes."
        )


def read_arrays(path: Path, limit: int = MAX_BYTES) -> dict[str, np.ndarray]:
    """Every array of an NPZ file."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_small(f"{path}, unpacked,", sum(entry.file_size for entry in archive.infolist()), limit)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except s3.ContractError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
        raise s3.ContractError(
            f"{path} is damaged, or no NPZ file of plain arrays ({error}). Use another copy."
        ) from error
