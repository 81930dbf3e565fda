"""ManiSkill."""

from functools import partial
from typing import Any

import gymnasium as gym
import torch as th

import safety_sb3 as s3
from safety_sb3_sims.adapter import Adapter, Margin, Margins, adapted, require_kind


def from_maniskill(env: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """ManiSkill as a safety problem. A task's `success` ends the episode, as its `fail` does.

    Neither does in a `ManiSkillVectorEnv` with `ignore_terminations=True`. A negative margin always does.

    Args:
        env: What `gymnasium.make` returns for a ManiSkill task, with wrappers that keep its batches of tensors, or a
            `ManiSkillVectorEnv` around that.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the unwrapped env.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../environments.md#keywords).
    """
    from mani_skill.envs.sapien_env import BaseEnv
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    env, goes_on = (env._env, env.ignore_terminations) if isinstance(env, ManiSkillVectorEnv) else (env, False)
    remedy = "Pass what gymnasium.make returns for it, or a ManiSkillVectorEnv, with no wrapper around that."
    require_kind(env, gym.Env, "from_maniskill", remedy)
    require_kind(env.unwrapped, BaseEnv, "from_maniskill", remedy)
    if env.unwrapped.num_envs > 1 and env.unwrapped.reconfiguration_freq:
        raise s3.ContractError(
            "ManiSkill cannot reset a single copy of a task that it reconfigures. Pass reconfiguration_freq=0."
        )
    return adapted(partial(ManiSkill, env, goes_on), g, l, **settings)


class ManiSkill(Adapter):
    """On a CPU it has one copy."""

    def __init__(self, env: Any, ignores_terminations: bool, **settings: Any) -> None:
        from mani_skill.utils.gym_utils import find_max_episode_steps_value

        self._env, self.simulator, self._ignores_terminations = env, env.unwrapped, ignores_terminations
        actions, limit = env.get_wrapper_attr("single_action_space"), find_max_episode_steps_value(env)
        super().__init__(type(self.simulator).__name__, self.simulator.num_envs, actions, limit, **settings)

    def _start(self, seed: int | None) -> Any:
        if seed is not None:
            # Its seed holds for one reset. Later ones draw from torch's generator.
            th.manual_seed(seed + 1)
        return self._env.reset(seed=seed)[0]

    def _restart(self, envs: th.Tensor) -> Any:
        return self._env.reset(options={"env_idx": envs.nonzero()[:, 0]})[0]

    def _step(self, actions: th.Tensor) -> Any:
        obs, reward, ended, cut, _ = self._env.step(actions)
        return obs, reward, False if self._ignores_terminations else ended, cut

    def close(self) -> None:
        self._env.close()
