"""How kernels are compiled and cached, and how they reach memory."""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

FLOAT = 4
"""The bytes of a float32."""
_PATTERNS = "kernels/*.py", "updates/compiled/*.py", "updates/soap.py", "networks/named_margins.py"
"""The kernels, and the modules whose constants they hold."""
_FILES = [path for pattern in _PATTERNS for path in sorted(Path(__file__).parents[1].glob(pattern))]
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES))
# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, when it is first called, and keep the result on disk."""
    # numba names its cache by the function, and would miss a change to another file that the function calls into.
    function.__qualname__ += f"_{_SOURCES.hexdigest()[:8]}"
    try:
        return numba.njit(cache=True, fastmath={"contract"}, **_OPTIONS)(function)
    except RuntimeError:
        warnings.warn("No folder can keep compiled code, so each run compiles. Set NUMBA_CACHE_DIR.", stacklevel=1)
        return numba.njit(fastmath={"contract"}, **_OPTIONS)(function)


def inner(function: Callable[..., Any] | None = None, *, sums: bool = False) -> Any:
    """Compile a function that only kernels call. With `sums`, it may add in another order, which lets it use SIMD."""
    liberties = {"contract", "reassoc", "nsz"} if sums else {"contract"}
    compiler = numba.njit(fastmath=liberties, no_cpython_wrapper=True, **_OPTIONS)
    return compiler if function is None else compiler(function)


def record(integers: str, reals: str = "") -> np.dtype:
    """The type of a table's rows, from the names of its fields. Addresses are integers, and 0 stands for none."""
    return np.dtype([(name, np.int64) for name in integers.split()] + [(name, np.float64) for name in reals.split()])


def _pointing_at(kind: Any) -> Any:
    pointer = types.CPointer(kind)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return intrinsic(lambda _context, address: (pointer(types.int64), generate))


floats, flags = _pointing_at(types.float32), _pointing_at(types.uint8)
"""The float32s or the bytes from an address on, to be indexed. Whoever made the address keeps its memory alive."""
