"""Training for the benchmarks."""

import time

import gymnasium as gym

import safety_sb3 as s3
from tests.benchmarks.problems import PROBLEMS
from tests.benchmarks.store import once, path_of

STEPS = {"PPO": 1_500_000, "A2C": 1_500_000, "SAC": 500_000, "DQN": 500_000}


def train(name, algorithm, seed, steps=None, envs=64, prefix=None, **settings):
    """The model, and the CPU seconds that it took."""
    problem, steps = PROBLEMS[name], steps or STEPS[algorithm]
    discrete = any(part in algorithm for part in ("DQN", "IQN", "Maskable"))
    if envs == 1:
        env = gym.wrappers.TimeLimit(problem.system.as_env(discrete), problem.time_limit)
    else:
        env = problem.env(envs, discrete)
        env.action_masks = lambda: [[True] * 3] * envs
    cls = s3.get_learner(f"{prefix or problem.prefix}{algorithm}{2 if problem.system.disturbance else 1}P")
    model, start = cls("MlpPolicy", env, seed=seed, **settings), time.process_time()
    return model.learn(steps), time.process_time() - start


def trained(name, algorithm, seed):
    """`train` with the defaults, once for all tables."""
    file = path_of("model", name, algorithm, seed).with_suffix(".zip")

    def compute():
        model, seconds = train(name, algorithm, seed)
        model.save(file)
        return seconds

    seconds = once(compute, "seconds", name, algorithm, seed)
    return s3.load(file), seconds
