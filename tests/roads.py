"""A random env whose outcomes have a closed form."""

import gymnasium as gym
import numpy as np
import torch

import safety_sb3 as s3


class Roads(s3.TensorVecEnv):
    """Three times, take the narrow road or the wide one. Each gives a uniform margin, and the wide one can fail.

    The outcome is the lowest of the margins. Always taking the wide road has the best mean.
    """

    OBSERVATIONS = np.eye(3, dtype=np.float32)
    LOW, HIGH = np.array([0.05, -0.1]), np.array([0.15, 1.4])

    def __init__(self, n):
        super().__init__(n, gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2))

    @classmethod
    def below(cls, margin, roads):
        """The chance that these choices end with an outcome below `margin`."""
        return 1 - np.prod(1 - ((margin - cls.LOW[roads]) / (cls.HIGH - cls.LOW)[roads]).clip(0, 1))

    def reset(self):
        self.stage = torch.zeros(self.num_envs, dtype=torch.long)
        return torch.eye(3)[self.stage]

    def step_tensor(self, actions):
        low, high = (torch.tensor(bound, dtype=torch.float32)[actions] for bound in (self.LOW, self.HIGH))
        g = low + (high - low) * torch.rand(self.num_envs)
        dones = (g < 0) | (self.stage == 2)
        self.stage = (self.stage + 1) * ~dones
        return torch.eye(3)[self.stage], g, dones, dones & False, None
