"""The passes of `networks.fitted.Network`, each as one node of torch's graph. Sheets are laid out as in `network`."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch as th

from safety_sb3.kernels.elementary import ONE, exp
from safety_sb3.kernels.jit import FLOAT, floats, inner, kernel, record
from safety_sb3.kernels.network import PIECE, STRIDE, as_rows, load, sheets, store, total
from safety_sb3.kernels.products import NO_FLOOR, PLAIN, dots, multiply

_LAYER = record("weight bias n_in n_out place")
"""`place` is where its weight begins among all parameters, in bytes. Its bias follows."""


class Passes:
    """It stands in for a network's `forward`, while the parameters stay where they are."""

    def __init__(self, network: Any) -> None:
        layers = [network.first, *network.hidden, network.last, network.skip]
        self.parameters, rows, place = [p for layer in layers for p in layer.parameters()], [], 0
        for layer in layers:
            bias = 0 if layer.bias is None else layer.bias.data_ptr()
            rows.append((layer.weight.data_ptr(), bias, layer.in_features, layer.out_features, place))
            place += FLOAT * sum(p.numel() for p in layer.parameters())
        self.layers, self.sizes = np.array(rows, _LAYER), [p.numel() for p in self.parameters]
        self.n_out, self.n_in = network.skip.weight.shape
        self._depth, self._width = len(layers) - 2, network.first.out_features
        # Fresh memory of this size comes from the system, which takes as long as the pass.
        self._spare: dict[int, list[np.ndarray]] = defaultdict(list)
        self.ends, self.scratch, self._unread = sheets(max(self.n_in, self.n_out)), self.tape(1), self.tape(1)

    def tape(self, n_rows: int) -> np.ndarray:
        """For each piece of a batch, a sheet for each hidden layer."""
        # In powers of two, or batches of ever new sizes would each leave a tape behind.
        spare = self._spare[n_pieces := 1 << (max(n_rows - 1, 0) // PIECE).bit_length()]
        if not spare:
            spare.append(sheets(self._width, n_pieces * self._depth).reshape(n_pieces, self._depth, -1, STRIDE))
        return spare.pop()

    def give_back(self, tape: np.ndarray) -> None:
        """For a later pass."""
        self._spare[len(tape)].append(tape)

    def outputs(self, rows: np.ndarray, hidden: np.ndarray, slopes: np.ndarray) -> th.Tensor:
        """The layers' values and their activations' slopes are left on two tapes."""
        _forward(self.layers, rows, self.ends, hidden, slopes, out := np.empty((len(rows), self.n_out), np.float32))
        return th.from_numpy(out)

    def __call__(self, inputs: th.Tensor) -> th.Tensor:
        if inputs.ndim != 2:
            return self(inputs.reshape(-1, self.n_in)).view(*inputs.shape[:-1], self.n_out)
        rows = as_rows(inputs.detach(), inputs.shape[0], self.n_in)
        if not th.is_grad_enabled():
            return self.outputs(rows, self.scratch, self._unread)
        return _Pass.apply(self, rows, *((inputs,) if inputs.requires_grad else self.parameters))

    def __reduce__(self) -> Any:
        raise TypeError("A network cannot be copied while it is compiled: the copy would read the original's memory.")


class _Pass(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, rows: np.ndarray, *sources: th.Tensor) -> th.Tensor:
        ctx.passes, ctx.rows, ctx.learns = passes, rows, len(sources) > 1
        ctx.tapes = passes.tape(len(rows)) if ctx.learns else passes.scratch, passes.tape(len(rows))
        return passes.outputs(rows, *ctx.tapes)

    @staticmethod
    def backward(ctx: Any, *grads: th.Tensor) -> Any:
        passes, rows, (hidden, slopes) = ctx.passes, ctx.rows, vars(ctx).pop("tapes")
        result = np.zeros((1, sum(passes.sizes)) if ctx.learns else rows.shape, np.float32)
        pulls = as_rows(grads[0], len(rows), passes.n_out)
        _backward(passes.layers, rows, pulls, passes.ends, hidden, slopes, passes.scratch[0, 0], ctx.learns, result)
        passes.give_back(slopes)
        if not ctx.learns:
            return None, None, th.from_numpy(result)
        passes.give_back(hidden)
        return None, None, *map(th.Tensor.view_as, th.from_numpy(result[0]).split(passes.sizes), passes.parameters)


@inner
def _at(sheet: np.ndarray) -> tuple[Any, int]:
    return np.int64(sheet.ctypes.data), STRIDE


@inner
def _apply(layer: Any, x: np.ndarray, y: np.ndarray, n: int, keep: float) -> None:
    shape = layer.n_out, n, layer.n_in
    multiply((layer.weight, layer.n_in, 1), _at(x), _at(y), shape, keep, (layer.bias, 0, NO_FLOOR))


@inner
def _pull(layer: Any, y_grad: np.ndarray, x_grad: np.ndarray, n: int, keep: float) -> None:
    multiply((layer.weight, 1, layer.n_in), _at(y_grad), _at(x_grad), (layer.n_in, n, layer.n_out), keep, PLAIN)


@inner
def _learn(layer: Any, y_grad: np.ndarray, x: np.ndarray, n: int, result: np.ndarray) -> None:
    weight = np.int64(result.ctypes.data) + layer.place
    dots(_at(y_grad), _at(x), (weight, layer.n_in), (layer.n_out, layer.n_in, n), 1.0)
    bias = floats(weight + FLOAT * layer.n_out * layer.n_in)
    for i in range(layer.n_out if layer.bias else 0):
        bias[i] += total(_at(y_grad[i])[0], n)


@kernel
def _forward(
    layers: np.ndarray, rows: np.ndarray, ends: np.ndarray, hidden: np.ndarray, slopes: np.ndarray, out: np.ndarray
) -> None:
    """A tape of one piece is written over by each."""
    depth = len(layers) - 2
    for start in range(0, len(rows), PIECE):
        n, piece = min(PIECE, len(rows) - start), start // PIECE
        values, own = hidden[piece % len(hidden)], slopes[piece % len(slopes)]
        load(ends[0], rows, start, n)
        for k in range(depth):
            _apply(layers[k], values[k - 1] if k else ends[0], own[k], n, 0.0)
            for i in range(layers[k].n_out):
                slope, value, before = own[k, i], values[k, i], values[max(k - 1, 0), i]
                for j in range(n):
                    gate = ONE / (ONE + exp(-slope[j]))
                    value[j] = silu = slope[j] * gate
                    slope[j] = gate + silu * (ONE - gate)
                for j in range(n if k else 0):
                    value[j] += before[j]
        _apply(layers[depth], values[depth - 1], ends[1], n, 0.0)
        _apply(layers[depth + 1], ends[0], ends[1], n, 1.0)
        store(ends[1], out, start, n)


@kernel
def _backward(
    layers: np.ndarray,
    rows: np.ndarray,
    pulls: np.ndarray,
    ends: np.ndarray,
    hidden: np.ndarray,
    slopes: np.ndarray,
    grad: np.ndarray,
    learns: bool,
    result: np.ndarray,
) -> None:
    """From the gradients at the outputs to those of all parameters in a row if it `learns`, and else the inputs'."""
    depth = len(layers) - 2
    for start in range(0, len(rows), PIECE):
        n, piece = min(PIECE, len(rows) - start), start // PIECE
        values, own = hidden[piece % len(hidden)], slopes[piece]
        load(ends[1], pulls, start, n)
        _pull(layers[depth], ends[1], grad, n, 0.0)
        for k in range(depth - 1, -1, -1):
            for i in range(layers[k].n_out):
                slope, later = own[k, i], grad[i]
                for j in range(n):
                    slope[j] *= later[j]
            if k:
                _pull(layers[k], own[k], grad, n, 1.0)
        if learns:
            load(ends[0], rows, start, n)
            for k in range(depth + 2):
                x = values[k - 1] if 0 < k <= depth else ends[0]
                _learn(layers[k], own[k] if k < depth else ends[1], x, n, result)
        else:
            _pull(layers[0], own[0], ends[0], n, 0.0)
            _pull(layers[depth + 1], ends[1], ends[0], n, 1.0)
            store(ends[0], result, start, n)
