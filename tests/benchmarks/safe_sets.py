"""How good the defaults are on the reference envs."""

import gymnasium as gym
import torch

import safety_sb3 as s3
from safety_sb3.verify.closed_form import compare_with_closed_form
from tests.toys import CAR, CART

STEPS = {"PPO": 1_500_000, "A2C": 1_500_000, "SAC": 500_000, "DQN": 500_000}
STEPS_WITH_ONE_ENV = {"PPO": 100_000, "A2C": 100_000, "SAC": 30_000, "DQN": 50_000}
CONTRIB_STEPS = {"TQC": 200_000, "QRDQN": 200_000, "TRPO": 600_000, "MaskablePPO": 600_000}


def train_and_play(env_id, learner, envs, steps, seed):
    discrete = "DQN" in learner or "Maskable" in learner

    def batched(n):
        env = s3.make_tensor_env(env_id, n, discrete=discrete)
        env.action_masks = lambda: torch.ones(n, 3)
        return env

    env = gym.make(env_id, discrete=discrete) if envs == 1 else batched(envs)
    model = s3.get_learner(learner)("MlpPolicy", env, seed=seed).learn(steps)
    return model, s3.evaluate(model, batched(4000), 4000, seed=1000 + seed)


def double_integrator(**settings):
    model, report = train_and_play(CART, **settings)
    comparison = compare_with_closed_form(model.value, s3.envs.DoubleIntegrator())
    return {
        "wrong sign %": (100 * (1 - comparison.agreement), ".1f"),
        "false safe %": (100 * report.false_safe_rate, ".1f"),
        "success %": (100 * report.success_rate, ".1f"),
    }


def dubins(**settings):
    _, report = train_and_play(CAR, **settings)
    return {
        "certified %": (100 * report.n_certified / report.n_episodes, ".1f"),
        "false safe %": (100 * report.false_safe_rate, ".1f"),
        "success %": (100 * report.success_rate, ".1f"),
    }


def rows(prefix, envs, steps):
    return [{"learner": f"{prefix}{algorithm}1P", "envs": envs, "steps": n} for algorithm, n in steps.items()]


TABLES = {
    "double-integrator": (
        double_integrator,
        rows("Safety", 1, STEPS_WITH_ONE_ENV) + rows("Safety", 64, STEPS) + rows("Safety", 4096, STEPS),
    ),
    "contrib": (double_integrator, rows("Safety", 64, CONTRIB_STEPS)),
    "lipschitz": (dubins, rows("LipschitzReachAvoid", 64, {"PPO": STEPS["PPO"]})),
    "dubins": (dubins, rows("ReachAvoid", 64, STEPS)),
}
