"""A fitted simulator as a Gymnasium env and as a tensor env: `safety_sb3/Learned-v0`."""

import os
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

import safety_sb3 as s3
from safety_sb3_logs.simulator import Prediction, Simulator

_LARGEST = float(np.finfo(np.float32).max)


class _Plant:
    """What both forms share, on batches of NumPy rows."""

    def __init__(self, simulator: Any, limit: float | None, outside: float) -> None:
        if not isinstance(simulator, Simulator | str | os.PathLike):
            raise s3.ContractError("This env needs the keyword simulator: what fit returned, or its file.")
        self.simulator = simulator if isinstance(simulator, Simulator) else Simulator.load(simulator)
        self.limit, self._outside = self.simulator.limit if limit is None else limit, outside
        if not (self.limit > 0 and 0 <= outside <= 1):
            raise s3.ContractError(f"Pass a positive limit, and outside from 0 to 1, not {limit} and {outside}.")
        self._logged = self.simulator.starts
        self._centre, self._width = (self._logged.max(0) + self._logged.min(0)) / 2, np.ptp(self._logged, axis=0)
        self.observation_space = gym.spaces.Box(-_LARGEST, _LARGEST, self._centre.shape)

    def starts(self, rng: np.random.Generator, n: int) -> np.ndarray:
        logged = self._logged[rng.integers(len(self._logged), size=n)]
        # From the data's own box up to one of four times its width, more of them near.
        anywhere = self._centre + self._width * rng.uniform(-0.5, 0.5, logged.shape) * 4 ** rng.random((n, 1))
        return np.where(rng.random((n, 1)) < self._outside, anywhere, logged)

    def step(self, states: np.ndarray, actions: np.ndarray) -> Prediction:
        return self.simulator.cautious(states, actions, self.limit)


class LearnedEnv(gym.Env):
    """The reward is `min(g, limit - uncertainty)`, so that leaving the data is a failure, which ends the episode.

    `info` has `uncertainty`, and `l_x` if the log had `l`. `reset(options={"state": obs})` chooses the start.

    Args:
        simulator: What `fit` returned, or its file.
        limit: By default the simulator's. With infinity, the uncertainty is ignored.
        outside: The share of starts that are drawn from around the data, in a box up to four times as wide, so that a
            learner finds out that it fails there. The others are logged observations.
    """

    def __init__(self, simulator: Any = None, limit: float | None = None, outside: float = 0.5) -> None:
        self._plant = _Plant(simulator, limit, outside)
        self.observation_space, self.action_space = self._plant.observation_space, self._plant.simulator.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if options and set(options) != {"state"}:
            raise s3.ContractError(f"reset got options={options}. The only option is 'state', an observation.")
        return self.place(options["state"] if options else self._plant.starts(self.np_random, 1)[0]), {}

    def place(self, state: Any) -> np.ndarray:
        """Put the simulator into a state, and observe it.

        Args:
            state: An observation.
        """
        if np.shape(state) != self.observation_space.shape:
            raise s3.ContractError(f"A state has the shape {self.observation_space.shape}, not {np.shape(state)}.")
        self.state = np.array(state, float)
        return self.state.astype(np.float32)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, (g,), l, (uncertainty,) = self._plant.step(self.state[None], action)
        info = {"uncertainty": float(uncertainty)} | ({} if l is None else {"l_x": float(l[0])})
        return self.place(obs[0]), float(g), bool(g < 0), False, info


class LearnedTensorEnv(s3.TensorVecEnv):
    """`LearnedEnv` for a batch. It computes on the CPU, whatever the device.

    Args:
        num_envs: The number of copies.
        device: Where the tensors go.
        max_episode_steps: The time limit.
        simulator: As for `LearnedEnv`.
        limit: Likewise.
        outside: Likewise.
    """

    def __init__(
        self,
        num_envs: int,
        device: Any,
        max_episode_steps: int,
        simulator: Any = None,
        limit: float | None = None,
        outside: float = 0.5,
    ) -> None:
        self._plant, self.max_episode_steps = _Plant(simulator, limit, outside), max_episode_steps
        super().__init__(num_envs, self._plant.observation_space, self._plant.simulator.action_space, device)
        self._ages = np.zeros(num_envs, int)
        self.seed()
        self._states = self._plant.starts(self._rng, num_envs)

    def seed(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)

    def _floats(self, array: np.ndarray) -> th.Tensor:
        return th.tensor(array, dtype=th.float32, device=self.device)

    def reset(self) -> th.Tensor:
        return self.reset_where(th.ones(self.num_envs, dtype=th.bool))

    def reset_where(self, envs: th.Tensor) -> th.Tensor:
        chosen = envs.cpu().numpy()
        self._states[chosen], self._ages[chosen] = self._plant.starts(self._rng, chosen.sum()), 0
        return self._floats(self._states)

    def place(self, states: th.Tensor, envs: th.Tensor) -> th.Tensor:
        """Put some envs into states, and observe all.

        Args:
            states: An observation for every env.
            envs: Which of them to use.
        """
        self._states[envs.cpu().numpy()] = states[envs].cpu().numpy()
        return self._floats(self._states)

    def step_tensor(self, actions: th.Tensor) -> tuple[Any, ...]:
        self._states, margins, l, _ = self._plant.step(self._states, actions.cpu().numpy())
        self.final_obs, g, self._ages = self._floats(self._states), self._floats(margins), self._ages + 1
        timeouts = th.as_tensor(self._ages >= self.max_episode_steps, device=self.device) & (g >= 0)
        dones = timeouts | (g < 0)
        return self.reset_where(dones), g, dones, timeouts, None if l is None else self._floats(l)
