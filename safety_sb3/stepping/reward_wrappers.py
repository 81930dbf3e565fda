"""Finds wrappers that change the reward, and so move a margin's zero level."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import BatchedEnv, layers

_RESHAPE = (
    gym.RewardWrapper,
    gym.vector.VectorRewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.vector.NormalizeReward,
)
FRAME_SKIPS = (
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.AtariPreprocessing,
    atari_wrappers.MaxAndSkipEnv,
    # Not in every supported version of Gymnasium.
    *filter(None, [vars(gym.wrappers).get("RepeatAction")]),
)
RUNNING_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)


class _Unseen:
    """Stands for a wrapper in another process whose class is unknown here, in an env that has a reward wrapper."""


def refuse_reward_wrappers(env: BatchedEnv) -> None:
    """Raise if a wrapper changes the reward on its way out from where the margin is supplied."""
    stack = _batch_layers(env)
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


def warn_of_unsaved_statistics(env: BatchedEnv) -> None:
    """Warn if observations pass through running statistics that a checkpoint cannot hold."""
    stack = _batch_layers(env)
    singles = [cls for wrappers in _single_wrappers(stack[-1]) for candidates in wrappers for cls in candidates]
    if any(issubclass(cls, RUNNING_NORMALIZERS) for cls in (*map(type, stack), *singles)):
        warnings.warn(
            "The statistics of Gymnasium's NormalizeObservation are neither saved with the model nor frozen for "
            "evaluation, so on another copy of the env its values would be wrong. Remove the wrapper: the learner "
            "standardises observations itself.",
            stacklevel=1,
        )


def _batch_layers(env: BatchedEnv) -> list[Any]:
    stack: list[Any] = layers(env)
    source = vars(stack[-1]).get("source")
    while isinstance(source, VectorEnv):
        stack.append(source)
        source = vars(source).get("env")
    return stack


def _supplies_margin(candidates: list[type], where: str) -> bool:
    """Whether a wrapper, which is of one of these classes, makes the margin. Raises if it changes one."""
    for cls in candidates:
        if issubclass(cls, _Unseen):
            fault = "may change the reward, but only a subprocess knows its class. Import its module here too."
        elif getattr(cls, "supplies_margin", False) or not issubclass(cls, _RESHAPE + FRAME_SKIPS):
            continue
        elif issubclass(cls, FRAME_SKIPS):
            fault = "adds up rewards, so that a failure can hide in a positive sum. Use safety_sb3.repeat_actions."
        else:
            fault = (
                "changes the reward, which is the safety margin, and so can move its zero level. Remove it, or put it "
                "inside safety_sb3.with_margins. If it is what makes the margin, give its class supplies_margin = True."
            )
        raise ContractError(f"The wrapper {cls.__name__} around {where} {fault}")
    return bool(candidates) and all(getattr(cls, "supplies_margin", False) for cls in candidates)


def _single_wrappers(batch: Any) -> list[list[list[type]]]:
    """For each env of a batch, and each of its wrappers from the outside in, the classes that it may be of."""
    if isinstance(batch, SubprocVecEnv):
        answers = zip(batch.env_method("__str__"), batch.env_is_wrapped(gym.RewardWrapper), strict=True)
    elif isinstance(batch, AsyncVectorEnv):
        answers = zip(batch.call("__str__"), batch.call("has_wrapper_attr", "reward"), strict=True)
    else:
        envs = vars(batch).get("envs")
        return [[[type(layer)] for layer in gym_wrappers(env)] for env in envs] if isinstance(envs, list) else []
    classes = {gym.Wrapper, *_subclasses(gym.Wrapper)}

    def candidates(name: str, has_reward_wrapper: bool) -> list[type]:
        return [cls for cls in classes if cls.__name__ == name] or [type(name, (_Unseen,), {})] * has_reward_wrapper

    # An env in another process can only describe itself, as "<Outer<Inner<Env<id>>>>" or "<Outer<Env instance>>".
    return [
        [candidates(name, suspect) for name in re.findall(r"<(\w+)(?=<(?![^<> ]*>))", text)]
        for text, suspect in answers
    ]


def gym_wrappers(env: Any) -> list[gym.Wrapper]:
    """The wrappers of one Gymnasium env, outermost first."""
    return [env, *gym_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
