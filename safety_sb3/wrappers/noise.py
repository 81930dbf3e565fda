"""Noisy sensors and noisy actuators."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3._observations import Obs, choose_rows, flat, from_parts, from_user, map_parts, parts
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.tensor_env import TensorStep, TensorVecEnv
from safety_sb3.wrappers._kinds import Wrappable, control_space_of, described, flags, opened
from safety_sb3.wrappers._random import RandomWrapper, TensorRandomWrapper


@described
def with_noise(env: Wrappable, observation: Any = 0.0, action: Any = 0.0) -> Any:
    """Add Gaussian noise, drawn anew at each step, to what is observed and to the control that acts.

    The margins stay those of the true state, so apply `with_margins` first. Noisy values are clipped to their space.
    The noise on a control is not reported as `executed_action`, since a robot would not know it.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`.
        observation: The standard deviation, in the env's units: one number, or one for each entry. For a Dict, one
            number goes to every Box of floats, and a dict chooses the keys.
        action: The same for a Box control. On a game, the disturbance gets none.

    Returns:
        An env of the same kind.
    """
    env = opened(env)
    own = parts(env.observation_space)
    if not isinstance(observation, Mapping):
        observation = dict.fromkeys([key for key, space in own.items() if _is_continuous(space)] or own, observation)
    for key in observation.keys() - own.keys():
        hint = did_you_mean(str(key), own)
        raise ContractError(f"observation names {key!r}, which is not a key of {env.observation_space}.{hint}")
    sensors = {key: _noise("observation", size, own[key]) for key, size in observation.items()}
    actuators = _noise("action", action, control_space_of(env, "with_noise") if np.any(action) else env.action_space)
    kind = TensorNoisy if isinstance(env, TensorVecEnv) else Noisy
    return kind(env, {key: noise for key, noise in sensors.items() if noise is not None}, actuators)


class _Noise(NamedTuple):
    """For flat rows."""

    deviation: Array
    low: Array
    high: Array

    def added(self, rows: Array, normal: Callable[[Any], Array]) -> Array:
        noisy = rows + self.deviation * normal(rows.shape)
        # What the env itself put outside its space, a NaN included, is not hidden.
        is_inside = (rows >= self.low) & (rows <= self.high)
        return (th if isinstance(rows, th.Tensor) else np).where(is_inside, noisy.clip(self.low, self.high), noisy)


def _is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _noise(name: str, given: Any, space: Any) -> _Noise | None:
    deviation = np.asarray(from_user(given))
    is_number = deviation.dtype.kind in "iuf"
    if not (is_number and np.isfinite(deviation).all() and (deviation >= 0).all()):
        raise ContractError(f"{name}={given!r} is not a standard deviation. Pass finite numbers, 0 or more.")
    if not deviation.any():
        return None
    if not _is_continuous(space):
        raise ContractError(f"Gaussian noise needs a Box of floats, and the {name} is {space}. Leave {name}= out.")
    if deviation.shape not in ((), space.shape):
        raise ContractError(f"{name} has the shape {deviation.shape}. Pass one number, or the shape {space.shape}.")
    return _Noise(np.broadcast_to(deviation, space.shape).ravel(), space.low.ravel(), space.high.ravel())


class Noisy(RandomWrapper):
    """`with_noise` on a Gymnasium env."""

    def __init__(self, env: Any, sensors: dict[str, _Noise], actuators: _Noise | None) -> None:
        super().__init__(env)
        self._sensors, self._actuators = sensors, actuators

    def _sensed(self, obs: Obs) -> Obs:
        result = dict(parts(obs))
        for key, noise in self._sensors.items():
            space = parts(self.observation_space)[key]
            rows = noise.added(np.ravel(result[key]), self._rng.standard_normal)
            result[key] = rows.reshape(space.shape).astype(space.dtype)
        return from_parts(result, obs)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(**kwargs)
        return self._sensed(obs), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if (noise := self._actuators) is not None:
            row, width = np.array(action, self.action_space.dtype).ravel(), len(noise.low)
            row[:width] = noise.added(row[:width].clip(noise.low, noise.high), self._rng.standard_normal)
            action = row.reshape(self.action_space.shape or ())
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._sensed(obs), reward, terminated, truncated, info


class TensorNoisy(TensorRandomWrapper):
    """`with_noise` on a tensor env."""

    def __init__(self, venv: Any, sensors: dict[str, _Noise], actuators: _Noise | None) -> None:
        super().__init__(venv)

        def on_device(noise: _Noise) -> _Noise:
            return _Noise(*(th.tensor(np.array(one, float), dtype=th.float32, device=self.device) for one in noise))

        self._sensors = {key: on_device(noise) for key, noise in sensors.items()}
        self._actuators = None if actuators is None else on_device(actuators)
        self._last: Obs = None

    def _added(self, noise: _Noise, rows: th.Tensor) -> th.Tensor:
        return noise.added(rows, partial(th.randn, generator=self._generator, device=self.device))

    def _observe(self, obs: Obs) -> Obs:
        result = dict(parts(obs))
        for key, noise in self._sensors.items():
            result[key] = self._added(noise, flat(result[key])).reshape(result[key].shape)
        return from_parts(result, obs)

    def _kept(self, obs: Obs) -> Obs:
        self._last = map_parts(th.clone, obs)
        return obs

    def reset(self) -> Obs:
        return self._kept(super().reset())

    def reset_where(self, envs: th.Tensor) -> Obs:
        # The other envs have been observed already, and get no second reading.
        return self._kept(choose_rows(envs, super().reset_where(envs), self._last))

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        if (noise := self._actuators) is not None:
            rows, width = flat(actions), len(noise.low)
            controls = self._added(noise, rows[:, :width].clamp(noise.low, noise.high))
            actions = th.cat([controls, rows[:, width:]], 1).reshape(actions.shape)
        obs, g, dones, timeouts, l_x = super().step_tensor(actions)
        if self.final_obs is not None:
            self.final_obs = choose_rows(flags(self, "dones", dones), self.final_obs, obs)
        return self._kept(obs), g, dones, timeouts, l_x


def has_noisy_sensors(wrapper: Any) -> bool:
    """Whether this wrapper changes observations by noise."""
    return isinstance(wrapper, Noisy | TensorNoisy) and bool(wrapper._sensors)
