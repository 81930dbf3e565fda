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
        if options and set(options) != {"state"}:
            raise ContractError(f"reset got options={options}. The only option is 'state'.")
        state = options["state"] if options else self.system.start(self.np_random.random(self.system.state_dim))
        return self.place(state), self._info()

    def place(self, state: Any) -> np.ndarray:
        """Put the system into a state, and observe it."""
        if np.shape(state) != (self.system.state_dim,):
            raise ContractError(f"A state has {self.system.state_dim} numbers, not the shape {np.shape(state)}.")
        self.state = np.array(state, np.float64)
        return self._observation()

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
