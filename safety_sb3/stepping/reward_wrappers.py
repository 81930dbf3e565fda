"""Finds wrappers that move a margin's zero level, hide failures, or keep statistics that cannot be saved."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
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
_FRAME_SKIPS = (
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.AtariPreprocessing,
    atari_wrappers.MaxAndSkipEnv,
    # Not in every supported version of Gymnasium.
    *filter(None, [vars(gym.wrappers).get("RepeatAction")]),
)
RUNNING_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
HIDDEN_FAILURES = (
    "miss the failures between two decisions. Apply with_margins first, or your own, and then repeat_actions."
)


class _Unseen:
    """Stands for a wrapper in another process whose class is unknown here, in an env that has a reward wrapper."""


def refuse_reward_wrappers(env: BatchedEnv) -> None:
    """Raise if a wrapper changes the reward on its way out from where the margin is supplied, or skips steps before."""
    stack = _batch_layers(env)
    singles = _single_wrappers(stack[-1])
    for layer in stack:
        if isinstance(layer, VecNormalize) and layer.norm_reward:
            raise ContractError(
                "VecNormalize(norm_reward=True) rescales and clips the reward, which is the safety margin. "
                "Pass norm_reward=False; the learner scales margins itself."
            )
        if _supplies_margin([type(layer)], "the batch of envs"):
            refuse_frame_skips(cls for wrappers in singles for cls in chain(*wrappers))
            return
    for i, wrappers in enumerate(singles):
        for depth, candidates in enumerate(wrappers, 1):
            if _supplies_margin(candidates, f"env {i}"):
                refuse_frame_skips(chain(*wrappers[depth:]))
                break


def refuse_frame_skips(inside: Iterable[type]) -> None:
    """Raise if one of these classes, of the wrappers inside the one that supplies the margin, skips steps."""
    for cls in inside:
        if issubclass(cls, _FRAME_SKIPS) or getattr(cls, "repeats_actions", False):
            raise ContractError(f"Margins applied after {cls.__name__} {HIDDEN_FAILURES}")


def refuse_unsaved_statistics(env: BatchedEnv) -> None:
    """Raise if observations pass through running statistics that a checkpoint cannot hold."""
    stack = _batch_layers(env)
    singles = [cls for wrappers in _single_wrappers(stack[-1]) for candidates in wrappers for cls in candidates]
    if any(issubclass(cls, RUNNING_NORMALIZERS) for cls in (*map(type, stack), *singles)):
        raise ContractError(
            "The statistics of Gymnasium's NormalizeObservation are neither saved with the model nor frozen for "
            "evaluation, so on another copy of the env its values would be wrong. Remove the wrapper: the learner "
            "standardises observations itself."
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
        elif getattr(cls, "supplies_margin", False) or not issubclass(cls, _RESHAPE + _FRAME_SKIPS):
            continue
        elif issubclass(cls, _FRAME_SKIPS):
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
