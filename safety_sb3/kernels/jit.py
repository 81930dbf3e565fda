"""How kernels are compiled and cached, and how they reach memory."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

FLOAT = 4
"""The bytes of a float32."""
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
"""A kernel holds its globals as constants, so whatever comes from outside this folder must be an argument."""
# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, when it is first called. The result is kept on disk, if that can be."""
    # numba names its cache by the function, and would miss a change to another file that the function calls into.
    function.__qualname__ += f"_{_SOURCES.hexdigest()[:8]}"
    uncached = numba.njit(fastmath={"contract"}, **_OPTIONS)(function)
    try:
        chosen = numba.njit(cache=True, fastmath={"contract"}, **_OPTIONS)(function)
    except (RuntimeError, OSError):
        # No folder can be written to.
        return uncached

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        if chosen is not uncached:
            try:
                return chosen(*arguments)
            except Exception:
                # A running kernel raises nothing, and a damaged pickle anything. What is no fault of the cache recurs.
                failed, chosen = chosen, uncached
            if not failed.signatures:
                # With nothing compiled, this only empties the index, so that the next run can write a sound one.
                with suppress(OSError):
                    failed.recompile()
        return uncached(*arguments)

    return call


def inner(function: Callable[..., Any] | None = None, *, sums: bool = False) -> Any:
    """Compile a function that only kernels call. With `sums`, it may add in another order, which lets it use SIMD."""
    liberties = {"contract", "reassoc", "nsz"} if sums else {"contract"}
    compiler = numba.njit(fastmath=liberties, no_cpython_wrapper=True, **_OPTIONS)
    return compiler if function is None else compiler(function)


def record(integers: str, reals: str = "") -> np.dtype:
    """The type of a table's rows, from the names of its fields. Addresses are integers, and 0 stands for none."""
    return np.dtype([(name, np.int64) for name in integers.split()] + [(name, np.float64) for name in reals.split()])


@intrinsic
def floats(_context: Any, address: Any) -> Any:
    """The float32s from an address on, to be indexed. Whoever made the address keeps its memory alive."""
    pointer = types.CPointer(types.float32)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate
