"""ManiSkill."""

from functools import partial
from typing import Any

import torch as th

import safety_sb3 as s3
from safety_sb3_sims.adapter import Adapter, Margin, Margins, adapted, require_kind


def from_maniskill(env: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """ManiSkill as a safety problem. A task's `success` ends the episode, as its `fail` does.

    Args:
        env: What `gymnasium.make` returns for a ManiSkill task, with wrappers that keep its batches of tensors.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the unwrapped env.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../simulators.md#keywords).
    """
    from mani_skill.envs.sapien_env import BaseEnv
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    env = env._env if isinstance(env, ManiSkillVectorEnv) else env
    require_kind(getattr(env, "unwrapped", env), BaseEnv, "from_maniskill", "Pass what gymnasium.make returns for it.")
    return adapted(partial(ManiSkill, env), g, l, **settings)


class ManiSkill(Adapter):
    """On a CPU it has one copy."""

    def __init__(self, env: Any, **settings: Any) -> None:
        from mani_skill.utils.gym_utils import find_max_episode_steps_value

        self._env, self.simulator = env, env.unwrapped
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
        return self._env.step(actions)[:4]

    def close(self) -> None:
        self._env.close()
