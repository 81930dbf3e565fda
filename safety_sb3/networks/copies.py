"""Copies of networks, and of whatever holds them, that later training leaves as they are."""

from copy import copy, deepcopy
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from safety_sb3.networks.actors import Player
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.ports import Port
from safety_sb3.stepping.user_normalizer import Normalizer, statistics_alone
from safety_sb3.tensor_env import TensorVecEnv

_ENVS = gym.Env, VecEnv, TensorVecEnv


def frozen_copy(thing: Any, *left_out: Any) -> Any:
    """A deep copy without what only training needs. Envs are shared, and all `left_out` become None."""
    substitutes: dict[int, Any] = dict.fromkeys(map(id, left_out))
    waiting, seen, learners = [thing], set(), []
    while waiting:
        if id(one := waiting.pop()) in seen or id(one) in substitutes or hasattr(type(one), "__deepcopy__"):
            continue
        seen.add(id(one))
        if isinstance(one, th.optim.Optimizer):
            substitutes[id(one)] = shell = copy(one)
            vars(shell).update(state={}, param_groups=[])
        elif isinstance(one, Distribution):
            # It caches tensors of the last update, which cannot be deep-copied.
            substitutes[id(one)] = copy(one)
        elif isinstance(one, BaseAlgorithm):
            substitutes[id(one)] = twin = without_training(one)
            learners.append((twin, networks := {name: part for name, part in vars(twin).items() if _acts(part)}))
            waiting += networks.values()
        elif isinstance(one, dict | list | tuple):
            waiting += one.values() if isinstance(one, dict) else one
        elif isinstance(one, nn.Module | Player | Memory):
            waiting += vars(one).values()
        elif isinstance(one, _ENVS) or _is_a_handle(one):
            substitutes[id(one)] = one
    for twin, networks in learners:
        vars(twin).update(deepcopy(networks, substitutes))
    return deepcopy(thing, substitutes)


def _acts(part: Any) -> bool:
    return isinstance(part[0] if isinstance(part, list) and part else part, nn.Module | Player | Memory)


def _is_a_handle(thing: Any) -> bool:
    """Whether it is a lock, a solver or the like, or holds one, so that it cannot be copied."""
    # A network's hooks are methods of its parts, which are copied with it.
    if callable(thing) and isinstance(getattr(thing, "__self__", None), nn.Module):
        return False
    try:
        deepcopy(thing)
    except TypeError:
        return True
    return False


def without_training(learner: BaseAlgorithm) -> Any:
    """A shallow copy without its env, buffers and logs, which are large and may not be copied."""

    def kept(part: Any) -> Any:
        if isinstance(part, Normalizer):
            return statistics_alone(part)
        is_dropped = isinstance(part, (*_ENVS, BaseBuffer, Logger, Port)) or hasattr(type(part), "for_env")
        return None if is_dropped else part

    vars(twin := object.__new__(type(learner))).update({name: kept(part) for name, part in vars(learner).items()})
    return twin
