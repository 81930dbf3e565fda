"""A stack of linear layers with a backward pass of its own, on the parameters of the modules that it stands for."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import is_not
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.networks.actors import ActionBox
from safety_sb3.networks.normalizer import ObsNormalizer


def _activations(aten: Any) -> dict[type[nn.Module], tuple[Any, Any]]:
    """Each in place, and its derivative from its output. One whose kernel torch lacks is left to autograd."""
    relu = getattr(getattr(aten, "threshold_backward", None), "grad_input", None)
    tanh, elu = (getattr(getattr(aten, f"{name}_backward", None), "default", None) for name in ("tanh", "elu"))
    known: dict[type[nn.Module], tuple[Any, Any]] = {
        nn.ReLU: (th.relu_, relu and (lambda grad, output: relu(grad, output, 0, grad_input=grad))),
        nn.Tanh: (th.tanh_, tanh),
        nn.ELU: (nn.functional.elu_, elu and (lambda grad, output: elu(grad, 1, 1, 1, True, output))),
    }
    return {cls: pair for cls, pair in known.items() if pair[1]}


_GRAD_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_is_given = partial(is_not, None)
_ACTIVATIONS = _activations(th.ops.aten)


def untracked() -> AbstractContextManager[Any]:
    """Calls within skip autograd's layers of dispatch, a sixth of a small update. Their results stay ordinary."""
    return getattr(th._C, "_AutoDispatchBelowADInplaceOrView", th.no_grad)()


def stamp_of(policy: nn.Module) -> list[Any] | None:
    """The kinds of its modules and the places of its parameters, or None if nothing may go round the modules.

    That takes every parameter to be trained and used once, and no hook but the library's own.
    """
    modules: list[Any] = [policy]
    parameters: list[th.Tensor] = []
    for module in modules:
        own = vars(module)
        if own.get("_backward_hooks", True) or own.get("_backward_pre_hooks", True):
            return None
        if own["_forward_hooks"] or own["_forward_pre_hooks"]:
            hooks = *own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values()
            if not all(isinstance(getattr(hook, "__self__", None), ObsNormalizer | ActionBox) for hook in hooks):
                return None
        modules += filter(_is_given, own["_modules"].values())
        parameters += filter(_is_given, own["_parameters"].values())
    for p in parameters:
        if not p.requires_grad or getattr(p, _GRAD_HOOKS[0], True) or getattr(p, _GRAD_HOOKS[1], True):
            return None
    names = list(map(id, parameters))
    return (
        [*map(type, modules), *names, *map(th.Tensor.data_ptr, parameters)] if len(set(names)) == len(names) else None
    )


def is_untouched(policy: nn.Module) -> bool:
    """Whether `stamp_of` has a stamp for it."""
    return stamp_of(policy) is not None


def is_plain(hidden: Sequence[nn.Module], *heads: nn.Module) -> bool:
    """Whether `Mlp` computes what these modules do."""
    return (
        len(hidden) % 2 == 0
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in (*hidden[::2], *heads))
        and all(type(module) in _ACTIVATIONS and vars(module).get("alpha", 1) == 1 for module in hidden[1::2])
    )


def are_fixed(extractors: Iterable[nn.Module]) -> bool:
    """Whether these feature extractors only flatten, so that all give the same features and none learns."""
    return all(
        type(one) is FlattenExtractor or (type(one) is CombinedExtractor and not list(one.parameters()))
        for one in extractors
    )


def is_flat(space: spaces.Space) -> bool:
    """Whether observations are rows of numbers already."""
    return isinstance(space, spaces.Box) and len(space.shape) == 1


def feature_reader(network: Any, policy: Any) -> Callable[[Obs], th.Tensor]:
    """What a network's fixed extractor makes of observations. For a plain Box, it skips the modules in between."""
    normalizer = getattr(policy, "obs_normalizer", None)
    if not is_flat(network.observation_space):
        return lambda obs: BaseModel.extract_features(network, obs, network.features_extractor)
    standardize = None if normalizer is None else normalizer.standardizers[0].forward
    return th.Tensor.float if standardize is None else lambda obs: standardize(obs.float())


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
