"""Envs for recipes to name, and the recipes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
from gymnasium import spaces

from tests.toys import CART

ROOT = Path(__file__).parents[2]
SMALL = {"policy_kwargs": {"net_arch": [8]}}
PPO = {"learner": "SafetyPPO1P", "env": CART, "n_envs": 4, "steps": 1024, "seed": 1, "checkpoint_every": 256}
PPO |= {"hyperparameters": SMALL | {"n_steps": 32, "n_epochs": 1}, "env_kwargs": {"max_episode_steps": 20}}
PPO |= {"evaluation": {"episodes": 8, "every": 256}}
SAC = PPO | {"learner": "SafetySAC1P", "hyperparameters": SMALL | {"learning_starts": 64, "batch_size": 16}}


class Counter(gym.Env):
    """Episodes of three steps, whose info counts 1, 2, 3. Unless a file exists, it can raise, crawl or die."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, g=1.0, trouble=None, after=0, unless=None):
        self.g, self.trouble, self.after, self.unless, self.steps = g, trouble, after, unless, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.low * 0, {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps > self.after and self.trouble and not (self.unless and os.path.exists(self.unless)):
            {"raise": lambda: 1 / 0, "die": lambda: os._exit(1), "crawl": lambda: time.sleep(0.2)}[self.trouble]()
        return self.observation_space.low * 0, self.g, self.g < 0, self.t == 3, {"count": self.t}


COUNTER = PPO | {"env": f"{__name__}:Counter", "env_kwargs": {}, "python_path": [str(ROOT)]}


def command(*arguments, prelude="", **kwargs):
    """`safety-sb3` in a process of its own, after some Python."""
    code = f"{prelude}\nfrom safety_sb3.cli import app\napp(prog_name='safety-sb3')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **pipes, **kwargs)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)
