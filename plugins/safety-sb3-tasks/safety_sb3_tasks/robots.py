"""Two of Gymnasium's MuJoCo envs as safety problems, made with the public wrappers alone."""

from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import safety_sb3 as s3

HOPPER_LIMITS = {
    "height": lambda obs: (obs[0] - 0.7) / (1.25 - 0.7),
    "forward tilt": lambda obs: 1 - obs[1] / 0.2,
    "backward tilt": lambda obs: 1 + obs[1] / 0.2,
}
"""What Gymnasium calls healthy. Each is the share that is left of the room that the hopper has when it stands."""


def inverted_pendulum(spread: float = 1.0, **kwargs: Any) -> Any:
    """`safety_sb3/InvertedPendulum-v0`: the pole must stay within 0.2 rad, and the cart 5 cm short of the rail's ends.

    Args:
        spread: Scales the box of starts, which at 1 holds many that cannot be saved. With 0 they are Gymnasium's.
        kwargs: Those of `InvertedPendulum-v5`, such as `render_mode`.
    """

    def g(obs: np.ndarray) -> float:
        return min(1 - abs(obs[1]) / 0.2, 1 - abs(obs[0]) / 0.95)

    # Gymnasium's camera shows only the middle of the rail.
    kwargs = {"default_camera_config": {"distance": 3.3, "elevation": -15.0}, **kwargs}
    return _problem("InvertedPendulum-v5", g, np.zeros(4), np.array([0.9, 0.19, 1.5, 2.0]), spread, kwargs)


def hopper(spread: float = 1.0, **kwargs: Any) -> Any:
    """`safety_sb3/Hopper-v0`, which stored runs and certificates name. Its margin shrinks with the forward speed."""

    def g(obs: np.ndarray) -> float:
        poise = 1 / (1 + np.square(obs[2:6] / (0.5, 0.5, 0.6, 1.0)).sum())
        return min((obs[0] - 0.7) / 0.3, 1 - abs(obs[1]) / 0.2, poise)

    return _hopper(g, spread, kwargs)


def hopper_limits(spread: float = 1.0, **kwargs: Any) -> Any:
    """`safety_sb3/HopperLimits-v0`: Gymnasium's hopper with `HOPPER_LIMITS`, from starts that are tilted and moving.

    Args:
        spread: Scales the box of starts, which at 1 holds some that cannot be saved. With 0 they are Gymnasium's.
        kwargs: Those of `Hopper-v5`, such as `render_mode`.
    """
    return _hopper(HOPPER_LIMITS, spread, kwargs)


def runner(obs: np.ndarray) -> np.ndarray:
    """A driver for the hopper: a PPO policy that has learned to run, and not yet to stay up.

    Args:
        obs: One observation or a batch.
    """
    mean, deviation, *layers = _runner()
    rows = np.clip((obs - mean) / deviation, -10, 10)
    for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        rows = np.tanh(rows @ weight + bias)
    return np.clip(rows @ layers[-2] + layers[-1], -1, 1)


@cache
def _runner() -> list[np.ndarray]:
    with np.load(Path(__file__).parent / "trained" / "hopper-runner.npz") as arrays:
        return list(arrays.values())


def _hopper(g: Any, spread: float, kwargs: Any) -> Any:
    # Positions, then velocities. The hip and the knee bend one way only, and the foot starts clear of the ground.
    centre = np.array([0, 1.29, 0, -0.1, -0.1, 0, *[0] * 6])
    half_width = np.array([0, 0.02, 0.12, 0.1, 0.1, 0.15, 0.3, 0.3, 0.8, 1, 1, 1])
    return _problem("Hopper-v5", g, centre, half_width, spread, {"terminate_when_unhealthy": False, **kwargs})


def _problem(env_id: str, g: Any, centre: np.ndarray, half_width: np.ndarray, spread: float, kwargs: Any) -> Any:
    if not 0 <= spread <= 1:
        raise s3.ContractError(f"spread={spread} is not usable. Pass a number from 0 to 1.")
    # The time limit and the checks come from the id under which this env is registered.
    env = s3.with_margins(gym.make(env_id, **kwargs).unwrapped, g)
    if not spread:
        return env
    starts = gym.spaces.Box(centre - spread * half_width, centre + spread * half_width, dtype=np.float64)
    return s3.with_starts(env, starts, place=_place)


def _place(env: Any, state: np.ndarray) -> np.ndarray:
    env.set_state(*np.split(state, 2))
    # Gymnasium has no public way to observe a MuJoCo env without stepping it.
    return env._get_obs()
