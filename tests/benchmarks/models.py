"""Training for the benchmarks."""

import time

import gymnasium as gym

import safety_sb3 as s3
from tests.benchmarks.problems import PROBLEMS
from tests.benchmarks.store import once, path_of

STEPS = {"PPO": 1_500_000, "A2C": 1_500_000, "SAC": 500_000, "DQN": 500_000}
READINGS = 20


def train(name, algorithm, seed, steps=None, envs=64, prefix=None, **settings):
    """The model, and pairs of CPU seconds and wrong signs along the way, whose own cost is left out."""
    problem, steps = PROBLEMS[name], steps or STEPS[algorithm]
    discrete = any(part in algorithm for part in ("DQN", "IQN", "Maskable"))
    if envs == 1:
        env = gym.wrappers.TimeLimit(problem.system.as_env(discrete), problem.time_limit)
    else:
        env = problem.env(envs, discrete)
        env.action_masks = lambda: [[True] * 3] * envs
    cls = s3.get_learner(f"{prefix or problem.prefix}{algorithm}{2 if problem.system.disturbance else 1}P")
    curve, model, start = [], cls("MlpPolicy", env, seed=seed, **settings), time.process_time()

    def read(*_):
        nonlocal start
        if len(curve) < READINGS - 1 and model.num_timesteps >= (len(curve) + 1) * steps / READINGS:
            now = time.process_time()
            curve.append((now - start, problem.wrong_sign(model)))
            start += time.process_time() - now
        return True

    model.learn(steps, read)
    return model, [*curve, (time.process_time() - start, problem.wrong_sign(model))]


def trained(name, algorithm, seed):
    """`train` with the defaults, once for all tables."""
    file = path_of("model", name, algorithm, seed).with_suffix(".zip")

    def compute():
        model, curve = train(name, algorithm, seed)
        model.save(file)
        return curve

    curve = once(compute, "curve", name, algorithm, seed)
    return s3.load(file), curve
