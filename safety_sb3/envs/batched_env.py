"""Any `System` as a `TensorVecEnv`."""

from typing import Any

import torch as th

from safety_sb3.errors import ContractError
from safety_sb3.tensor_env import TensorStep, TensorVecEnv


class SystemTensorEnv(TensorVecEnv):
    """Many copies of a system, with the same rules as `SystemEnv` under a time limit."""

    def __init__(
        self, system: Any, num_envs: int, device: th.device | str, discrete: bool, max_episode_steps: int
    ) -> None:
        observations, actions = system.spaces(discrete)
        super().__init__(num_envs, observations, actions, device)
        self.system, self.discrete, self.max_episode_steps = system, discrete, max_episode_steps
        self._generator = th.Generator(self.device)
        self.seed()

    def seed(self, seed: int | None = None) -> None:
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def _starts(self) -> th.Tensor:
        shape = self.num_envs, self.system.state_dim
        return self.system.start(th.rand(shape, generator=self._generator, dtype=th.float32, device=self.device))

    def reset(self) -> th.Tensor:
        self.state = self._starts()
        self._age = th.zeros(self.num_envs, dtype=th.int64, device=self.device)
        return self.system.observe(self.state)

    def reset_where(self, envs: th.Tensor) -> th.Tensor:
        # Starts are drawn for all envs, since counting the finished ones would wait for the device.
        self._age = self._age * ~envs
        return self.place(self._starts(), envs)

    def place(self, states: th.Tensor, envs: th.Tensor) -> th.Tensor:
        """Put the chosen envs into their rows of `states`, and observe all."""
        if states.shape != self.state.shape:
            raise ContractError(
                f"A state has {self.system.state_dim} numbers, but got the shape {tuple(states.shape[1:])}."
            )
        self.state = th.where(envs[:, None], states, self.state)
        return self.system.observe(self.state)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        system = self.system
        self.state = system.step(self.state, *system.inputs(actions, self.discrete))
        l: Any = system.l(self.state)
        g, self._age = system.g(self.state), self._age + 1
        terminated = (g < 0) | (l >= 0) if system.ends_on_arrival else g < 0
        timeouts = (self._age >= self.max_episode_steps) & ~terminated
        dones = timeouts | terminated
        self.margins = system.margins(self.state) if system.margin_names else None
        self.task_reward = system.task_reward(self.state)
        self.final_obs = system.observe(self.state)
        return self.reset_where(dones), g, dones, timeouts, l
