"""A pass through one of `refine`'s networks, in pieces that stay in the cache. Long rollouts spend most time here."""

import numpy as np
import torch as th

from safety_sb3.kernels.elementary import ONE, exp
from safety_sb3.kernels.jit import floats, inner, kernel
from safety_sb3.kernels.products import NO_FLOOR, PLAIN, multiply

_PIECE = 64
"""The samples that go through the layers together, as the columns of a sheet with a row for each feature."""


def evaluate(inputs: th.Tensor, weights: list[th.Tensor]) -> th.Tensor:
    """`fitted.Network.forward`, for each layer's weight and bias in turn, and last the linear map beside them."""
    (n_outputs, n_inputs), width = weights[-1].shape, len(weights[0])
    outputs = inputs.new_empty(len(inputs), n_outputs)
    sheets = inputs.new_empty(3, max(n_inputs, width, n_outputs) * _PIECE).numpy()
    addresses = np.array([tensor.data_ptr() for tensor in weights], np.int64)
    _evaluate(inputs.detach().contiguous().numpy(), addresses, width, sheets, outputs.numpy())
    return outputs


@inner
def _add_silu(source: int, total: int, n: int) -> None:
    x, y = floats(source), floats(total)
    for i in range(n):
        y[i] += x[i] / (ONE + exp(-x[i]))


@kernel
def _evaluate(inputs: np.ndarray, weights: np.ndarray, width: int, sheets: np.ndarray, outputs: np.ndarray) -> None:
    (n, n_inputs), n_outputs, n_layers = inputs.shape, outputs.shape[1], len(weights) // 2
    x, hidden, z = np.int64(sheets[0].ctypes.data), np.int64(sheets[1].ctypes.data), np.int64(sheets[2].ctypes.data)
    for first in range(0, n, _PIECE):
        for j in range(n_inputs):
            for i in range(_PIECE):
                sheets[0, j * _PIECE + i] = inputs[min(first + i, n - 1), j]
        for i in range(width * _PIECE):
            sheets[1, i] = 0
        for layer in range(n_layers):
            source, k = (hidden, width) if layer else (x, n_inputs)
            m, finish = n_outputs if layer == n_layers - 1 else width, (weights[2 * layer + 1], 0, NO_FLOOR)
            multiply((weights[2 * layer], k, 1), (source, _PIECE), (z, _PIECE), (m, _PIECE, k), 0.0, finish)
            if layer < n_layers - 1:
                _add_silu(z, hidden, width * _PIECE)
        multiply((weights[-1], n_inputs, 1), (x, _PIECE), (z, _PIECE), (n_outputs, _PIECE, n_inputs), 1.0, PLAIN)
        for i in range(min(_PIECE, n - first)):
            for j in range(n_outputs):
                outputs[first + i, j] = sheets[2, j * _PIECE + i]
