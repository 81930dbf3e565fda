"""The cart of `test_protect` as a Gymnasium env that can be slow and can break, and a batch of them."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

import gymnasium as gym
import numpy as np
import torch

from safety_sb3.modes import SAFETY
from safety_sb3.protection.envs import batch_of
from safety_sb3.protection.losses import Losses
from safety_sb3.stepping.arena import arena
from safety_sb3.stepping.ports import open_port

LIMITS = {"front": lambda obs: 1 - obs[0], "back": lambda obs: 1 + obs[0]}
STEPS = 30


class SolverError(Exception):
    pass


class Cart(gym.Env):
    """It has its `fault` at step `at` (0 is the reset) in episodes with these `seeds`, or at this `rate`."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-1, 1, (1,))
    max_episode_steps, mass = STEPS, 1.0

    def __init__(self, fault="raise", seeds=(), rate=0.0, at=3, sleep=0.0):
        self.fault, self.seeds, self.rate, self.at, self.sleep = fault, seeds, rate, at, sleep
        self.is_closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = self.np_random.uniform(-1, 1, 2) * [0.5, 0.2], 0
        self.is_cursed = self.np_random.random() < self.rate or seed in self.seeds
        return self.observe(), {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        speed = self.state[1] + 0.1 * action[0] / self.mass
        self.state, self.age = np.array([self.state[0] + 0.1 * speed, speed]), self.age + 1
        return self.observe(), 1 - abs(self.state[0] - 0.85), False, self.age >= STEPS, {}

    def observe(self):
        if self.is_cursed and self.age == self.at:
            if self.fault == "nan":
                self.state *= np.nan
            elif self.fault == "hang":
                time.sleep(3600)
            elif self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            else:
                raise SolverError("no solution") if self.fault == "raise" else self.fault
        return self.state.astype(np.float32)

    def close(self):
        self.is_closed = True


@contextmanager
def opened(env, limits=LIMITS, workers=1, deadline=None):
    """A port on what `protect` makes of the env, and its ledger."""
    with ExitStack() as stack:
        given = batch_of(env, limits, 100_000, workers, stack, losses := Losses(), deadline)
        yield open_port(stack.enter_context(arena(given, 1, None, 0)), SAFETY), losses


def steps_of(port, n, seed=100):
    port.env.seed(seed)
    port.reset()
    return [port.step(torch.full((port.n_envs, 1), 0.1)) for _ in range(n)]


def broken_at(steps):
    """Pairs of a step, counted from 1, and a copy."""
    return [(t, int(i)) for t, step in enumerate(steps, 1) for i in np.flatnonzero(step.broken)]
