"""What an adapter for a batched simulator must get right."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from safety_sb3 import backups
from safety_sb3._observations import Obs, flat, parts
from safety_sb3.registry import get_mode
from safety_sb3.stepping.batching import declared_time_limit
from safety_sb3.stepping.ports import Step, open_port
from safety_sb3.tensor_env import TensorVecEnv
from safety_sb3.testing.problem import require

_REPLAYED = 5


def check_adapter(env: TensorVecEnv, margin: Callable[[Any], Any], steps: int = 200, seed: int = 0) -> None:
    """Play a tensor env at random, and check what simulators most often get wrong.

    `g` and `final_obs` must belong to the state before a reset. A failure must end the episode, and only the time limit
    may count as a timeout. A reset must take no step, and give a start that has not been seen. A seed must repeat the
    starts and steps, and its neighbour must share no start with it. `reset_where` must leave other copies alone.

    Args:
        env: The adapter, with `max_episode_steps` and random starts. Choose limits at which random actions lead both to
            failures and to timeouts.
        margin: `g` as a function of a batch of observations, written apart from the adapter's own.
        steps: The steps that each copy takes.
        seed: Seeds the env and the actions.
    """
    require(isinstance(env, TensorVecEnv), f"A {type(env).__name__} is no TensorVecEnv.")
    require(bool(limit := declared_time_limit(env)), "The env has no attribute max_episode_steps.")
    first, played = _play(env, steps, seed)
    starts, ages, n_failures, n_timeouts = [first], np.zeros(env.num_envs, int), 0, 0
    for step in played:
        ages, failed, ended = ages + 1, step.g < 0, th.as_tensor(step.dones)
        require(not step.lost.any(), "An episode ended, and final_obs is not set.")
        wanted = th.as_tensor(margin(step.next_obs)).numpy(force=True)
        require(np.allclose(step.g, wanted, 1e-3, 1e-4), f"g is {step.g}, but the states arrived in have {wanted}.")
        require(not (failed & (step.timeouts | ~step.dones)).any(), "A failure ran on, or was reported as a timeout.")
        require(bool(step.dones[ages == limit].all()), f"An episode ran past its limit of {limit} steps.")
        require(
            bool((step.timeouts == (ages == limit))[~failed].all()),
            f"timeouts is {step.timeouts} after {ages} steps, with a limit of {limit}.",
        )
        begun, last = _rows(step.obs)[ended], _rows(step.next_obs)[ended]
        require(
            not (begun == last).all(1).any(), "An episode ended, and its last observation came in place of a start."
        )
        starts.append(begun)
        ages[step.dones], n_failures, n_timeouts = 0, n_failures + failed.sum(), n_timeouts + step.timeouts.sum()
    require(
        n_failures > 0 and n_timeouts > 0,
        f"Random actions gave {n_failures} failures and {n_timeouts} timeouts. Choose limits at which both occur.",
    )
    require(_are_distinct(*starts), "Some episodes began at the same start, so they are no independent draws.")
    _check_seeds(env, first, played, seed)
    _check_single_resets(env)


def _rows(obs: Obs) -> th.Tensor:
    return th.cat([flat(part) for part in parts(obs).values()], 1).cpu()


def _are_distinct(*batches: th.Tensor) -> bool:
    return len(th.cat(batches).unique(dim=0)) == sum(map(len, batches))


def _play(env: TensorVecEnv, steps: int, seed: int) -> tuple[th.Tensor, list[Step]]:
    """The starts, and the random steps from them."""
    port = open_port(env, get_mode(backups.AVOID))
    env.seed(seed)
    env.action_space.seed(seed)
    actions = (np.array([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(steps))
    return _rows(port.reset()), [port.step(th.as_tensor(action)) for action in actions]


def _check_seeds(env: TensorVecEnv, first: th.Tensor, played: list[Step], seed: int) -> None:
    first_again, again = _play(env, min(_REPLAYED, len(played)), seed)
    pairs = [(first, first_again), (_rows(played[len(again) - 1].obs), _rows(again[-1].obs))]
    require(all(th.allclose(*pair, 1e-3, 1e-4) for pair in pairs), "The same seed and actions gave other episodes.")
    require(_are_distinct(first, _rows(env.reset())), "A second reset repeated the starts of the first.")
    require(_are_distinct(first, _play(env, 0, seed + 1)[0]), "Neighbouring seeds share a start.")


def _check_single_resets(env: TensorVecEnv) -> None:
    before, chosen = _rows(env.reset()), th.arange(env.num_envs, device=env.device) % 2 == 0
    changed = (_rows(env.reset_where(chosen)) != before).any(1)
    require(
        th.equal(changed, chosen.cpu()), f"reset_where was asked for {chosen.tolist()}, and reset {changed.tolist()}."
    )
