"""MLPs as tables of addresses, and their passes over a piece of a batch.

A sheet holds a row for each feature and a column for each sample, so that even a layer with one output fills the SIMD
registers. The kernels work on the modules' own parameters.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.kernels.elementary import HALF, ONE, ZERO, clamp, expm1, f32, tanh
from safety_sb3.kernels.jit import FLOAT, floats, inner, kernel, record
from safety_sb3.kernels.products import NO_FLOOR, dots, multiply
from safety_sb3.updates.plain import Mlp, feature_reader, is_flat

PIECE = 256
"""The samples that go through the layers together."""
STRIDE = PIECE + 16
"""Rows a power of two apart would compete for the same few lines of the cache."""
_LINEAR, _RELU, _TANH, _ELU = range(4)
_ACTIVATIONS = {nn.ReLU: _RELU, nn.Tanh: _TANH, nn.ELU: _ELU}
_LAYER = record("weight bias weight_grad bias_grad n_in n_out x y x_grad y_grad activation gate is_first adds")


def sheets(rows: int, count: int = 2) -> np.ndarray:
    """By default two: one for values, and one for the loss's gradient at them."""
    # torch aligns its memory to a line of the cache.
    return th.zeros(count, rows, STRIDE, dtype=th.float32, device="cpu").numpy()


def as_rows(batch: th.Tensor, n: int, width: int) -> np.ndarray:
    """In the one form that kernels are compiled for. They check no bounds, so the shape is checked here."""
    rows = np.ascontiguousarray(batch.numpy(), np.float32)
    if rows.shape != (n, width):
        raise RuntimeError(f"The networks take a batch of shape {(n, width)}, and got one of {rows.shape}.")
    return rows


def row_reader(network: Any, policy: Any, width: int) -> Callable[[Obs], np.ndarray]:
    """As `feature_reader`, for rows of `width` features. It follows the statistics while they stay where they are."""
    features, normalizer = feature_reader(network, policy), getattr(policy, "obs_normalizer", None)
    if normalizer is None or not is_flat(network.observation_space):
        return lambda obs: as_rows(rows := features(obs), len(rows), width)
    own = normalizer.standardizers[0]
    statistics = [as_rows(one[None], 1, width) for one in (own.centre, own.gain, own.lowest, own.highest)]

    def read(obs: Obs) -> np.ndarray:
        rows = as_rows(obs, obs.shape[0], width)
        if own.passes_through:
            return rows
        _standardize(rows, *statistics, result := np.empty_like(rows))
        return result

    return read


@kernel
def _standardize(
    rows: np.ndarray, centre: np.ndarray, gain: np.ndarray, low: np.ndarray, high: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            out[i, j] = clamp((rows[i, j] - centre[0, j]) * gain[0, j], low[0, j], high[0, j])


class Network:
    """MLPs that read the same input. Their heads write one after the other into `outputs`.

    Args:
        inputs: Two sheets, of which each MLP reads as many rows as it needs.
        mlps: As `mlps_of` gives them.
    """

    def __init__(self, inputs: np.ndarray, mlps: Sequence[Mlp]) -> None:
        self.outputs = sheets(sum(head.out_features for _, heads in mlps for head in heads))
        self.grads: dict[th.Tensor, th.Tensor] = {}
        self._inputs, self._memory = inputs, list[Any]()
        rows, ends, written = [], [0], 0
        for hidden, heads in mlps:
            x, before = inputs, _LINEAR
            for layer, module in zip(hidden[::2], hidden[1::2], strict=True):
                y, activation = sheets(layer.out_features), _ACTIVATIONS[type(module)]
                rows.append(self._row(layer, x, y, activation, before) | {"is_first": x is inputs})
                x, before = y, activation
            for head in heads:
                y = self.outputs[:, written : (written := written + head.out_features)]
                rows.append(self._row(head, x, y, _LINEAR, before) | {"is_first": x is inputs})
            ends.append(len(rows))
        for i, row in enumerate(rows):
            row["adds"] = any(later["x"] == row["x"] for later in rows[i + 1 :])
        self.layers = np.array([tuple(row[name] for name in _LAYER.names or ()) for row in rows], _LAYER)
        self.ends = ends

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """A row of all outputs for each row of a batch that `as_rows` gave."""
        result = np.empty((len(batch), self.outputs.shape[1]), np.float32)
        _evaluate(self.layers, self._inputs, self.outputs, batch, result)
        return result

    def grads_of(self, mlp: int) -> dict[th.Tensor, th.Tensor]:
        """The entries of `grads` for one of the MLPs."""
        return dict(list(self.grads.items())[2 * self.ends[mlp] : 2 * self.ends[mlp + 1]])

    def _row(self, layer: nn.Linear, x: np.ndarray, y: np.ndarray, activation: int, before: int) -> dict[str, int]:
        n_out, n_in = layer.weight.shape
        if n_in > x.shape[1] or (n_out,) != layer.bias.shape or n_out != y.shape[1]:
            raise RuntimeError(f"{layer} does not fit its {x.shape[1]} inputs or its own parameters. Rebuild it.")
        row = {"n_in": n_in, "n_out": n_out, "activation": activation, "gate": x[0].ctypes.data * (before == _RELU)}
        for name, parameter in (("weight", layer.weight), ("bias", layer.bias)):
            self.grads[parameter] = th.zeros_like(parameter)
            row |= {name: parameter.data_ptr(), f"{name}_grad": self.grads[parameter].data_ptr()}
            self._memory.append(parameter.detach())
        for name, pair in (("x", x), ("y", y)):
            row |= {name: pair[0].ctypes.data, f"{name}_grad": pair[1].ctypes.data}
        self._memory.append(y)
        return row


@inner
def load(sheet: np.ndarray, batch: np.ndarray, start: int, n: int) -> None:
    """Put `n` rows of a batch, from `start` on, into the first rows of a sheet, as columns."""
    for i in range(batch.shape[1]):
        for j in range(n):
            sheet[i, j] = batch[start + j, i]


@inner
def forward(layers: np.ndarray, n: int) -> None:
    """From the first `n` columns of the input to those of the outputs."""
    for layer in layers:
        finish = layer.bias, 0, 0.0 if layer.activation == _RELU else NO_FLOOR
        shape = layer.n_out, n, layer.n_in
        multiply((layer.weight, layer.n_in, 1), (layer.x, STRIDE), (layer.y, STRIDE), shape, 0.0, finish)
        for i in range(layer.n_out if layer.activation > _RELU else 0):
            y = floats(layer.y + FLOAT * STRIDE * i)
            if layer.activation == _TANH:
                for j in range(n):
                    y[j] = tanh(y[j])
            else:
                for j in range(n):
                    below = expm1(y[j])
                    y[j] = y[j] if y[j] > 0 else below


@inner(sums=True)
def total(address: int, n: int) -> Any:
    """The sum of `n` floats."""
    row, result = floats(address), ZERO
    for j in range(n):
        result += row[j]
    return result


@inner
def backward(layers: np.ndarray, n: int, learns: bool, keep: float) -> None:
    """From the gradients at the last `forward`'s outputs to the parameters' if it `learns`, and else to the input's.

    `keep` is 0 for the first piece of a batch, and 1 for those that add to its gradients.
    """
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        # ReLU's derivative has been applied by the next layer, as its gate.
        for i in range(layer.n_out if layer.activation > _RELU else 0):
            y, grad = floats(layer.y + FLOAT * STRIDE * i), floats(layer.y_grad + FLOAT * STRIDE * i)
            if layer.activation == _TANH:
                for j in range(n):
                    grad[j] *= ONE - y[j] * y[j]
            else:
                for j in range(n):
                    grad[j] *= ONE if y[j] > 0 else y[j] + ONE
        grads, bias_grad = (layer.y_grad, STRIDE), floats(layer.bias_grad)
        if learns:
            dots(grads, (layer.x, STRIDE), (layer.weight_grad, layer.n_in), (layer.n_out, layer.n_in, n), keep)
            for i in range(layer.n_out):
                bias_grad[i] = total(layer.y_grad + FLOAT * STRIDE * i, n) + (bias_grad[i] if keep else ZERO)
        if not (learns and layer.is_first):
            shape, finish = (layer.n_in, n, layer.n_out), (0, layer.gate, NO_FLOOR)
            multiply((layer.weight, 1, layer.n_in), grads, (layer.x_grad, STRIDE), shape, float(layer.adds), finish)


@inner(sums=True)
def critic_slopes(values: np.ndarray, targets: np.ndarray, weights: np.ndarray, slopes: np.ndarray, n: int) -> Any:
    """The weighted sum of `named_margins.critic_loss` over `n` columns. Its gradient is written to `slopes`."""
    k, loss = len(values), ZERO
    share = ONE / f32(k)
    for i in range(k):
        for j in range(n):
            error = values[i, j] - targets[i, j]
            slopes[i, j] = slope = share * weights[j] * error
            loss += slope * error
    for j in range(n if k > 1 else 0):
        lowest, goal = 0, targets[0, j]
        for i in range(1, k):
            lowest, goal = i if values[i, j] < values[lowest, j] else lowest, min(goal, targets[i, j])
        error = values[lowest, j] - goal
        slopes[lowest, j] += weights[j] * error
        loss += weights[j] * error * error
    return HALF * loss


@kernel
def _evaluate(layers: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, batch: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(batch), PIECE):
        n = min(PIECE, len(batch) - start)
        load(inputs[0], batch, start, n)
        forward(layers, n)
        for i in range(out.shape[1]):
            for j in range(n):
                out[start + j, i] = outputs[0, i, j]
