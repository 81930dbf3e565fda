"""Adam's and SOAP's steps, on the optimisers' own state."""

import math
from typing import Any

import numpy as np
import torch as th

from safety_sb3.kernels import is_addressable
from safety_sb3.kernels.elementary import ONE, ZERO, clamp, f32
from safety_sb3.kernels.jit import FLOAT, floats, inner, kernel, record
from safety_sb3.kernels.products import PLAIN, dots, multiply
from safety_sb3.updates import soap
from safety_sb3.updates.compiled import bases, kept
from safety_sb3.updates.stepper import Stepper

_ADAM = record("parameter grad size mean square step")
_PLACE = record("parameter grad size place width stride")
"""A parameter's rows of `width` floats lie `stride` apart in its layer's matrix."""
_MATRIX = record("grad rotated mean square rows columns left_covariance left right_covariance right")


class CompiledStepper(Stepper):
    """For gradients that stay in the tensors of `grads`. A parameter that has none there is left alone."""

    def __init__(self, optimizer: th.optim.Optimizer, grads: dict[th.Tensor, th.Tensor]) -> None:
        super().__init__(optimizer)
        for parameter in self.parameters:
            parameter.grad = grads.get(parameter)
        self._moving: list[Any] = [p for p in self.parameters if p.grad is not None]
        self._tables: Any = None

    def step(self, max_norm: float | None = None) -> None:
        # An optimiser makes its state in its first step.
        if (tables := self._tables or self._find_tables()) is None:
            return super().step(max_norm)
        group, limit = self._group, math.inf if max_norm is None else float(max_norm)
        rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        if self._kind is not soap.Soap:
            return _adam(tables[0], limit, rate, beta1, beta2, float(group["eps"]))
        places, matrices, work, layout, state = tables
        t = state["step"] = state["step"] + 1
        _soap_gather(places, matrices, len(self._moving) < len(self.parameters), limit, t % soap.OBSERVE == 0)
        if soap.refreshes(t):
            bases.refresh(matrices, work)
        else:
            layout.turn(t)
        return _soap_step(places, matrices, rate, beta1, beta2, t)

    def _find_tables(self) -> Any:
        optimizer: Any = self._optimizer
        if self._kind is soap.Soap and len(optimizer.param_groups) == 1:
            layout, state = optimizer._laid_out(0)
            if "step" in state and is_addressable(layout.grad):
                moving = [(p.data_ptr(), p.grad.data_ptr()) for p in self._moving]
                stamp = layout, moving, [value.data_ptr() for value in state.values() if isinstance(value, th.Tensor)]
                tables = kept(optimizer, len(moving), stamp, lambda: _soap_tables(layout))
                self._tables = tables and (*tables, layout, state)
        elif self._is_plain_adam and not self._group["maximize"]:
            states = [optimizer.state.get(p) for p in self._moving]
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
    return np.array(places, _PLACE), np.array(matrices, _MATRIX), bases.workspace()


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
def _soap_gather(places: np.ndarray, matrices: np.ndarray, has_gaps: bool, limit: float, observes: bool) -> None:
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
            dots(grad, grad, (matrix.left_covariance, m), (m, m, n), soap.MEMORY)
        if matrix.right:
            multiply((matrix.grad, 1, n), grad, (matrix.right_covariance, n), (n, n, m), soap.MEMORY, PLAIN)


@kernel
def _soap_step(places: np.ndarray, matrices: np.ndarray, rate: float, beta1: float, beta2: float, t: int) -> None:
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
            dots((here, n), (matrix.right, n), (there, n), (m, n, n), 0.0)
    for own in places:
        for i in range(own.size // own.width):
            parameter, step = floats(own.parameter + FLOAT * i * own.width), floats(own.place + FLOAT * i * own.stride)
            for j in range(own.width):
                parameter[j] -= size * step[j]
