"""VMAS, whose agents become one controller."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3_sims.adapter import Adapter, Margin, Margins, adapted, flattened, require_kind


def from_vmas(env: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """VMAS as a safety problem. One controller drives all agents: their observations and actions are joined in order.

    Args:
        env: What `vmas.make_env` returns, with continuous actions and no `wrapper`.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets `env`.
        l: The target margin.
        settings: `of`, `max_episode_steps` and `action_bound`, [as for all](../environments.md#keywords).
    """
    from vmas.simulator.environment import Environment

    require_kind(env, Environment, "from_vmas", "Pass what vmas.make_env returns without a wrapper.")
    if not env.continuous_actions:
        raise s3.ContractError("from_vmas joins the agents' actions into one Box. Pass continuous_actions=True.")
    return adapted(partial(Vmas, env), g, l, **settings)


class Vmas(Adapter):
    """It resets one copy at a time."""

    def __init__(self, env: Any, **settings: Any) -> None:
        self.simulator, boxes = env, [env.get_agent_action_space(agent) for agent in env.agents]
        self._widths = [box.shape[0] for box in boxes]
        actions = spaces.Box(np.hstack([box.low for box in boxes]), np.hstack([box.high for box in boxes]))
        # Scenarios are loaded from files, and all classes are called Scenario.
        task = Path(inspect.getfile(env.scenario.make_world)).stem
        super().__init__(task, env.num_envs, actions, env.max_steps, **settings)

    def _joined(self, obs: Any) -> th.Tensor:
        parts = flattened(obs if isinstance(obs, dict) else dict(enumerate(obs))).values()
        return th.cat([part.reshape(self.num_envs, -1) for part in parts], 1)

    def _start(self, seed: int | None) -> Any:
        return self._joined(self.simulator.reset(seed=seed))

    def _restart(self, envs: th.Tensor) -> Any:
        *others, last = envs.nonzero()[:, 0].tolist()
        for index in others:
            self.simulator.reset_at(index, return_observations=False)
        return self._joined(self.simulator.reset_at(last))

    def _step(self, actions: th.Tensor) -> Any:
        obs, rewards, *_ = self.simulator.step(list(actions.split(self._widths, 1)))
        # The step's own flag may include the time limit.
        return self._joined(obs), self._joined(rewards).sum(1), self.simulator.scenario.done(), False
