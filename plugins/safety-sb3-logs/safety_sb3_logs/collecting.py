"""Record a log from an env."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.log import Log

_MOST_FRUITLESS = 1000


def collect(
    env: Any,
    controller: Any = "random",
    steps: int = 10_000,
    seed: int | None = None,
    *,
    shield: Any = None,
    max_ep_steps: int | None = None,
    early_end: str | None = None,
    keep: Callable[[Log], Any] | None = None,
) -> Log:
    """Play a controller, and log exactly `steps` transitions. `add_to_log` stores them after earlier ones.

    An env tells no margin at its reset, so an episode's rows begin with the state after its first step. They end with
    its first failure. The actions are those that ran, with any disturbance, and observations are flattened.

    Args:
        env: An env of any kind whose reward is the margin, or its id.
        controller: A model, a function from a batch of observations to controls, or `"random"` for uniform ones.
        steps: The transitions to log.
        seed: Seeds the env and the random controller. With the same seed, the same episodes are logged again.
        shield: A filter in front of the controller.
        max_ep_steps: Ends episodes earlier than the env would.
        early_end: `"safe"` if the env ends episodes with `g >= 0` outside any target, and those are no failures.
            Otherwise such an ending is refused, since only `g < 0` can show a failure in a log.
        keep: Called once with the log, and with the episodes so far if an exception or Ctrl-C cuts it short.
    """
    if steps < 1 or steps % 1:
        raise s3.ContractError(f"steps={steps} is not usable. Pass a whole number, 1 or more.")
    if early_end not in (None, "safe", "failure"):
        raise s3.ContractError(f"early_end={early_end!r} is unknown. Pass 'safe', or leave it out.")
    env, rng = gym.make(env) if isinstance(env, str) else env, np.random.default_rng(seed)
    if isinstance(controller, str):
        controller = _random(controller, env, shield, int(rng.integers(2**30)))
    episodes: list[Any] = []
    left, played, count = int(steps), 0, getattr(env, "num_envs", 1)
    try:
        while left > 0:
            # One episode for each env, so that a plant is not run for longer than is logged.
            options: dict[str, Any] = {"seed": int(rng.integers(2**30)), "shield": shield, "max_ep_steps": max_ep_steps}
            for episode in s3.record_trajectories(controller, env, count, **options):
                _require_explained(episode, early_end)
                if (n := min(len(episode.g) - 1, left)) > 0:
                    episodes.append((episode, n))
                    left -= n
            if (played := played + count) >= _MOST_FRUITLESS and not episodes:
                raise s3.ContractError(f"{played} episodes ended with their first step, which leaves nothing to log.")
    finally:
        log = _as_log(episodes) if episodes else None
        if log is not None and keep is not None:
            keep(log)
    assert log is not None, "steps is at least 1"
    return log


def _require_explained(episode: Any, early_end: str | None) -> None:
    has_arrived = episode.l is not None and episode.l[-1] >= 0
    if episode.terminated and not (episode.failed or has_arrived or early_end == "safe"):
        raise s3.ContractError(
            f"The env ended an episode after {len(episode.g)} steps, with g = {episode.g[-1]:.4g} and outside any "
            "target. A log shows a failure only as g < 0, so all that is learned from it would call that state safe. "
            "If it is a crash, make the reward a margin that is negative there. If it is a landing or a finished job, "
            "pass early_end='safe' or --early-end safe."
        )


def _as_log(episodes: list[Any]) -> Log:
    def joined(column: Any) -> np.ndarray:
        return np.concatenate([column(episode)[: n + 1] for episode, n in episodes])

    has_target = all(episode.l is not None for episode, _ in episodes)
    return Log(
        np.repeat(np.arange(len(episodes)), [n + 1 for _, n in episodes]),
        joined(lambda episode: _flat(episode.observations)[1:]),
        joined(lambda episode: np.roll(episode.actions, -1, axis=0)),
        joined(lambda episode: episode.g),
        joined(lambda episode: episode.l) if has_target else None,
    )


def _flat(obs: Any) -> np.ndarray:
    return np.hstack([part.reshape(len(part), -1) for part in (obs.values() if isinstance(obs, dict) else [obs])])


def _random(name: str, env: Any, shield: Any, seed: int) -> Any:
    if name != "random":
        raise s3.ContractError(f"{name!r} is no controller. Pass 'random', a model or a function of observations.")
    space = deepcopy(
        getattr(env, "single_action_space", env.action_space) if shield is None else shield.controller.action_space
    )
    space.seed(seed)
    dim = _control_dim(env)
    return lambda obs: np.array([np.ravel(space.sample())[:dim] for _ in _flat(obs)])


def _control_dim(env: Any) -> int | None:
    """How much of a game's action is the control; None for other envs."""
    name = "ctrl_action_dim"
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if isinstance(env, s3.TensorVecEnv):
        return getattr(env, name, None)
    if isinstance(env, gym.vector.VectorEnv):
        return next(map(_control_dim, getattr(env.unwrapped, "envs", ())), None)
    return env.get_attr(name)[0] if env.has_attr(name) else None
