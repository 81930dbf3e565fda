"""An env's method `critic_obs()`, as programs written for safety-stable-baselines have it, as a key of a Dict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3._observations import Obs, parts
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import BatchedEnv, has_attribute
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorWrapper

KEY = "critic_obs"


class _WithCriticObs(TensorWrapper):
    def __init__(self, venv: TensorVecEnv, shape: tuple[int, ...]) -> None:
        own = {key or "obs": space for key, space in parts(venv.observation_space).items()}
        super().__init__(venv, spaces.Dict(own | {KEY: spaces.Box(-np.inf, np.inf, shape)}))

    def _observe(self, obs: Obs) -> Obs:
        return {key or "obs": part for key, part in parts(obs).items()} | {KEY: getattr(self.venv, KEY)()}

    def step_tensor(self, actions: Any) -> TensorStep:
        result = super().step_tensor(actions)
        # What the critic would have seen before a reset is gone.
        self.final_obs = None
        return result


def with_critic_obs(env: Any, critic_only: Sequence[str] | None = None) -> BatchedEnv:
    """The batch with that key, if it has the method. With a model's `critic_only`, only if that has the key."""
    if env is None or not (critic_only is None or KEY in critic_only) or KEY in parts(env.observation_space):
        return env
    if not isinstance(env, TensorVecEnv) and has_attribute(env, KEY):
        raise ContractError(
            f"The env has {KEY}, which is read only on a TensorVecEnv. Return it under a key of a Dict observation, "
            "and name that key in critic_only=."
        )
    if not callable(read := getattr(env, KEY, None)):
        return env
    # Before its first reset an env may have no state to tell of.
    env.reset()
    return env if (first := read()) is None else _WithCriticObs(env, tuple(first.shape[1:]))
