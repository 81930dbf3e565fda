"""Finds wrappers that change the reward, and so move a margin's zero level."""

import re
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from safety_sb3.engine.batching import Batch, layers
from safety_sb3.errors import ContractError

_RESHAPE = (
    gym.RewardWrapper,
    gym.vector.VectorRewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.vector.NormalizeReward,
)
_SUM = (
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.AtariPreprocessing,
    atari_wrappers.MaxAndSkipEnv,
    # Not in every supported version of Gymnasium.
    *filter(None, [vars(gym.wrappers).get("RepeatAction")]),
)


def refuse_reward_wrappers(env: Batch) -> None:
    """Raise if a wrapper changes the reward on its way out from where the margin is supplied."""
    stack: list[Any] = layers(env)
    source = vars(stack[-1]).get("source")
    while isinstance(source, VectorEnv):
        stack.append(source)
        source = vars(source).get("env")
    for layer in stack:
        if isinstance(layer, VecNormalize) and layer.norm_reward:
            raise ContractError(
                "VecNormalize(norm_reward=True) rescales and clips the reward, which is the safety margin. "
                "Pass norm_reward=False; the learner scales margins itself."
            )
        if _supplies_margin([type(layer)], "the batch of envs"):
            return
    for i, wrappers in enumerate(_single_wrappers(stack[-1])):
        for candidates in wrappers:
            if _supplies_margin(candidates, f"env {i}"):
                break


def _supplies_margin(candidates: list[type], where: str) -> bool:
    """Whether a wrapper, which is of one of these classes, makes the margin. Raises if it changes one."""
    for cls in candidates:
        if issubclass(cls, _RESHAPE + _SUM) and not getattr(cls, "supplies_margin", False):
            fault, remedy = (
                ("adds up rewards, so that a failure can hide in a positive sum", "Use safety_sb3.repeat_actions")
                if issubclass(cls, _SUM)
                else ("changes the reward, which is the safety margin, and so can move its zero level", "Remove it")
            )
            raise ContractError(
                f"The wrapper {cls.__name__} around {where} {fault}. {remedy}, or put it inside "
                "safety_sb3.with_margins. If it is what makes the margin, give its class supplies_margin = True."
            )
    return bool(candidates) and all(getattr(cls, "supplies_margin", False) for cls in candidates)


def _single_wrappers(batch: Any) -> list[list[list[type]]]:
    """For each env of a batch, and each of its wrappers from the outside in, the classes that it may be of."""
    if not isinstance(batch, SubprocVecEnv | AsyncVectorEnv):
        envs = vars(batch).get("envs")
        return [[[type(layer)] for layer in gym_wrappers(env)] for env in envs] if isinstance(envs, list) else []
    # An env in another process can be asked only for its description, "<Outer<Inner<Env>>>".
    texts = batch.env_method("__str__") if isinstance(batch, SubprocVecEnv) else batch.call("__str__")
    classes = set(_subclasses(gym.Wrapper))
    return [[[cls for cls in classes if cls.__name__ == name] for name in re.findall(r"<(\w+)", t)] for t in texts]


def gym_wrappers(env: Any) -> list[gym.Wrapper]:
    """The wrappers of one Gymnasium env, outermost first."""
    return [env, *gym_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
