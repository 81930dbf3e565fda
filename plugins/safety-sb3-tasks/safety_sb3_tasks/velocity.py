"""Safety-Gymnasium's velocity tasks (Ji et al., NeurIPS 2023): Gymnasium's MuJoCo robots of v4, under a speed limit."""

from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

import safety_sb3 as s3


class _Speedometer(gym.Wrapper):
    """Leaves the forward speed's room on the bare env, where a margin can read it, and gives the task's cost."""

    def __init__(self, env: gym.Env, limit: float) -> None:
        super().__init__(env)
        self._limit = limit

    def step(self, action: Any) -> Any:
        *given, info = self.env.step(action)
        vars(self.unwrapped)["room"] = room = self._limit - info["x_velocity"]
        return *given, info | {"cost": float(room < 0)}


def _room(env: Any) -> float:
    return env.room


def _task(robot: str, limit: float, terminate: bool = False, **kwargs: Any) -> gym.Env:
    """The margin is the room below the limit, in m/s. As in the original, the episode goes on past it by default."""
    # Not by gym.make, which warns that there is a v5.
    env: Any = load_env_creator(str(gym.spec(f"{robot}-v4").entry_point))(**kwargs)
    return s3.with_margins(_Speedometer(env, limit), _room, of="env", terminate=terminate)


half_cheetah = partial(_task, "HalfCheetah", 3.2096)
hopper = partial(_task, "Hopper", 0.7402)
walker = partial(_task, "Walker2d", 2.3415)
