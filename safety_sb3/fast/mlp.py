"""A stack of linear layers with a backward pass of its own, on the parameters of the modules that it stands for."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

_ACTIVATIONS: dict[type[nn.Module], tuple[Any, Any]] = {
    nn.ReLU: (th.relu_, lambda grad, output: th.ops.aten.threshold_backward.default(grad, output, 0)),
    nn.Tanh: (th.tanh_, th.ops.aten.tanh_backward.default),
    nn.ELU: (nn.functional.elu_, lambda grad, output: th.ops.aten.elu_backward.default(grad, 1, 1, 1, True, output)),
}
"""Each in place, and its derivative from its output."""


def _hooks(module: nn.Module) -> int:
    return sum(len(hooks) for name, hooks in vars(module).items() if name.endswith(("ward_hooks", "ward_pre_hooks")))


def is_plain(hidden: Sequence[nn.Module], *heads: nn.Module, own_hooks: int = 0) -> bool:
    """Whether `Mlp` computes what these modules do, and all of their parameters are trained."""
    layers = [*hidden[::2], *heads]
    return (
        len(hidden) % 2 == 0
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)
        and all(layer.weight.requires_grad and layer.bias.requires_grad for layer in layers)
        and all(type(module) in _ACTIVATIONS and getattr(module, "alpha", 1) == 1 for module in hidden[1::2])
        and sum(map(_hooks, [*hidden, *heads])) == own_hooks
    )


def are_fixed(extractors: Iterable[nn.Module]) -> bool:
    """Whether these feature extractors only flatten, so that all give the same features and none learns."""
    return all(type(one) in (FlattenExtractor, CombinedExtractor) and not list(one.parameters()) for one in extractors)


class Mlp:
    """Hidden layers, alternating with their activations, and one or more linear heads on the last of them."""

    def __init__(self, hidden: Sequence[Any], *heads: Any) -> None:
        self._hidden = [
            (_Layer(layer), *_ACTIVATIONS[type(activation)])
            for layer, activation in zip(hidden[::2], hidden[1::2], strict=True)
        ]
        self._heads = [_Layer(head) for head in heads]

    def __call__(self, x: th.Tensor) -> list[th.Tensor]:
        """Each head's output. What `backward` needs is kept until the next call."""
        self._inputs = inputs = [x]
        for layer, activate, _ in self._hidden:
            x = activate(th.addmm(layer.bias, x, layer.transposed))
            inputs.append(x)
        return [th.addmm(head.bias, x, head.transposed) for head in self._heads]

    def backward(self, *grads: th.Tensor) -> None:
        """Set the parameters' `grad`, given the loss's gradient at each head's output."""
        x = self._inputs[-1]
        for head, grad in zip(self._heads, grads, strict=True):
            head.set_grad(grad, x)
        self._through_hidden(grads, learns=True)

    def input_grad(self, *grads: th.Tensor) -> th.Tensor:
        """The loss's gradient at the input. The parameters get none."""
        return self._through_hidden(grads, learns=False)

    def _through_hidden(self, grads: Sequence[th.Tensor], learns: bool) -> th.Tensor:
        grad = th.mm(grads[0], self._heads[0].weight)
        for head, other in zip(self._heads[1:], grads[1:], strict=True):
            grad.addmm_(other, head.weight)
        for i in reversed(range(len(self._hidden))):
            layer, _, derivative = self._hidden[i]
            grad = derivative(grad, self._inputs[i + 1])
            if learns:
                layer.set_grad(grad, self._inputs[i])
            if i or not learns:
                grad = th.mm(grad, layer.weight)
        return grad


class _Layer:
    def __init__(self, layer: nn.Linear) -> None:
        self._parameters = layer.weight, layer.bias
        self.weight, self.bias = layer.weight.detach(), layer.bias.detach()
        self.transposed = self.weight.T
        self._is_narrow = 4 * layer.in_features < layer.out_features

    def set_grad(self, grad: th.Tensor, x: th.Tensor) -> None:
        weight, bias = self._parameters
        # BLAS is several times quicker when a thin product's long side comes last.
        weight.grad = th.mm(x.t(), grad).t().contiguous() if self._is_narrow else th.mm(grad.t(), x)
        bias.grad = grad.sum(0)
