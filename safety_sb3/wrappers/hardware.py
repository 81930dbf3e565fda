"""What real hardware adds: controls that act late, and noisy sensors and actuators."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import Array, take_along, where
from safety_sb3._observations import Obs, from_parts, from_user, parts
from safety_sb3._parameters import parameters_of
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.stepping.actions import members
from safety_sb3.stepping.memory import LONGEST
from safety_sb3.tensor_env import copied
from safety_sb3.wrappers._layer import Layer, Outcome, Wrappable, control_space_of, described, joined


@described
def with_delay(env: Wrappable, steps: int | range | tuple[int, int], initial: Any = None) -> Any:
    """Let each control act some steps after it is sent. Learn with a `history` of at least as many steps.

    The observation does not show the waiting controls. On a game, the disturbance acts at once. `executed_action` is
    dropped, since it would be that of an earlier control: put a filter outside this wrapper.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`.
        steps: The delay, from 0 to 256. A pair `(lowest, highest)`, both included, or a `range` draws one for each
            episode.
        initial: The control that acts until an episode's first one arrives. By default the middle of a Box, and the
            middle one of discrete actions, or the lower of the two.

    Returns:
        An env of the same kind.
    """
    return Delayed.around(env, _delays(steps), initial)


@described
def with_noise(env: Wrappable, observation: Any = 0.0, action: Any = 0.0) -> Any:
    """Add Gaussian noise, drawn anew at each step, to what is observed and to the control that acts.

    The margins stay those of the true state, so apply `with_margins` first. Noisy values are clipped to their space.
    The noise on a control is not reported as `executed_action`, since a robot would not know it.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`.
        observation: The standard deviation, in the env's units: one number, or one for each entry. For a Dict, one
            number goes to every Box of floats, and a dict chooses the keys. Parameters get none.
        action: The same for a Box control. On a game, the disturbance gets none.

    Returns:
        An env of the same kind.
    """
    return Noisy.around(env, observation, action)


def _delays(steps: Any) -> range:
    is_pair = isinstance(steps, tuple | list) and len(steps) == 2
    ends = [*steps[:1], *steps[-1:]] if is_pair or isinstance(steps, range) else [steps, steps]
    are_whole = ends and all(isinstance(end, Integral) and not isinstance(end, bool) for end in ends)
    if not (are_whole and 0 <= ends[0] <= ends[1] <= LONGEST):
        raise ContractError(
            f"steps={steps!r} is not usable. Pass a whole number from 0 to {LONGEST}, or a pair (lowest, highest)."
        )
    return steps if isinstance(steps, range) else range(ends[0], ends[1] + 1)


def _middle(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return (space.low.astype(float) + space.high) / 2
    counts = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    return np.asarray(((space.n if counts is None else counts) - 1) // 2)


class Delayed(Layer):
    """What `with_delay` returns."""

    def __init__(self, env: Any, delays: range, initial: Any) -> None:
        super().__init__(env)
        space = control_space_of(env, "with_delay")
        given = _middle(space) if initial is None else np.asarray(from_user(initial), float)
        if given.size != np.prod(space.shape) or not members(space, th.tensor(given).float().reshape(1, -1)):
            raise ContractError(f"initial={initial!r} is outside {space}. Pass a control of that space.")
        # Entry i of an env's row was sent i steps before the newest.
        self._sent = self._initial = self._array(np.tile(given.ravel(), (*self._rows, delays[-1] + 1, 1)))
        self._delays = delays
        self._delay: Array = delays.start

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        drawn = self._delays.start + self._delays.step * self._index(len(self._delays))
        self._delay = self._choose(envs, drawn, self._delay)
        self._sent = self._choose(envs, self._initial, self._sent)
        return obs

    def _step(self, action: Any) -> Outcome:
        rows, width = self._flat(action), self._sent.shape[-1]
        self._sent = joined(rows[..., None, :width], self._sent[..., :-1, :], axis=-2)
        due = take_along(self._sent, self._delay[..., None, None], -2)[..., 0, :]
        step = self._step_env(self._shaped(joined(due, rows[..., width:]), self.action_space))
        step.info.pop("executed_action", None)
        return step


def _is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


class Noisy(Layer):
    """What `with_noise` returns."""

    def __init__(self, env: Any, observation: Any, action: Any) -> None:
        super().__init__(env)
        own = parts(env.observation_space)
        if not isinstance(observation, Mapping):
            observation = dict.fromkeys([key for key, one in own.items() if _is_continuous(one)] or own, observation)
        for key in observation.keys() - own.keys():
            hint = did_you_mean(str(key), own)
            raise ContractError(f"observation names {key!r}, which is not a key of {env.observation_space}.{hint}")
        sensors = {key: self._noise("observation", size, own[key]) for key, size in observation.items()}
        self.noisy_sensors = {key: noise for key, noise in sensors.items() if noise}
        control = control_space_of(env, "with_noise") if np.any(action) else env.action_space
        self._actuators = self._noise("action", action, control)

    def _noise(self, name: str, given: Any, space: Any) -> list[Array]:
        """The deviations and the space's bounds, all flat. Empty for no noise."""
        deviation = np.asarray(from_user(given))
        is_number = deviation.dtype.kind in "iuf"
        if not (is_number and np.isfinite(deviation).all() and (deviation >= 0).all()):
            raise ContractError(f"{name}={given!r} is not a standard deviation. Pass finite numbers, 0 or more.")
        if not deviation.any():
            return []
        if not _is_continuous(space):
            raise ContractError(f"Gaussian noise needs a Box of floats, and the {name} is {space}. Leave {name}= out.")
        if deviation.shape not in ((), space.shape):
            raise ContractError(f"{name} has the shape {deviation.shape}. Pass one number, or the shape {space.shape}.")
        if n_exact := len(parameters_of(space)):
            deviation = np.pad(np.full(space.shape, deviation)[:-n_exact], (0, n_exact))
        return [self._array(np.full(space.shape, one).ravel()) for one in (deviation, space.low, space.high)]

    def _added(self, rows: Array, deviation: Array, low: Array, high: Array) -> Array:
        noisy = rows + deviation * self._normal(rows.shape)
        # What the env itself put outside its space, a NaN included, is not hidden.
        return where((rows >= low) & (rows <= high), noisy.clip(low, high), noisy)

    def _observe(self, obs: Obs, envs: Array = None) -> Obs:
        result = dict(parts(obs))
        for key, noise in self.noisy_sensors.items():
            result[key] = self._shaped(self._added(self._flat(result[key]), *noise), parts(self.observation_space)[key])
        shown = from_parts(result, obs) if envs is None else self._choose(envs, from_parts(result, obs), self._shown)
        self._shown: Obs = copied(shown)
        return shown

    def _step(self, action: Any) -> Outcome:
        if self._actuators:
            rows, (deviation, low, high) = self._flat(action), self._actuators
            control = self._added(rows[..., : len(low)].clip(low, high), deviation, low, high)
            action = self._shaped(joined(control, rows[..., len(low) :]), self.action_space)
        return self._step_env(action)
