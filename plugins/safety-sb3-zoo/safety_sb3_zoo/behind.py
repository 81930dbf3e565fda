"""Learning a task's own reward behind a filter."""

import os
from typing import Any

import gymnasium as gym

import safety_sb3 as s3


class TaskReward(gym.Wrapper):
    """The reward that `with_margins` put aside, less `penalty` on a step that fails."""

    def __init__(self, env: gym.Env, penalty: float) -> None:
        super().__init__(env)
        self.penalty = penalty

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, g, terminated, truncated, info = self.env.step(action)
        if "task_reward" not in info:
            raise s3.ContractError(
                "The env gives no info['task_reward']. Give it its margin with safety_sb3.with_margins, which keeps "
                "the reward there. If its reward is the task's already, use safety_sb3.with_filter."
            )
        failed = float(g) < 0
        reward = float(info["task_reward"]) - self.penalty * failed
        return obs, reward, terminated, truncated, info | {"g": g, "failed": failed}


def behind_filter(
    env: gym.Env | str, shield: s3.SafetyFilter | str | os.PathLike[str] | None, penalty: float = 0.0
) -> gym.Env:
    """An env for any RL library: the task's own reward, with every action passed through a filter.

    Each step's `info` has the margin as `g`, whether it is below 0 as `failed`, and with a filter `intervened`.

    Args:
        env: A Gymnasium env or its id, made a safety problem by `with_margins`. Use the one that the filter was
            certified on.
        shield: A filter; or a run folder or model file that has a certified one, as for `load_filter`; or None, to
            learn without one.
        penalty: What is subtracted from the reward of a step that fails.
    """
    env = gym.make(env) if isinstance(env, str) else env
    if not isinstance(env, gym.Env):
        raise s3.ContractError(f"behind_filter takes one Gymnasium env, not a {type(env).__name__}. Wrap each copy.")
    if isinstance(shield, str | os.PathLike):
        shield = s3.load_filter(shield)
    return TaskReward(env if shield is None else s3.with_filter(env, shield), penalty)
