"""A graph of nine states whose answers are known, as a table and as an env."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3.modes import Mode
from safety_sb3.tensor_env import TensorStep, TensorVecEnv

# States 0 to 3 slide into the failure 4. From 5 and 6, one edge leads to the target 7, and the other to the
# failure. State 8 is safe for ever, and never arrives.
EDGES = np.array([[1, 1], [2, 2], [3, 3], [4, 4], [4, 4], [7, 4], [4, 7], [7, 7], [8, 8]])
G = np.array([1.0, 1.0, 1.0, 1.0, -1.0, 1.0, 0.8, 1.0, 0.6])
L = np.array([-0.8, -0.8, -0.8, -0.8, -1.0, -0.8, -0.6, 0.8, -0.5])
SLIDE, FORKS, TARGET, LOOP = [0, 1, 2, 3], [5, 6], 7, 8
TIME_LIMIT = 2
"""Too short for the first two states of the slide to see their failure."""
OBSERVATIONS = np.eye(len(G), dtype=np.float32)


def action_values(mode: Mode, gamma: float) -> np.ndarray:
    """The fixed point of a mode's backup, with a column for each edge. Every signal is the target margin."""
    g, signals, q = G[EDGES], dict.fromkeys(mode.signals, L[EDGES]), np.zeros(EDGES.shape)
    for _ in range(round(20 / (1 - gamma))):
        q = mode.target(g, q.max(axis=1)[EDGES], g >= 0, gamma, signals)
    return q


class GraphEnv(TensorVecEnv):
    """A disturbance has no effect. A Box's control sets the edges' odds, which gives actors a slope to follow."""

    def __init__(self, action_space: spaces.Space, signals: tuple[str, ...]) -> None:
        super().__init__(16, spaces.Box(0, 1, (len(G),)), action_space)
        self._signals, self._rng = signals, np.random.default_rng(0)
        self.ctrl_action_dim = 1 if action_space.shape == (2,) else None

    def _starts(self) -> np.ndarray:
        return self._rng.choice(np.flatnonzero(G >= 0), self.num_envs)

    def _thresholds(self) -> np.ndarray | float:
        return self._rng.uniform(-0.9, 0.9, self.num_envs) if isinstance(self.action_space, spaces.Box) else 0.0

    def action_masks(self) -> th.Tensor:
        """For algorithms that need masks: both actions are always allowed."""
        return th.ones(self.num_envs, 2, dtype=th.bool)

    def seed(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)

    def reset(self) -> th.Tensor:
        self._state, self._age = self._starts(), np.zeros(self.num_envs, int)
        return th.tensor(OBSERVATIONS[self._state])

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        state = EDGES[self._state, edge_taken(actions.numpy(), self._thresholds())]
        timeouts = (self._age + 1 >= TIME_LIMIT) & (G[state] >= 0)
        dones = timeouts | (G[state] < 0)
        self._state, self._age = np.where(dones, self._starts(), state), (self._age + 1) * ~dones
        self.final_obs, l = th.tensor(OBSERVATIONS[state]), th.tensor(L[state])
        vars(self).update(dict.fromkeys(self._signals, l))
        return th.tensor(OBSERVATIONS[self._state]), th.tensor(G[state]), th.tensor(dones), th.tensor(timeouts), l


def edge_taken(actions: np.ndarray, thresholds: np.ndarray | float = 0.0) -> np.ndarray:
    """0 or 1 for each row of a batch of actions."""
    return (actions.reshape(len(actions), -1)[:, 0] > thresholds).astype(int)


def require(condition: Any, message: str) -> None:
    """Like `assert`, which `python -O` would drop."""
    if not np.all(condition):
        raise AssertionError(message)
