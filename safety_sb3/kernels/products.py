"""Matrix products on addresses. Strides count floats. `keep` is the factor of what the result held before."""

import numpy as np

from safety_sb3.kernels.jit import FLOAT, floats, inner
from safety_sb3.kernels.tiles import DOT_ROWS, LANES, ROWS, VECTORS, dots_tile, last_tile, wide_tile

Matrix = tuple[int, int]
"""An address, and the stride from row to row. The entries of a row are adjacent."""
NO_FLOOR = -np.inf
PLAIN = 0, 0, NO_FLOOR
"""The `finish` that changes nothing."""


@inner
def multiply(
    a: tuple[int, int, int],
    b: Matrix,
    c: Matrix,
    shape: tuple[int, int, int],
    keep: float,
    finish: tuple[int, int, float],
) -> None:
    """`c = max(keep c + a b + bias, floor)`, and 0 wherever `gate`, which is laid out as `c`, is not positive.

    `a` has a stride between columns too, so it can be a transpose. `shape` is `(m, n, k)` for an `m × n` result.
    `finish` is `(bias, gate, floor)`, with a bias for each row.
    """
    (m, n, k), (bias, gate, floor), j = shape, finish, 0
    while j < n:
        is_wide = n - j >= LANES * VECTORS
        for i in range(0, m, ROWS):
            left, right, place = a[0] + FLOAT * i * a[1], b[0] + FLOAT * j, FLOAT * (i * c[1] + j)
            biases, gates = bias + FLOAT * i if bias else 0, gate + place if gate else 0
            if is_wide:
                wide_tile(left, a[1], a[2], right, b[1], c[0] + place, c[1], m - i, n, k, biases, gates, keep, floor)
            else:
                last_tile(
                    left, a[1], a[2], right, b[1], c[0] + place, c[1], m - i, n - j, k, biases, gates, keep, floor
                )
        j += LANES * VECTORS if is_wide else LANES


@inner
def dots(a: Matrix, b: Matrix, c: Matrix, shape: tuple[int, int, int], keep: float) -> None:
    """`c = keep c + a bᵀ`."""
    m, n, k = shape
    for i in range(0, m, DOT_ROWS):
        for j in range(0, n, VECTORS):
            left, right, result = a[0] + FLOAT * i * a[1], b[0] + FLOAT * j * b[1], c[0] + FLOAT * (i * c[1] + j)
            dots_tile(left, a[1], right, b[1], result, c[1], m - i, n - j, k, keep)


@inner
def transposed(a: int, m: int, n: int, room: int) -> Matrix:
    """A copy of an `m × n` matrix's transpose. Where the sums are short, that and `multiply` are faster than `dots`."""
    for j in range(n):
        for i in range(m):
            floats(room)[j * m + i] = floats(a)[i * n + j]
    return room, m
