"""From whatever the user hands `protect` to a batch of envs, and what its observations leave out."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from safety_sb3.envs import make_tensor_env
from safety_sb3.modes import SAFETY
from safety_sb3.refinement.randomness import random_steps, unexplained_share
from safety_sb3.registry import REGISTRY, EnvSpec
from safety_sb3.stepping.allowance import CURRENT
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.ports import open_port
from safety_sb3.wrappers import with_margins

_TENSOR_COPIES, _MOST_COPIES, _FEWEST_COPIES = 256, 32, 8
_SLOW = 5e-4
"""A step of this many seconds is worth sending to another process."""
_HISTORIES = 3, 10


def batch_of(env: Any, limits: Mapping[str, Any] | None, budget: int | None, workers: int, stack: ExitStack) -> Any:
    """The env with its limits, in several copies if more can be made. The stack closes those that are made here."""

    def limited(one: Any) -> Any:
        return one if limits is None else with_margins(one, g=limits)

    # At the end of each batch of episodes some copies idle, and their steps count too.
    copies = _MOST_COPIES if budget is None or budget > 1_000_000 else _FEWEST_COPIES
    if isinstance(env, str):
        offer = REGISTRY.catalogue().offers[EnvSpec].get(env)
        if offer is not None and offer.spec.tensor_target and limits is None:
            return stack.enter_context(closing(make_tensor_env(env, _TENSOR_COPIES if budget is None else copies)))
        env = partial(gym.make, env)
    if not callable(env):
        return limited(env)
    first = stack.enter_context(closing(limited(env())))
    if not isinstance(first, gym.Env):
        return first
    makers: list[Callable[[], gym.Env]] = [lambda: limited(env())] * copies
    if workers > 1 and _step_seconds(first) > _SLOW:
        return stack.enter_context(closing(SubprocVecEnv(makers[: max(_FEWEST_COPIES, workers)])))
    return stack.enter_context(closing(DummyVecEnv(makers)))


def _step_seconds(env: gym.Env) -> float:
    """The second of two steps, since a first may compile something."""
    for _ in range(2):
        env.reset()
        if (allowance := CURRENT.get()) is not None:
            allowance.spend(1)
        action, start = env.action_space.sample(), time.perf_counter()
        env.step(action)
    return time.perf_counter() - start


def memory_for(env: BatchedEnv, control: spaces.Space, n_steps: int) -> tuple[Memory | None, float]:
    """The shortest history that explains what the observation alone does not, and the share that stays unexplained."""

    def share(memory: Memory | None) -> float:
        space = env.observation_space if memory is None else memory.window_space
        return unexplained_share(random_steps(open_port(env, SAFETY, memory), space, n_steps))

    best, left = None, share(None)
    for length in _HISTORIES if isinstance(env.observation_space, spaces.Box | spaces.Dict) else ():
        if left and (found := share(memory := Memory(env.observation_space, control, length))) < 0.6 * left:
            best, left = memory, found
    return best, left
