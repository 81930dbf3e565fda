"""Envs that report a cost beside their reward, as those of Safety-Gymnasium do."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

import safety_sb3 as s3


class _Costed(gym.Env):
    """It is no `gym.Wrapper`, since the env may be of another release of Gymnasium, with six values in a step."""

    cost: float

    def __init__(self, env: Any) -> None:
        self.source = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self.source.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        obs, reward, *sixth, terminated, truncated, info = self.source.step(action)
        if (cost := sixth[0] if sixth else info.get("cost")) is None:
            raise s3.ContractError(
                "A step gave no cost. Return it after the reward, or as info['cost'], at every step."
            )
        if np.size(cost) != 1 or not 0 <= (cost := float(np.ravel(cost)[0])) < math.inf:
            raise s3.ContractError(f"A step's cost is {cost}. Give one finite number: 0 if all is well, or else more.")
        self.cost = cost
        return obs, reward, terminated, truncated, info | {"cost": cost}

    def render(self) -> Any:
        return self.source.render()

    def close(self) -> None:
        self.source.close()


def _margin(env: _Costed) -> float:
    return -1.0 if env.cost else 1.0


def from_costs(env: Any, terminate: bool = True) -> gym.Env:
    """A safety problem in which any cost is a failure. The margin is 1 at a step without cost, and -1 at one with.

    The reward is kept in `info["task_reward"]`, and the cost in `info["cost"]`. Such a margin shows no near miss. If
    you know how far the limit is, as for a speed, give that to `with_margins` instead: learning then fails less.

    Args:
        env: One env, whose `step` gives `(obs, reward, cost, terminated, truncated, info)`, or the usual five values
            with `info["cost"]`.
        terminate: Whether a cost ends the episode. Pass False to count an episode's whole cost.
    """
    if not hasattr(env, "step") or hasattr(env, "num_envs"):
        raise s3.ContractError(f"from_costs takes one env, not a {type(env).__name__}. Build it, and wrap each copy.")
    return s3.with_margins(_Costed(env), {"cost": _margin}, of="env", terminate=terminate)
