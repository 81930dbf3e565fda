"""mjlab and Isaac Lab, which share the interface of a manager-based env."""

from functools import partial
from typing import Any

import torch as th

import safety_sb3 as s3
from safety_sb3_sims.adapter import Adapter, Margin, Margins, adapted, require_kind


def from_mjlab(env: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """An mjlab env as a safety problem. Its actions are unbounded, so pass `action_bound`.

    Args:
        env: A `ManagerBasedRlEnv`, without rsl_rl's wrapper.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets `env`, as a reward term does.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../simulators.md#keywords).
    """
    from mjlab.envs import ManagerBasedRlEnv

    require_kind(env, ManagerBasedRlEnv, "from_mjlab", "Pass a ManagerBasedRlEnv: env.unwrapped.")
    return adapted(partial(Managed, env), g, l, **settings)


def from_isaac_lab(env: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """An Isaac Lab env as a safety problem. This is mjlab's adapter, and has never been run on Isaac Lab itself.

    Args:
        env: A `ManagerBasedRLEnv`, or what `gymnasium.make` returns for one. Direct envs are refused.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the unwrapped env.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../simulators.md#keywords).
    """
    base = getattr(env, "unwrapped", env)
    if not all(hasattr(base, name) for name in ("observation_manager", "termination_manager", "_reset_idx")):
        raise s3.ContractError(f"from_isaac_lab got a {type(base).__name__}. Pass a task that is manager-based.")
    return adapted(partial(Managed, base), g, l, **settings)


class Managed(Adapter):
    """Its `step` resets finished copies before it observes them, so that reset is held back."""

    def __init__(self, env: Any, **settings: Any) -> None:
        self.simulator = env
        if "startup" in env.event_manager.available_modes or env.curriculum_manager.active_terms:
            self.lasting_draws = "its startup events or its curriculum"
        task = f"{type(env.cfg).__name__} with {', '.join(env.observation_manager.active_terms)}"
        # Without a time_out term the length is 0, or is never acted on.
        super().__init__(task, env.num_envs, env.single_action_space, env.max_episode_length or None, **settings)

    def _start(self, seed: int | None) -> Any:
        return self.simulator.reset(seed=seed)[0]

    def _restart(self, envs: th.Tensor) -> Any:
        return self.simulator.reset(env_ids=envs.nonzero()[:, 0])[0]

    def _step(self, actions: th.Tensor) -> Any:
        # Isaac Lab has no setting for this.
        self.simulator._reset_idx = lambda _envs: None
        try:
            return self.simulator.step(actions)[:4]
        finally:
            del self.simulator._reset_idx

    def close(self) -> None:
        self.simulator.close()
