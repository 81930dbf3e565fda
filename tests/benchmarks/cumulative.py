"""The Cumulative learners beside stock SB3 on Pendulum, with the same settings and the same evaluation."""

import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import safety_sb3 as s3
from tests.benchmarks.table import Table

# PPO does not solve Pendulum at its defaults within this many steps, and SAC's default width is slow on a CPU.
SETTINGS = {
    "PPO": (8, {"gamma": 0.9, "learning_rate": 1e-3, "n_steps": 256, "batch_size": 128}),
    "SAC": (1, {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}),
}


def pendulum(learner, steps, seed):
    n_envs, settings = SETTINGS["PPO" if "PPO" in learner else "SAC"]
    cls = getattr(sb3, learner.removeprefix("SB3 ")) if learner.startswith("SB3") else s3.get_learner(learner)
    model = cls("MlpPolicy", make_vec_env("Pendulum-v1", n_envs), seed=seed, **settings).learn(steps)
    return {"return": (evaluate_policy(model, make_vec_env("Pendulum-v1", 50, seed=1000), 50)[0], ".0f")}


ROWS = [("SB3 PPO", 120_000), ("CumulativePPO1P", 120_000), ("SB3 SAC", 15_000), ("CumulativeSAC1P", 15_000)]
TABLES = {"pendulum": Table(pendulum, [{"learner": learner, "steps": steps} for learner, steps in ROWS])}
