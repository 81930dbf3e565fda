"""Plain networks: SB3's own MLPs, unhooked and fully trained. An update may skip their modules, or be compiled."""

from collections.abc import Callable
from functools import partial
from operator import is_not
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import (
    ActorCriticPolicy,
    BaseModel,
    ContinuousCritic,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import QNetwork
from stable_baselines3.sac.policies import Actor
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.networks.actors import ActionBox
from safety_sb3.networks.normalizer import ObsNormalizer

Mlp = tuple[list[Any], list[Any]]
"""Hidden layers that alternate with their activations, and the linear heads on the last of them."""
_GRAD_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_is_given = partial(is_not, None)


def are_plain(policy: nn.Module, *networks: Any) -> bool:
    """Whether these networks of a policy are no more than their `mlps_of`, on the same fixed features."""
    return stamp_of(policy) is not None and all(
        (mlps := mlps_of(network)) and all(map(_has_plain_layers, mlps)) and _only_flattens(network)
        for network in networks
    )


def mlps_of(network: Any) -> list[Mlp]:
    """What one of SB3's own networks applies to its features. Any other network has none."""
    kind = type(network)
    if kind is Actor and not network.use_sde:
        return [(list(network.latent_pi), [network.mu, network.log_std])]
    if kind in (ContinuousCritic, QNetwork):
        stacks = [network.q_net] if kind is QNetwork else network.q_networks
        return [(hidden, [head]) for *hidden, head in stacks]
    if kind in (ActorCriticPolicy, MultiInputActorCriticPolicy):
        body = network.mlp_extractor
        if type(body) is MlpExtractor and type(network.action_dist) is DiagGaussianDistribution:
            return [(list(body.policy_net), [network.action_net]), (list(body.value_net), [network.value_net])]
    return []


def _has_plain_layers(mlp: Mlp) -> bool:
    hidden, heads = mlp
    return (
        len(hidden) % 2 == 0
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in (*hidden[::2], *heads))
        and all(type(one) in (nn.ReLU, nn.Tanh, nn.ELU) and vars(one).get("alpha", 1) == 1 for one in hidden[1::2])
    )


def _only_flattens(network: nn.Module) -> bool:
    return all(
        type(child) is FlattenExtractor or (type(child) is CombinedExtractor and not list(child.parameters()))
        for name, child in network.named_children()
        if name.endswith("features_extractor")
    )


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


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    """Those of all its groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
