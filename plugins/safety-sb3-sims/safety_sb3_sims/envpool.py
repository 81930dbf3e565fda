"""EnvPool, which would spend a step on each reset."""

from functools import partial
from typing import Any

import numpy as np
import torch as th

import safety_sb3 as s3
from safety_sb3_sims.adapter import Adapter, Margin, Margins, adapted, require_kind


def from_envpool(pool: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """EnvPool as a safety problem. Seeding it builds the pool anew, since a pool's seeds are fixed.

    Args:
        pool: What `envpool.make_gymnasium` returns, with one player and without `batch_size`.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the last step's `info`.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../environments.md#keywords).
    """
    from envpool.python.gymnasium_envpool import GymnasiumEnvPoolMixin

    require_kind(pool, GymnasiumEnvPoolMixin, "from_envpool", "Pass what envpool.make_gymnasium returns.")
    if pool.is_async or pool.config["max_num_players"] > 1:
        raise s3.ContractError("All copies must step together, with one player. Leave batch_size out of the pool.")
    return adapted(partial(EnvPool, pool), g, l, **settings)


class EnvPool(Adapter):
    """Its arrays are on the host."""

    def __init__(self, pool: Any, **settings: Any) -> None:
        self._pool, config = pool, pool.config
        task = config.get("task_name", type(pool).__name__.removesuffix("GymnasiumEnvPool"))
        super().__init__(task, pool.num_envs, pool.action_space, config["max_episode_steps"], **settings)

    def _start(self, seed: int | None) -> Any:
        if seed is not None:
            # EnvPool gives copy i the seed `seed + i`, so that neighbouring seeds would share their episodes.
            seeds = (np.random.SeedSequence(seed).generate_state(self.num_envs) >> 1).tolist()
            old, spec = self._pool, type(self._pool.spec)
            self._pool = type(old)(spec(spec.gen_config(**old.config | {"env_seed": seeds})))
        return self._pool.reset()[0]

    def _restart(self, envs: th.Tensor) -> Any:
        import optree

        # It answers with the chosen rows alone.
        obs, rows = self._pool.reset(np.flatnonzero(envs))[0], (envs.cumsum(0) - 1).numpy()
        return optree.tree_map(lambda part: part[rows], obs)

    def _step(self, actions: th.Tensor) -> Any:
        *result, self.simulator = self._pool.step(actions.numpy())
        return result

    def close(self) -> None:
        self._pool.close()
