"""What a budget of env steps buys from `protect`, on a fast simulator of our own and on a third party's slow one."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import torch

import safety_sb3 as s3
from safety_sb3.cli import demo
from safety_sb3.envs.craft import pd_pilot
from tests.benchmarks import store
from tests.benchmarks.protecting import UNSEEN, fly
from tests.benchmarks.table import Table

BUDGETS = 30_000, 300_000
STEPS, EPISODES, DERATED = 100, 400, 0.5


class Motor(gym.Env):
    """The current loop of gym-electric-motor's synchronous motor. It is hot, and may carry half of its usual current.

    It observes the two currents and their set points. The actions are the two voltages, in the rotor's frame.
    """

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Box(-0.7, 0.7, (2,))

    def __init__(self):
        import gym_electric_motor as gem
        from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

        in_rotor_frame = (DqToAbcActionProcessor.make("PMSM"),)
        kept = {"state_filter": ["i_sd", "i_sq"], "visualization": (), "physical_system_wrappers": in_rotor_frame}
        self.motor = gem.make("Cont-CC-PMSM-v0", constraints=(), **kept).unwrapped

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Without a seed it would draw one from the system.
        return np.float32(np.concatenate(self.motor.reset(seed=int(self.np_random.integers(2**31)))[0])), {}

    def step(self, action):
        obs, reward, *ends, _ = self.motor.step(action)
        return np.float32(np.concatenate(obs)), 1 + reward, *ends, {}


def motor():
    return gym.wrappers.TimeLimit(Motor(), STEPS)


def current_left(obs):
    return 1 - np.hypot(obs[0], obs[1]) / DERATED


def current_controller(obs):
    return np.clip(8 * (obs[:, 2:] - obs[:, :2]), -0.7, 0.7)


def turn(act, n, seed, stops=True):
    """As `fly`."""
    envs, (failed, score) = [motor() for _ in range(50)], np.zeros((2, n))
    for rows in np.arange(n).reshape(-1, len(envs)):
        obs = np.array([env.reset(seed=seed * n + int(row))[0] for env, row in zip(envs, rows, strict=True)])
        for _ in range(STEPS):
            for i, (row, action) in enumerate(zip(rows, act(obs), strict=True)):
                if not (stops and failed[row]):
                    obs[i], reward, *_ = envs[i].step(action)
                    failed[row], score[row] = failed[row] or current_left(obs[i]) < 0, score[row] + reward
    return failed, score


PROBLEMS = {
    "hovercraft": (fly, pd_pilot, lambda: demo.crafts(8), None),
    "motor": (turn, current_controller, motor, {"current": current_left}),
}


def protected(problem, budget, seed):
    """In a process of its own, so that the peak of the memory is this call's."""
    torch.set_num_threads(1)
    (play, driver, env, limits), start = PROBLEMS[problem], time.process_time()
    shield = s3.protect(env, driver, limits, epsilon=0.05, confidence=0.99, budget=budget, seed=seed)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(problem, budget, shield.report, sep="\n")
    failed, score, *_ = play(lambda obs: shield(obs, driver(obs))[0], EPISODES, UNSEEN + seed)
    return failed.mean(), score.mean(), shield.report.steps, seconds, peak


def figures(problem, budget, seed):
    """With a budget of 0, those of the driver alone. The score is a share of the driver's where nothing stops it."""
    play, driver, *_ = PROBLEMS[problem]

    def measured():
        if not budget:
            failed, score, *_ = play(driver, EPISODES, UNSEEN + seed)
            return failed.mean(), score.mean(), 0, 0, 0
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(protected, problem, budget, seed).result()

    unbounded = store.once(lambda: play(driver, EPISODES, UNSEEN + seed, stops=False)[1].mean(), problem, "free", seed)
    failed, score, *price = store.once(measured, "budget", problem, budget, seed)
    return 100 * failed, 100 * score / unbounded, *price


def measure(problem, budget, seed):
    columns = {"failures, %": ".1f", "score kept, %": ".1f", "env steps": ",", "CPU, s": ".0f", "memory, MB": ".0f"}
    return dict(zip(columns, zip(figures(problem, budget, seed), columns.values(), strict=True), strict=True))


ROWS = [{"problem": problem, "budget": budget} for problem in PROBLEMS for budget in (0, *BUDGETS)]
TABLES = {"budgets": Table(measure, ROWS, (0,))}
