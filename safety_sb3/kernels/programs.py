"""Runs of NumPy calls on fixed memory, each made into one call of a kernel. A filter's tape is played this way."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from safety_sb3.kernels.elementary import ONE, ZERO, exp, f32, tanh
from safety_sb3.kernels.jit import FLOAT, flags, floats, inner, kernel, record
from safety_sb3.kernels.products import PLAIN, multiply

_FUNCTIONS = (
    *(np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum, np.negative, np.abs, np.exp, np.tanh),
    *(np.less, np.less_equal, np.equal, np.not_equal, np.invert),
)
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MINIMUM, _MAXIMUM, _NEGATIVE, _ABS, _EXP, _TANH = range(10)
_LESS, _LESS_EQUAL, _EQUAL, _NOT_EQUAL, _NOT, _COPY, _COPY_WHERE, _DOT = range(10, 18)
_CODES = dict(zip(_FUNCTIONS, range(_COPY), strict=True))
_CODES |= {np.bitwise_and: _MINIMUM, np.logical_and: _MINIMUM, np.bitwise_or: _MAXIMUM}
_MIRRORED = {np.greater: np.less, np.greater_equal: np.less_equal}
_LINE = record("code n out out_step out_size a a_step a_size b b_step b_size m k")
"""`out = f(a, b)` on `n` entries that lie a step of bytes apart. Those whose size is 1 are bools."""
_LONGEST, _MOST_LINES = 4096, 64
"""A call on more than this is left to NumPy."""
_Lines = list[tuple[int, ...]] | None


def fused(calls: list[Any]) -> list[Callable[[], Any]]:
    """Calls that do the same, but for rounding. Those that it has no lines for stay as they are."""
    result, scratch = list[Any](), np.empty((3, _LONGEST), np.float32)
    for is_known, run in groupby(((call, _lines(call)) for call in calls), lambda pair: pair[1] is not None):
        own, lines = zip(*run, strict=True)
        if is_known:
            table = np.array([line for some in lines for line in some], _LINE)
            own = (partial(_run, table, scratch),)
        result += own
    return result


def _lines(call: Any) -> _Lines:
    function, args = call.func, (*call.args, *call.keywords.values())
    owner = getattr(function, "__self__", None)
    if function in _MIRRORED:
        return _elementwise(_CODES[_MIRRORED[function]], args[2], args[1], args[0])
    if function in _CODES:
        return _elementwise(_CODES[function], args[-1], args[0], args[-2])
    if function is np.copyto:
        out, x, *more = args
        return _elementwise(_COPY_WHERE, out, x, more[1]) if more[1:] else _elementwise(_COPY, out, x, x)
    if function is np.ndarray.dot:
        return _product(*args)
    if function is np.concatenate:
        pieces, axis, out = args
        places = np.split(out, np.cumsum([one.shape[axis] for one in pieces])[:-1], axis)
        return _joined([_elementwise(_COPY, place, one, one) for place, one in zip(places, pieces, strict=True)])
    if isinstance(owner, np.ufunc) and function.__name__ == "reduce" and len(args[1]) == 1:
        x, (axis,), _, out, keeps_axis = args
        if not 0 < x.shape[axis] <= _MOST_LINES or x.dtype != out.dtype:
            return None
        first, *others = np.split(x, x.shape[axis], axis)
        out = out if keeps_axis else np.expand_dims(out, axis)
        steps = [_elementwise(_CODES[owner], out, out, one) for one in others]
        return _joined([_elementwise(_COPY, out, first, first), *steps])
    return None


def _joined(parts: list[Any]) -> _Lines:
    return None if None in parts else [line for part in parts for line in part]


def _elementwise(code: int, out: np.ndarray, a: np.ndarray, b: np.ndarray) -> _Lines:
    if out.size > _LONGEST or any(one.dtype not in (np.float32, np.bool_) for one in (out, a, b)):
        return None
    if out.dtype.kind == "b" and code < _LESS and code not in (_MINIMUM, _MAXIMUM):
        return None
    lines = [
        (code, len(rows[0]), *(n for row in rows for n in (row.ctypes.data, row.strides[0], row.itemsize)), 0, 0)
        for rows in np.nditer([out, a, b], ["external_loop", "zerosize_ok"])
    ]
    return lines if len(lines) <= _MOST_LINES else None


def _product(x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> _Lines:
    if not (x.flags.c_contiguous and weight.flags.c_contiguous and out.dtype == np.float32 and x.size):
        return None
    return [(_DOT, out.shape[1], out.ctypes.data, 0, 0, x.ctypes.data, 0, 0, weight.ctypes.data, 0, 0, *x.shape)]


@inner
def _load(row: np.ndarray, address: int, step: int, size: int, n: int) -> None:
    if step == size == FLOAT:
        for i in range(n):
            row[i] = floats(address)[i]
    else:
        for i in range(n):
            row[i] = floats(address + i * step)[0] if size == FLOAT else f32(flags(address + i * step)[0] != 0)


@inner
def _apply(code: int, a: Any, b: Any) -> Any:
    """A minimum or a maximum keeps a NaN, as NumPy's and torch's do."""
    if code <= _DIVIDE:
        return a + b if code == _ADD else a - b if code == _SUBTRACT else a * b if code == _MULTIPLY else a / b
    if code <= _MAXIMUM:
        return a if a != a or (a < b if code == _MINIMUM else a > b) else b
    if code <= _ABS:
        return -a if code == _NEGATIVE else abs(a)
    if code <= _LESS_EQUAL:
        return f32(a < b if code == _LESS else a <= b)
    if code <= _NOT_EQUAL:
        return f32((a == b) == (code == _EQUAL))
    return ONE - a if code == _NOT else a


@kernel
def _run(lines: np.ndarray, scratch: np.ndarray) -> None:
    a, b, c = scratch[0], scratch[1], scratch[2]
    for line in lines:
        code, n = line.code, line.n
        if code == _DOT:
            multiply((line.a, line.k, 1), (line.b, n), (line.out, n), (line.m, n, line.k), 0.0, PLAIN)
            continue
        _load(a, line.a, line.a_step, line.a_size, n)
        _load(b, line.b, line.b_step, line.b_size, n)
        # The most frequent have loops of their own, which use SIMD.
        if code == _ADD:
            for i in range(n):
                c[i] = a[i] + b[i]
        elif code == _DIVIDE:
            for i in range(n):
                c[i] = a[i] / b[i]
        elif code == _EXP:
            for i in range(n):
                c[i] = f32(np.inf) if a[i] > 88 else exp(a[i])
        elif code == _TANH:
            for i in range(n):
                c[i] = tanh(a[i])
        else:
            for i in range(n):
                c[i] = _apply(code, a[i], b[i])
        if line.out_step == line.out_size == FLOAT and code != _COPY_WHERE:
            out = floats(line.out)
            for i in range(n):
                out[i] = c[i]
            continue
        for i in range(n):
            if code != _COPY_WHERE or b[i] != ZERO:
                if line.out_size == FLOAT:
                    floats(line.out + i * line.out_step)[0] = c[i]
                else:
                    flags(line.out + i * line.out_step)[0] = c[i] != ZERO
