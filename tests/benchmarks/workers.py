"""What a second core gains `protect` on a slow simulator. It needs two idle cores."""

import time

import gymnasium as gym

import safety_sb3 as s3
from safety_sb3.envs.craft import Craft, pd_pilot
from tests.benchmarks.table import Table


class Slow(gym.Wrapper):
    """Each step keeps a core busy."""

    def __init__(self, seconds):
        super().__init__(gym.wrappers.TimeLimit(Craft().as_env(), 100))
        self.seconds = seconds

    def step(self, action):
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        return self.env.step(action)


def measure(seed, **row):
    seconds, taken = row["ms a step"] / 1000, {}
    for workers in (1, 2):
        start = time.perf_counter()
        shield = s3.protect(lambda: Slow(seconds), pd_pilot, None, 0.05, 0.99, 30_000, workers=workers, seed=seed)
        taken[workers] = time.perf_counter() - start, shield.report.steps
    return {
        "seconds with one worker": (taken[1][0], ".0f"),
        "of those in the env, %": (100 * seconds * taken[1][1] / taken[1][0], ".0f"),
        "with two": (taken[2][0], ".0f"),
        "speed-up": (taken[1][0] / taken[2][0], ".2f"),
    }


TABLES = {"workers": Table(measure, [{"ms a step": 10}], (0,))}
