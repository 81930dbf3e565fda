"""Any `System` as a Gymnasium env."""

from typing import Any

import gymnasium as gym
import numpy as np

from safety_sb3.envs.system import System
from safety_sb3.errors import ContractError


class SystemEnv(gym.Env):
    """One copy of a system. The reward is `g`, `info["l_x"]` is `l`, and an episode terminates at `g < 0`."""

    def __init__(self, system: System, discrete: bool = False) -> None:
        self.system, self.discrete = system, discrete
        self.observation_space, self.action_space = system.spaces(discrete)
        self.ctrl_action_dim = 1 if system.disturbance else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        size = self.system.state_dim
        if options:
            if set(options) != {"state"} or np.shape(options["state"]) != (size,):
                raise ContractError(f"reset got options={options}. The only option is 'state', with {size} numbers.")
            self.state = np.array(options["state"], np.float64)
        else:
            self.state = self.system.start(self.np_random.random(size))
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.reshape(action, self.action_space.shape or ()).astype(np.float64)
        self.state = self.system.step(self.state, *self.system.inputs(action, self.discrete))
        g = float(self.system.g(self.state))
        return self._observation(), g, g < 0, False, self._info()

    def _observation(self) -> np.ndarray:
        return self.system.observe(self.state).astype(np.float32)

    def _info(self) -> dict[str, Any]:
        l = self.system.l(self.state)
        return {} if l is None else {"l_x": float(l)}
