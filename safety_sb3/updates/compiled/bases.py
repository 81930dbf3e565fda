"""SOAP's step of orthogonal iteration. LAPACK takes several times as long on matrices this small."""

import math

import numpy as np

from safety_sb3.kernels.elementary import ONE, ZERO, f32
from safety_sb3.kernels.jit import FLOAT, floats, inner, kernel
from safety_sb3.kernels.products import PLAIN, dots, multiply
from safety_sb3.updates.soap import RIDGE, WIDEST

_STRIDE = 16 * -(-WIDEST // 16)


def workspace() -> np.ndarray:
    """For `refresh`."""
    return np.empty((4, _STRIDE, _STRIDE), np.float32)


@inner
def _reflect(address: int, vector: int, factor: float, n: int, row: int) -> None:
    """`a -= factor v vᵀ a` for an `n × n` matrix. `row` is room for `vᵀ a`."""
    multiply((vector, 0, 1), (address, _STRIDE), (row, 0), (1, n, n), 0.0, PLAIN)
    products = floats(row)
    for i in range(n):
        products[i] *= f32(-factor)
    multiply((vector, 1, 0), (row, 0), (address, _STRIDE), (n, n, 1), 1.0, PLAIN)


@inner
def _next_basis(covariance: int, basis: int, n: int, work: np.ndarray) -> None:
    """Into `work[0]`: the Q of `(covariance / trace + RIDGE) basis`, by reflections, with LAPACK's signs."""
    q, a, vectors, factors, row = work[0], work[1], work[2], work[3, 0], np.int64(work[3, 1].ctypes.data)
    multiply((covariance, n, 1), (basis, n), (np.int64(a.ctypes.data), _STRIDE), (n, n, n), 0.0, PLAIN)
    trace, old = f32(1e-30), floats(basis)
    for i in range(n):
        trace += floats(covariance)[i * n + i]
    for i in range(n):
        for j in range(n):
            a[i, j], q[i, j] = a[i, j] / trace + f32(RIDGE) * old[i * n + j], ONE if i == j else ZERO
    for j in range(n):
        below = 0.0
        for i in range(j + 1, n):
            below += np.float64(a[i, j]) ** 2
        first = np.float64(a[j, j])
        length = -math.copysign(math.sqrt(first * first + below), first)
        factors[j], scale = (1 - first / length, 1 / (first - length)) if below else (0.0, 0.0)
        vectors[j, 0] = ONE
        for i in range(j + 1, n):
            vectors[j, i - j] = a[i, j] * scale
        corner = np.int64(a.ctypes.data) + FLOAT * j * (_STRIDE + 1)
        _reflect(corner, np.int64(vectors[j].ctypes.data), factors[j], n - j, row)
    for j in range(n - 1, -1, -1):
        corner = np.int64(q.ctypes.data) + FLOAT * j * (_STRIDE + 1)
        _reflect(corner, np.int64(vectors[j].ctypes.data), factors[j], n - j, row)


@kernel
def refresh(matrices: np.ndarray, work: np.ndarray) -> None:
    """As `soap._Stack.refresh`, for a table of all matrices."""
    new = np.int64(work.ctypes.data)
    for matrix in matrices:
        m, n = matrix.rows, matrix.columns
        mean, between = (matrix.mean, n), (matrix.rotated, n)
        for is_left in (True, False):
            basis, size = (matrix.left, m) if is_left else (matrix.right, n)
            if not basis:
                continue
            _next_basis(matrix.left_covariance if is_left else matrix.right_covariance, basis, size, work)
            if is_left:
                multiply((basis, m, 1), mean, between, (m, n, m), 0.0, PLAIN)
                multiply((new, 1, _STRIDE), between, mean, (m, n, m), 0.0, PLAIN)
            else:
                dots(mean, (basis, n), between, (m, n, n), 0.0)
                multiply((matrix.rotated, n, 1), (new, _STRIDE), mean, (m, n, n), 0.0, PLAIN)
            for i in range(size):
                for j in range(size):
                    floats(basis)[i * size + j] = work[0, i, j]
