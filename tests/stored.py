"""Code that the certificates in data/certified2 name. They hash its data, so do not change it."""

import numpy as np
import torch
from gymnasium import spaces

import safety_sb3 as s3

CART = s3.envs.DoubleIntegrator()


class Brake(s3.Controller):
    reserve = 0.01

    def __init__(self):
        super().__init__(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))
        self.gain = torch.nn.Parameter(torch.tensor(-20.0))

    def control(self, obs):
        return self.gain * obs[:, 1]

    def value(self, obs):
        return CART.true_value(obs) - self.reserve


class Wary(Brake):
    def __init__(self, learner):
        super().__init__()
        self.inner = learner.as_controller()

    def value(self, obs):
        return torch.minimum(super().value(obs), self.inner.value(obs))


def dynamics(obs, action):
    after = CART.step(obs, action[:, 0])
    return after, CART.g(after)


def full_throttle(obs):
    return np.ones((len(obs["x"] if isinstance(obs, dict) else obs), 1))


def filters(folder):
    """By name: the kind of filter and its positional arguments."""
    wrapped, private = (s3.load(folder / f"{name}.zip") for name in ("wrapped", "private"))
    return {
        "own": (s3.ValueFilter, Brake()),
        "rollout": (s3.RolloutFilter, Brake(), dynamics),
        "wary": (s3.ValueFilter, Wary(wrapped)),
        "wrapped": (s3.BarrierFilter, wrapped),
        "private": (s3.BarrierFilter, private),
    }


def decisions(shield):
    """Along one episode, since a model may have a memory."""
    rows = np.random.RandomState(0).uniform(-0.9, 0.9, (12, 3)).astype(np.float32)
    is_dict = isinstance(shield.controller.observation_space, spaces.Dict)
    steps = [shield({"x": row[:1]} if is_dict else row[:2], row[2:]) for row in rows]
    return [[float(action[0]), float(intervened)] for action, intervened in steps]
