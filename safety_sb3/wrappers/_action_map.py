"""A change of an env's actions, written once on the last axis and served to both kinds of env."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3._observations import Obs
from safety_sb3.stepping.batching import Wrapper
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorWrapper
from safety_sb3.wrappers._kinds import control_dim_of, flags


class ActionMap(ABC):
    """From a flat Box action to the env's own. It may have a memory, which it then shows in the observation."""

    action_space: spaces.Box

    def __init__(self, env: gym.Env | TensorVecEnv) -> None:
        self.env, self.observation_space, self.ctrl_action_dim = env, env.observation_space, control_dim_of(env)

    def array(self, values: Any) -> Array:
        """Numbers in the form that the env works with."""
        if isinstance(self.env, TensorVecEnv):
            return th.as_tensor(values, dtype=th.float32, device=self.env.device)
        return np.asarray(values, np.float64)

    def shaped(self, flat: Array, space: Any) -> Array:
        """Flat actions as members of a Box."""
        action = flat.reshape(*flat.shape[:-1], *space.shape)
        return action if isinstance(action, th.Tensor) else action.astype(space.dtype).clip(space.low, space.high)

    def flat(self, action: Any) -> Array:
        """The inverse of `shaped`."""
        return self.array(action).reshape(*([self.env.num_envs] if isinstance(self.env, TensorVecEnv) else []), -1)

    @abstractmethod
    def apply(self, action: Array) -> Any:
        """The env's action."""

    @abstractmethod
    def revert(self, action: Array, executed: Any) -> Array:
        """What `action`, just applied, amounts to, given that the env ran `executed` in its place."""

    def forget(self, envs: Array = True) -> None:  # noqa: B027
        """New episodes begin."""

    def observe(self, obs: Obs) -> Obs:
        """The observation with the memory."""
        return obs

    def wrapped(self) -> Any:
        """The env behind this map."""
        return TensorMappedActions(self) if isinstance(self.env, TensorVecEnv) else MappedActions(self)


class MappedActions(Wrapper):
    """An `ActionMap` on a Gymnasium env."""

    def __init__(self, action_map: Any) -> None:
        super().__init__(action_map.env)
        self._map, self.ctrl_action_dim = action_map, action_map.ctrl_action_dim
        self.action_space, self.observation_space = action_map.action_space, action_map.observation_space

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._map.forget()
        return self._map.observe(obs), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        space: Any = self.action_space
        action = self._map.flat(action).clip(space.low, space.high)
        obs, reward, terminated, truncated, info = self.env.step(self._map.apply(action))
        if info.get("executed_action") is not None:
            info = {**info, "executed_action": self._map.revert(action, info["executed_action"])}
        return self._map.observe(obs), reward, terminated, truncated, info


class TensorMappedActions(TensorWrapper):
    """An `ActionMap` on a tensor env."""

    def __init__(self, action_map: Any) -> None:
        super().__init__(action_map.env, action_map.observation_space)
        self._map, self.ctrl_action_dim = action_map, action_map.ctrl_action_dim
        self.action_space = action_map.action_space
        self._bounds = action_map.array(action_map.action_space.low), action_map.array(action_map.action_space.high)

    def _observe(self, obs: Obs) -> Obs:
        return self._map.observe(obs)

    def reset(self) -> Obs:
        self._map.forget()
        return super().reset()

    def reset_where(self, envs: th.Tensor) -> Obs:
        self._map.forget(envs[:, None])
        return super().reset_where(envs)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        venv, actions = self.venv, self._map.flat(actions).clamp(*self._bounds)
        obs, g, dones, timeouts, l_x = venv.step_tensor(self._map.apply(actions))
        self.executed_action = None if venv.executed_action is None else self._map.revert(actions, venv.executed_action)
        self.final_obs = None if venv.final_obs is None else self._observe(venv.final_obs)
        self._map.forget(flags(self, "dones", dones)[:, None])
        return self._observe(obs), g, dones, timeouts, l_x
