"""From whatever the user hands `protect` to a batch of envs, and what its observations leave out."""

import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from safety_sb3._observations import from_user, parts
from safety_sb3.envs import make_tensor_env
from safety_sb3.errors import ContractError, one_line
from safety_sb3.modes import SAFETY
from safety_sb3.protection.batches import GuardedTensorEnv, GuardedVecEnv
from safety_sb3.protection.copies import Copies, Here, Host
from safety_sb3.protection.deadlines import Deadline
from safety_sb3.protection.losses import Losses
from safety_sb3.protection.processes import Processes
from safety_sb3.refinement.randomness import Misses, misses_of, random_steps
from safety_sb3.registry import REGISTRY, EnvSpec
from safety_sb3.stepping.allowance import CURRENT
from safety_sb3.stepping.batching import BatchedEnv, as_batch
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.ports import open_port
from safety_sb3.tensor_env import TensorVecEnv
from safety_sb3.wrappers import with_margins

_TENSOR_COPIES, _MOST_COPIES, _FEWEST_COPIES = 256, 32, 8
_SLOW = 5e-4
"""A step of this many seconds is worth sending to another process."""
_PROBES = 3
_HISTORIES = 3, 10


def batch_of(
    env: Any,
    limits: Mapping[str, Any] | None,
    budget: int | None,
    workers: int,
    stack: ExitStack,
    losses: Losses,
    least_seconds: float | None = None,
) -> BatchedEnv:
    """The env with its limits, in several copies if more can be made. The stack closes those that are made here.

    An episode that the simulator loses is entered in `losses`, and ends with a step that is `broken`.
    """
    stack.enter_context((deadline := Deadline(least_seconds)).enforced())
    # At the end of each batch of episodes some copies idle, and their steps count too.
    copies = _MOST_COPIES if budget is None or budget > 1_000_000 else _FEWEST_COPIES
    if isinstance(env, str):
        offer = REGISTRY.catalogue().offers[EnvSpec].get(env)
        is_tensor = offer is not None and offer.spec.tensor_target and limits is None
        n_tensor = _TENSOR_COPIES if budget is None else copies
        env = partial(make_tensor_env, env, n_tensor) if is_tensor else partial(gym.make, env)
    if not callable(env):
        return _guarded(_limited(lambda: env, limits), losses, deadline)
    if not isinstance(first := (make := partial(_limited, env, limits))(), gym.Env):
        return _guarded(stack.enter_context(closing(first)), losses, deadline)
    here = stack.enter_context(closing(Here([first], make, deadline)))
    if workers > 1 and hasattr(os, "fork") and (spread := _spread(here, make, workers, stack, losses, deadline)):
        return Copies(spread, losses)
    here.grow(copies)
    return Copies(here, losses)


def _limited(make: Callable[[], Any], limits: Mapping[str, Any] | None) -> Any:
    return make() if limits is None else with_margins(make(), g=limits)


def _guarded(env: Any, losses: Losses, deadline: Deadline) -> BatchedEnv:
    """An env or a batch that cannot be made anew."""
    if isinstance(batch := as_batch(env, monitor_wrapper=False), TensorVecEnv):
        return GuardedTensorEnv(batch, losses, deadline)
    if type(batch) is DummyVecEnv:
        return Copies(Here(batch.envs, None, deadline), losses)
    return GuardedVecEnv(batch, losses, deadline)


def _spread(
    here: Here, make: Callable[[], gym.Env], workers: int, stack: ExitStack, losses: Losses, deadline: Deadline
) -> Processes | None:
    """Processes, if the env is slow enough, and is the same env there."""
    action = here.envs[0].action_space.sample()
    for seed in range(_PROBES):
        # Twice, since a first step may compile something, and to see whether the env repeats itself.
        seen, seconds = zip(*(_probe(here, seed, action) for _ in range(2)), strict=True)
        for error in (errors := [one for one in seen if isinstance(one, Exception)]):
            losses.add(error)
        if not errors:
            break
    if errors or min(seconds) < _SLOW:
        return None
    with ExitStack() as trial:
        try:
            # Its calls are timed anew, since what is already compiled here is not so there.
            spread = Processes(make, here.envs[0], max(_FEWEST_COPIES, workers), workers, Deadline(deadline.least))
            numbers, _ = _probe(trial.enter_context(closing(spread)), seed, action)
            if isinstance(numbers, Exception):
                raise numbers
            if np.array_equal(*seen) and not np.allclose(seen[0], numbers, 1e-4, 1e-6):
                raise ContractError("it steps differently there, as when a script changes a setting of its module")
        except Exception as error:
            warnings.warn(
                f"The env cannot run in other processes, so it runs in this one: {one_line(error)}", stacklevel=4
            )
            return None
        stack.enter_context(trial.pop_all())
    return spread


def _probe(host: Host, seed: int, action: Any) -> tuple[np.ndarray | Exception, float]:
    """Where an episode's first step leads in the first copy, or its error, and the seconds that the step took."""
    if isinstance(start := host.run("reset", {0: seed})[0], Exception):
        return start, 0.0
    if (allowance := CURRENT.get()) is not None:
        allowance.spend(1)
    began = time.perf_counter()
    step, seconds = host.run("step", {0: action})[0], time.perf_counter() - began
    if isinstance(step, Exception):
        return step, seconds
    return np.hstack([step.g, *(from_user(part).ravel() for part in parts(step.obs).values())]), seconds


def memory_for(env: BatchedEnv, control: spaces.Space, n_steps: int) -> tuple[Memory | None, float]:
    """The shortest history that explains what the observation alone does not, and the share that stays unexplained."""

    def misses(memory: Memory | None) -> Misses:
        space = env.observation_space if memory is None else memory.window_space
        return misses_of(random_steps(open_port(env, SAFETY, memory), space, n_steps))

    best, left = None, misses(None)
    for length in _HISTORIES if isinstance(env.observation_space, spaces.Box | spaces.Dict) else ():
        if left.share:
            found = misses(memory := Memory(env.observation_space, control, length))
            # With many inputs, an error is slow to settle. So it counts here whether it lasts or not.
            if len(found.errors) and found.errors[left.is_lasting].max() < 0.6 * left.share:
                best, left = memory, found
    return best, left.share
