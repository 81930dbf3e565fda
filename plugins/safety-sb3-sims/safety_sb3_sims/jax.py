"""Brax and MuJoCo Playground, whose own auto-reset returns each copy to one cached start."""

import secrets
from functools import partial
from typing import Any

import torch as th
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3_sims.adapter import Adapter, Margin, Margins, adapted, require_kind

_TRAINING_WRAPPERS = "AutoReset", "Vmap", "Episode"


def from_brax(env: Any, num_envs: int, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """Brax as a safety problem. Arrays pass between JAX and torch by DLPack, and stay on JAX's default device.

    Args:
        env: What `brax.envs.get_environment` returns. It has no time limit, so pass `max_episode_steps`.
        num_envs: The number of copies.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the batched `State`.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../environments.md#keywords).
    """
    from brax.envs import Env

    require_kind(env, Env, "from_brax", "Pass what brax.envs.get_environment returns.")
    return adapted(partial(Jax, env, num_envs), g, l, **settings)


def from_playground(env: Any, num_envs: int, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """MuJoCo Playground as a safety problem, in the same way. The default time limit is the task's `episode_length`.

    Each action is held for the task's `action_repeat` steps, by `repeat_actions`. As in Playground, the time limit
    counts single steps.

    Args:
        env: What `mujoco_playground.registry.load` returns.
        num_envs: The number of copies.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the batched `State`.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../environments.md#keywords).
    """
    from mujoco_playground import MjxEnv

    require_kind(env, MjxEnv, "from_playground", "Pass what mujoco_playground.registry.load returns.")
    config = env.unwrapped._config
    single = adapted(
        partial(Jax, env, num_envs), g, l, **{"max_episode_steps": config.get("episode_length")} | settings
    )
    return single if (times := config.get("action_repeat", 1)) == 1 else s3.repeat_actions(single, times)


class Jax(Adapter):
    """A pure `reset(key)` and `step(state, action)`, for one copy with actions in [-1, 1]."""

    def __init__(self, env: Any, num_envs: int, **settings: Any) -> None:
        import jax

        layer = env
        while layer is not None:
            if any(word in type(layer).__name__ for word in _TRAINING_WRAPPERS):
                raise s3.ContractError(
                    f"The adapter batches, times and resets the copies itself, and {type(layer).__name__} would too. "
                    "Pass the env without its training wrappers."
                )
            layer = vars(layer).get("env")
        if num_envs < 1:
            raise s3.ContractError(f"num_envs={num_envs} leaves nothing to step. Pass 1 or more.")

        def start(key: Any) -> Any:
            key, own = jax.random.split(key)
            return key, jax.vmap(env.reset)(jax.random.split(own, num_envs))

        def merged(envs: Any, fresh: Any, state: Any) -> Any:
            def rows(new: Any, old: Any) -> Any:
                # Warp keeps some buffers for all copies together, and fills them anew at each step.
                if old.shape[:1] != (num_envs,):
                    return old
                return jax.numpy.where(envs.reshape(-1, *[1] * (old.ndim - 1)), new, old)

            return jax.tree.map(rows, fresh, state)

        self._jax, self._key = jax, jax.random.PRNGKey(secrets.randbits(31))
        self._fresh, self._merged, self._stepped = (jax.jit(one) for one in (start, merged, jax.vmap(env.step)))
        super().__init__(
            type(env.unwrapped).__name__, num_envs, spaces.Box(-1, 1, (env.action_size,)), None, **settings
        )

    def _start(self, seed: int | None) -> Any:
        self._key, self.simulator = self._fresh(self._key if seed is None else self._jax.random.PRNGKey(seed))
        return self.simulator.obs

    def _restart(self, envs: th.Tensor) -> Any:
        self._key, fresh = self._fresh(self._key)
        self.simulator = self._merged(self._jax.dlpack.from_dlpack(envs.clone()), fresh, self.simulator)
        return self.simulator.obs

    def _step(self, actions: th.Tensor) -> Any:
        self.simulator = state = self._stepped(self.simulator, self._jax.dlpack.from_dlpack(actions.contiguous()))
        return state.obs, state.reward, state.done, False
