"""mjlab, and the interface of a manager-based env, which it shares with Isaac Lab."""

from collections.abc import Iterator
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
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../environments.md#keywords).
    """
    from mjlab.envs import ManagerBasedRlEnv

    require_kind(env, ManagerBasedRlEnv, "from_mjlab", "Pass a ManagerBasedRlEnv: env.unwrapped.")
    return adapted(partial(Managed, env), g, l, **settings)


class Managed(Adapter):
    """Its `step` resets finished copies before it observes them, so that reset is held back."""

    def __init__(self, env: Any, **settings: Any) -> None:
        self.simulator = env
        self.lasting_draws = " and ".join(dict.fromkeys(_lasting_draws(env))) or None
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


def _lasting_draws(env: Any) -> Iterator[str]:
    for mode, names in env.event_manager.active_terms.items():
        for term in map(env.event_manager.get_term_cfg, names):
            if mode in ("startup", "prestartup"):
                yield f"its {mode} events"
            elif mode == "reset" and term.min_step_count_between_reset:
                yield "its events with a min_step_count_between_reset"
            elif mode == "interval" and term.is_global_time:
                yield "its events with is_global_time"
    if env.curriculum_manager.active_terms:
        yield "its curriculum"
    for part in vars(env.cfg.scene).values():
        if getattr(part, "terrain_type", None) == "generator":
            yield "its terrain generator"
        # Only the spawners that give each copy one of several assets have this setting.
        if hasattr(getattr(part, "spawn", None), "random_choice"):
            yield "its choice of assets"
