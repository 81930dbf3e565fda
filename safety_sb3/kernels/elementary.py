"""Functions of a float32, without calls to the C library, so that loops over them use SIMD."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from safety_sb3.kernels.jit import inner

f32 = np.float32
ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)
_ROUNDER = f32(1.5 * 2**23 + 127)
"""Adding it leaves the nearest integer, plus the bias of an exponent, in the lowest bits."""


@intrinsic
def _as_exponent(_context: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], context.get_value_type(types.int32))
        return builder.bitcast(builder.shl(bits, bits.type(23)), arguments[0].type)

    return types.float32(types.float32), generate


@inner
def clamp(x: Any, low: Any, high: Any) -> Any:
    """NaN stays."""
    x = low if x < low else x
    return high if x > high else x


@inner
def _split_exp(x: Any) -> tuple[Any, Any]:
    """A power of two `s` and a small `p` with `exp(x) = s (1 + p)`."""
    x = clamp(x, f32(-80), f32(88))
    rounded = x * f32(1.4426950408889634) + _ROUNDER
    n = rounded - _ROUNDER
    # log 2 in two parts, the first of which multiplies exactly.
    r = x - n * f32(0.693359375) + n * f32(2.1219444005469057e-4)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    return _as_exponent(rounded), r + r * r * (HALF + r * (f32(1 / 6) + r * tail))


@inner
def exp(x: Any) -> Any:
    """It saturates below -80 and above 88."""
    scale, rest = _split_exp(x)
    return scale * rest + scale


@inner
def expm1(x: Any) -> Any:
    """`exp(x) - 1`, exact near 0 too."""
    scale, rest = _split_exp(x)
    return scale * rest + (scale - ONE)


@inner
def tanh(x: Any) -> Any:
    """Within a few units in the last place."""
    grown = expm1(TWO * clamp(x, f32(-10), f32(10)))
    return grown / (grown + TWO)
