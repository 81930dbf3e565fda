"""Adam's and SOAP's steps, on the optimisers' own state."""

import math
from typing import Any

import numpy as np
import torch as th

from safety_sb3._torch import may_have_hooks
from safety_sb3.kernels import is_addressable, kept
from safety_sb3.kernels.elementary import ONE, ZERO, clamp, f32
from safety_sb3.kernels.jit import FLOAT, floats, inner, kernel, record
from safety_sb3.kernels.products import PLAIN, dots, multiply, transposed
from safety_sb3.updates import soap
from safety_sb3.updates.plain import parameters_of

_ADAM = record("parameter grad size mean square step")
_PLACE = record("parameter grad size place width stride")
"""A parameter's rows of `width` floats lie `stride` apart in its layer's matrix."""
_MATRIX = record("grad rotated mean square rows columns left_covariance left right_covariance right")


class CompiledStepper:
    """Steps an optimiser, while its state is not replaced, by gradients that stay in the tensors of `grads`.

    A parameter that has none there is left alone.
    """

    def __init__(self, optimizer: th.optim.Optimizer, grads: dict[th.Tensor, th.Tensor]) -> None:
        self._optimizer, self._parameters = optimizer, parameters_of(optimizer)
        for parameter in self._parameters:
            parameter.grad = grads.get(parameter)
        self._moving: list[Any] = [p for p in self._parameters if p.grad is not None]
        self._tables: Any = None

    def step(self, max_norm: float | None = None) -> None:
        """The gradients are first scaled down to `max_norm` together."""
        # An optimiser makes its state in its first step.
        if (tables := self._tables or self._find_tables()) is None:
            if max_norm is not None:
                th.nn.utils.clip_grad_norm_(self._moving, max_norm)
            return self._optimizer.step()
        group, limit = self._optimizer.param_groups[0], math.inf if max_norm is None else float(max_norm)
        rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        if type(self._optimizer) is not soap.Soap:
            return _adam(tables[0], limit, rate, beta1, beta2, float(group["eps"]))
        places, matrices, work, layout, state = tables
        t = state["step"] = state["step"] + 1
        has_gaps = len(self._moving) < len(self._parameters)
        _soap_gather(places, matrices, has_gaps, limit, t % soap.OBSERVE == 0, soap.MEMORY)
        if soap.refreshes(t):
            _soap_refresh(matrices, soap.RIDGE, work)
        else:
            layout.turn(t)
        return _soap_step(places, matrices, work, rate, beta1, beta2, t)

    def _find_tables(self) -> Any:
        optimizer, (group, *others) = self._optimizer, self._optimizer.param_groups
        # A scheduler of torch's replaces `step` on the instance.
        hooks = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
        if others or not self._moving or may_have_hooks(optimizer, *hooks) or "step" in vars(optimizer):
            return None
        if type(optimizer) is soap.Soap:
            layout, state = optimizer.laid_out(0)
            if "step" in state and is_addressable(layout.grad):
                moving = [(p.data_ptr(), p.grad.data_ptr()) for p in self._moving]
                stamp = layout, moving, [value.data_ptr() for value in state.values() if isinstance(value, th.Tensor)]
                tables = kept(optimizer, len(moving), stamp, lambda: _soap_tables(layout))
                self._tables = tables and (*tables, layout, state)
        elif type(optimizer) is th.optim.Adam and not any(map(group.get, ("amsgrad", "weight_decay", "maximize"))):
            states: list[Any] = [optimizer.state.get(p) for p in self._moving]
            if all(states):
                rows = [
                    (p, p.grad, state["exp_avg"], state["exp_avg_sq"], state["step"])
                    for p, state in zip(self._moving, states, strict=True)
                ]
                addresses = [tensor.data_ptr() for row in rows for tensor in row]
                self._tables = kept(optimizer, len(rows), addresses, lambda: _adam_tables(rows))
        return self._tables


def _adam_tables(rows: list[Any]) -> Any:
    if not all(all(map(is_addressable, row)) and row[0].shape == row[2].shape == row[3].shape for row in rows):
        return None
    table = [(p.data_ptr(), grad.data_ptr(), p.numel(), *map(th.Tensor.data_ptr, rest)) for p, grad, *rest in rows]
    return np.array(table, _ADAM), rows


def _soap_tables(layout: Any) -> Any:
    places = [
        (p.data_ptr(), p.grad.data_ptr(), p.numel(), place.data_ptr(), p.numel() // len(place), place.stride(0))
        for p, place in zip(layout.parameters, layout.grads, strict=True)
        if p.grad is not None
    ]
    matrices = []
    for stack in layout.stacks:
        n, rows, columns = stack.grad.shape
        sides = [(None, None) if side is None else side for side in (stack.left, stack.right)]
        tensors = stack.grad, stack.rotated, stack.mean, stack.square, *sides[0], *sides[1]
        shapes = [(n, rows, columns)] * 4 + [(n, rows, rows)] * 2 + [(n, columns, columns)] * 2
        if not all(
            one is None or (is_addressable(one) and one.shape == shape)
            for one, shape in zip(tensors, shapes, strict=True)
        ):
            return None
        for i in range(n):
            addresses = [0 if tensor is None else tensor[i].data_ptr() for tensor in tensors]
            matrices.append((*addresses[:4], rows, columns, *addresses[4:]))
    side = 16 * math.ceil(soap.WIDEST / 16)
    return np.array(places, _PLACE), np.array(matrices, _MATRIX), np.empty((4, side, side), np.float32)


@inner(sums=True)
def _clipping(table: np.ndarray, limit: float) -> Any:
    """The factor that brings the norm of all gradients together down to `limit`."""
    squares = ZERO
    for row in table[: len(table) if limit < math.inf else 0]:
        grad = floats(row.grad)
        for i in range(row.size):
            squares += grad[i] * grad[i]
    return f32(clamp(limit / (math.sqrt(squares) + 1e-6), 0.0, 1.0))


@inner
def _moved(average: Any, towards: Any, weight: Any) -> Any:
    """A running average. That of a dead unit ends at 0, and not among the subnormal numbers, which are slow."""
    average += weight * (towards - average)
    return ZERO if abs(average) < f32(1e-30) else average


@kernel
def _adam(table: np.ndarray, limit: float, rate: float, beta1: float, beta2: float, eps: float) -> None:
    factor, weight1, weight2 = _clipping(table, limit), f32(1 - beta1), f32(1 - beta2)
    for row in table:
        parameter, grad, mean, square = floats(row.parameter), floats(row.grad), floats(row.mean), floats(row.square)
        t = floats(row.step)[0] = floats(row.step)[0] + ONE
        size, correction = f32(rate / (1 - beta1**t)), f32(1 / math.sqrt(1 - beta2**t))
        for i in range(row.size):
            g = factor * grad[i]
            m, v = _moved(mean[i], g, weight1), _moved(square[i], g * g, weight2)
            mean[i], square[i] = m, v
            parameter[i] -= size * m / (np.sqrt(v) * correction + f32(eps))


@kernel
def _soap_gather(
    places: np.ndarray, matrices: np.ndarray, has_gaps: bool, limit: float, observes: bool, memory: float
) -> None:
    """Join each weight's gradient with its bias's, and add those matrices to the covariances."""
    factor = _clipping(places, limit)
    for matrix in matrices[: len(matrices) if has_gaps else 0]:
        for i in range(matrix.rows * matrix.columns):
            floats(matrix.grad)[i] = ZERO
    for own in places:
        for i in range(own.size // own.width):
            grad, place = floats(own.grad + FLOAT * i * own.width), floats(own.place + FLOAT * i * own.stride)
            for j in range(own.width):
                place[j] = factor * grad[j]
    for matrix in matrices[: len(matrices) if observes else 0]:
        m, n, grad = matrix.rows, matrix.columns, (matrix.grad, matrix.columns)
        if matrix.left:
            turned = transposed(matrix.grad, m, n, matrix.rotated)
            multiply((matrix.grad, n, 1), turned, (matrix.left_covariance, m), (m, m, n), memory, PLAIN)
        if matrix.right:
            multiply((matrix.grad, 1, n), grad, (matrix.right_covariance, n), (n, n, m), memory, PLAIN)


@kernel
def _soap_step(
    places: np.ndarray, matrices: np.ndarray, work: np.ndarray, rate: float, beta1: float, beta2: float, t: int
) -> None:
    correction = math.sqrt(1 - beta2 ** float(t)) / (1 - beta1 ** float(t))
    most, size, weight1, weight2 = f32(3 / correction), f32(rate * correction), f32(1 - beta1), f32(1 - beta2)
    for matrix in matrices:
        # Each product goes from one of two places to the other, and the last ends where the gradient was.
        m, n, here, there = matrix.rows, matrix.columns, matrix.grad, matrix.rotated
        if matrix.left:
            multiply((matrix.left, 1, m), (here, n), (there, n), (m, n, m), 0.0, PLAIN)
            here, there = there, here
        if matrix.right:
            multiply((here, n, 1), (matrix.right, n), (there, n), (m, n, n), 0.0, PLAIN)
            here, there = there, here
        rotated, mean, square = floats(here), floats(matrix.mean), floats(matrix.square)
        for i in range(m * n):
            g = rotated[i]
            first, second = _moved(mean[i], g, weight1), _moved(square[i], g * g + f32(1e-15), weight2)
            mean[i], square[i], rotated[i] = first, second, clamp(first / np.sqrt(second), -most, most)
        if matrix.left:
            multiply((matrix.left, m, 1), (here, n), (there, n), (m, n, m), 0.0, PLAIN)
            here, there = there, here
        if matrix.right:
            back = transposed(matrix.right, n, n, np.int64(work.ctypes.data))
            multiply((here, n, 1), back, (there, n), (m, n, n), 0.0, PLAIN)
    for own in places:
        for i in range(own.size // own.width):
            parameter, step = floats(own.parameter + FLOAT * i * own.width), floats(own.place + FLOAT * i * own.stride)
            for j in range(own.width):
                parameter[j] -= size * step[j]


@inner
def _reflect(address: int, vector: int, factor: float, n: int, stride: int, row: int) -> None:
    """`a -= factor v vᵀ a` for an `n × n` matrix. `row` is room for `vᵀ a`."""
    multiply((vector, 0, 1), (address, stride), (row, 0), (1, n, n), 0.0, PLAIN)
    products = floats(row)
    for i in range(n):
        products[i] *= f32(-factor)
    multiply((vector, 1, 0), (row, 0), (address, stride), (n, n, 1), 1.0, PLAIN)


@inner
def _next_basis(covariance: int, basis: int, n: int, ridge: float, work: np.ndarray) -> None:
    """Into `work[0]`: the Q of `(covariance / trace + ridge) basis`, by reflections, with LAPACK's signs."""
    q, a, vectors, factors, row = work[0], work[1], work[2], work[3, 0], np.int64(work[3, 1].ctypes.data)
    stride = work.shape[2]
    multiply((covariance, n, 1), (basis, n), (np.int64(a.ctypes.data), stride), (n, n, n), 0.0, PLAIN)
    trace, old = f32(1e-30), floats(basis)
    for i in range(n):
        trace += floats(covariance)[i * n + i]
    for i in range(n):
        for j in range(n):
            a[i, j], q[i, j] = a[i, j] / trace + f32(ridge) * old[i * n + j], ONE if i == j else ZERO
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
        corner = np.int64(a.ctypes.data) + FLOAT * j * (stride + 1)
        _reflect(corner, np.int64(vectors[j].ctypes.data), factors[j], n - j, stride, row)
    for j in range(n - 1, -1, -1):
        corner = np.int64(q.ctypes.data) + FLOAT * j * (stride + 1)
        _reflect(corner, np.int64(vectors[j].ctypes.data), factors[j], n - j, stride, row)


@kernel
def _soap_refresh(matrices: np.ndarray, ridge: float, work: np.ndarray) -> None:
    """As `soap._Stack.refresh`, for all matrices. LAPACK takes several times as long on ones this small."""
    new, stride = np.int64(work.ctypes.data), work.shape[2]
    for matrix in matrices:
        m, n = matrix.rows, matrix.columns
        mean, between = (matrix.mean, n), (matrix.rotated, n)
        for is_left in (True, False):
            basis, size = (matrix.left, m) if is_left else (matrix.right, n)
            if not basis:
                continue
            _next_basis(matrix.left_covariance if is_left else matrix.right_covariance, basis, size, ridge, work)
            if is_left:
                multiply((basis, m, 1), mean, between, (m, n, m), 0.0, PLAIN)
                multiply((new, 1, stride), between, mean, (m, n, m), 0.0, PLAIN)
            else:
                dots(mean, (basis, n), between, (m, n, n), 0.0)
                multiply((matrix.rotated, n, 1), (new, stride), mean, (m, n, n), 0.0, PLAIN)
            for i in range(size):
                for j in range(size):
                    floats(basis)[i * size + j] = work[0, i, j]
