"""Any `System` as a Gymnasium env."""

from typing import Any

import gymnasium as gym
import numpy as np

from safety_sb3.errors import ContractError


class SystemEnv(gym.Env):
    """One copy of a system. The reward is `g`, `info["l_x"]` is `l`, and an episode terminates at `g < 0`."""

    def __init__(self, system: Any, discrete: bool = False, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ContractError(f"render_mode={render_mode!r} is not offered. Pass 'rgb_array'.")
        self.system, self.discrete, self.render_mode = system, discrete, render_mode
        self.metadata = {"render_modes": ["rgb_array"] * bool(render_mode), "render_fps": 1 / system.dt}
        self.observation_space, self.action_space = system.spaces(discrete)
        self.ctrl_action_dim, self.margin_names = system._ctrl_action_dim, system.margin_names
        if hasattr(system, "compute_target_margin"):
            self.compute_target_margin = system.compute_target_margin

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        system = self.system
        state = system.start_from(options) if options else system.start(self.np_random.random(system.state_dim))
        return self.place(state), self._info()

    def place(self, state: Any) -> Any:
        """Put the system into a state, and observe it."""
        if np.shape(state) != (self.system.state_dim,):
            raise ContractError(f"A state has {self.system.state_dim} numbers, but got the shape {np.shape(state)}.")
        self.state = np.array(state, np.float64)
        return self._observation()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.reshape(action, self.action_space.shape or ()).astype(np.float64)
        self.state = self.system.step(self.state, *self.system.inputs(action, self.discrete))
        g, info = float(self.system.g(self.state)), self._info()
        return self._observation(), g, g < 0 or (self.system.ends_on_arrival and info["l_x"] >= 0), False, info

    def render(self) -> Any:
        if self.render_mode is None:
            raise ContractError("This env renders nothing. Make it with render_mode='rgb_array'.")
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        canvas = FigureCanvasAgg(Figure(figsize=(4.8, 4.8), dpi=100))
        self.system.draw(self.state, canvas.figure.subplots())
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    def _observation(self) -> Any:
        obs = self.system.observe(self.state)
        if isinstance(obs, dict):
            return {key: part.astype(np.float32) for key, part in obs.items()}
        return obs.astype(np.float32)

    def _info(self) -> dict[str, Any]:
        l = self.system.l(self.state)
        named = {"margins": self.system.margins(self.state)} if self.margin_names else {}
        return named if l is None else named | {"l_x": float(l)}
