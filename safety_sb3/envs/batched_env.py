"""Any `System` as a `TensorVecEnv`."""

import torch as th

from safety_sb3.envs.system import System
from safety_sb3.tensor_env import TensorStep, TensorVecEnv


class SystemTensorEnv(TensorVecEnv):
    """Many copies of a system, with the same rules as `SystemEnv` under a time limit."""

    def __init__(
        self, system: System, num_envs: int, device: th.device | str, discrete: bool, max_episode_steps: int
    ) -> None:
        super().__init__(num_envs, *system.spaces(discrete), device)
        self.system, self.discrete, self.max_episode_steps = system, discrete, max_episode_steps
        self.ctrl_action_dim = 1 if system.disturbance else None
        self._generator = th.Generator(self.device)
        self.seed()

    def seed(self, seed: int | None = None) -> None:
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def _starts(self) -> th.Tensor:
        uniform = th.rand(self.num_envs, self.system.state_dim, generator=self._generator, device=self.device)
        return self.system.start(uniform)

    def reset(self) -> th.Tensor:
        self.state = self._starts()
        self._age = th.zeros(self.num_envs, dtype=th.int64, device=self.device)
        return self.system.observe(self.state)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        system = self.system
        state = system.step(self.state, *system.inputs(actions, self.discrete))
        g, age = system.g(state), self._age + 1
        timeouts = (age >= self.max_episode_steps) & (g >= 0)
        dones = timeouts | (g < 0)
        self.final_obs = system.observe(state)
        # Starts are drawn for all envs, since counting the finished ones would wait for the device.
        self.state, self._age = th.where(dones[:, None], self._starts(), state), age * ~dones
        return system.observe(self.state), g, dones, timeouts, system.l(state)
