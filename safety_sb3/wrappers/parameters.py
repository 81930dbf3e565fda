"""Parameters that are drawn for each episode."""

from typing import Any

import numpy as np

from safety_sb3._arrays import Array, like
from safety_sb3._observations import Obs
from safety_sb3._parameters import extended, parameters_of
from safety_sb3.wrappers._layer import Layer, joined


class WithParameters(Layer):
    """Draws each uniformly, shows it at the end of the observation, and tells a simulator that has `set_parameters`."""

    def __init__(self, env: Any, parameters: Any) -> None:
        super().__init__(env)
        self.observation_space = extended(env.observation_space, parameters)
        self._ranges = parameters_of(self.observation_space)
        self._low, self._high = self._array(np.array([*self._ranges.values()], np.float32).T)
        self._drawn = self._low

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        shares = self._uniform((*self._rows, len(self._ranges)))
        drawn = (self._low + shares * (self._high - self._low)).clip(self._low, self._high)
        self._drawn = self._choose(envs, drawn, self._drawn)
        if hasattr(self.unwrapped, "set_parameters"):
            self.unwrapped.set_parameters(**{name: self._drawn[..., i] * 1 for i, name in enumerate(self._ranges)})
        return obs

    def _observe(self, obs: Obs, envs: Array = None) -> Obs:
        return self._shaped(joined(obs, like(self._drawn, obs)), self.observation_space)
