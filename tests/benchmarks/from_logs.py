"""Hindsight, learning from logs, and cloning."""

import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from scipy.spatial import KDTree

import safety_sb3 as s3
import safety_sb3_logs as logs
from tests.benchmarks import store
from tests.benchmarks.table import Table
from tests.benchmarks.tasks import UNSEEN, percent, trained

CART, CAR = "safety_sb3/DoubleIntegrator-v0", "safety_sb3/Bicycle5D-v0"
REGIONS = {"right part": ([-0.4, -1.5], [1, 1.5]), "low speeds": ([-1, -0.9], [1, 0.9])}


def hindsight(algorithm, tolerance, replay, seed):
    overrides = {"seed": seed, "learner": f"ReachAvoid{algorithm}1P", "env_kwargs.discrete": algorithm == "DQN"}
    overrides["env_kwargs.tolerance"] = tolerance
    overrides |= {"hyperparameters.replay_buffer_class": None} if replay == "plain" else {}
    model, env, figures = s3.make_learner("set-point", overrides), s3.make_env("set-point", overrides, 2000), {}
    for done in (0.25, 0.5, 1):
        steps = int(done * model.schedule_steps)
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        report = s3.evaluate(model, env, 2000, UNSEEN + seed)
        figures[f"reached after {steps:,} steps, %"] = percent(report.success_rate)
    return figures | {"crashed, %": percent(1 - report.safe_rate)}


class Fenced(gym.Wrapper):
    """Recording stops when the cart leaves a box, other than into a wall."""

    def __init__(self, low, high):
        self.box = gym.spaces.Box(np.float32(low), np.float32(high))
        super().__init__(s3.with_starts(gym.make(CART, max_episode_steps=12), self.box))

    def step(self, action):
        obs, g, terminated, truncated, info = self.env.step(action)
        return obs, g, terminated, truncated or not self.box.contains(obs), info


def partial_log(region, seed, steps=20_000):
    return store.once(lambda: logs.collect(Fenced(*REGIONS[region]), "random", steps, seed), "log", region, seed, steps)


def safe_set_from_log(data, method, margin, seed):
    log, system = partial_log(data, seed), s3.envs.DoubleIntegrator()
    simulator = logs.fit(log, method, seed=seed)
    env = s3.make_tensor_env(
        "safety_sb3/Learned-v0", 64, simulator=simulator, limit=None if margin == "with" else np.inf
    )
    model = s3.SafetySAC1P("MlpPolicy", env, seed=seed).learn(300_000)
    report = s3.evaluate(model, s3.make_tensor_env(CART, 2000), 10_000, UNSEEN + seed)
    states = system.start(np.random.default_rng(seed).random((40_000, 2)))
    is_safe, claimed = system.true_value(states) >= 0, model.value(states) >= 0
    has_data = KDTree(log.obs).query(states)[0] < 0.05
    return {
        "starts with data, %": percent(has_data.mean(), 0),
        "false safe, %": percent(report.false_safe_rate, 2),
        "true set kept where there is data, %": percent(claimed[is_safe & has_data].mean()),
    }


def seconds(function, *args, **kwargs):
    began = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - began, result


def log_costs(method, seed):
    figures = []
    for size in (20_000, 200_000):
        log = logs.collect(s3.make_tensor_env(CART, 1000), "random", size, seed, max_ep_steps=12)
        with tempfile.TemporaryDirectory() as folder:
            logs.add_to_log(path := Path(folder) / "log.csv", log)
            reading, _ = seconds(logs.read_log, path)
        fitting, simulator = seconds(logs.fit, log, method)
        (env := s3.make_tensor_env("safety_sb3/Learned-v0", 64, simulator=simulator)).reset()
        stepping, _ = seconds(lambda env=env: [env.step_tensor(2 * torch.rand(64, 1) - 1) for _ in range(1000)])
        columns = {
            "reading the CSV, s": (reading, ".2f"),
            "fitting, s": (fitting, ".1f"),
            "a step of one of 64 envs, µs": (stepping / 64_000 * 1e6, ".0f"),
            "held-out error of g": (simulator.errors["g"], ".4f"),
        }
        figures.append(({"transitions": size}, columns))
    return figures


def cloning(start, seed):
    model, env = s3.make_learner("bicycle", {"seed": 100 + seed}), s3.make_env("bicycle", n_envs=1000)
    if start != "random weights":
        teacher = trained("bicycle", seed).model()
        logs.clone(model, logs.collect(s3.make_tensor_env(CAR, 64), teacher, 20_000, seed, max_ep_steps=60), seed=seed)
    if "frozen" in start:
        s3.freeze(model, "actor", "normalizer")
    curve = {}
    while model.num_timesteps <= 2_500_000 and max(curve.values(), default=0) < 0.95:
        model.learn(100_000 * bool(curve), reset_num_timesteps=False)
        if model.num_timesteps:
            s3.unfreeze(model, "actor")
        curve[model.num_timesteps] = s3.evaluate(model, env, 1000, UNSEEN + seed).success_rate
    firsts = {
        level: min((steps for steps, rate in curve.items() if rate >= level), default=np.inf)
        for level in (0.8, 0.9, 0.95)
    }
    return {"success at the start, %": percent(curve[0], 0)} | {
        f"thousand steps to {level:.0%}": (steps / 1000, ",.0f") for level, steps in firsts.items()
    }


TABLES = {
    "hindsight": Table(
        hindsight,
        [
            {"algorithm": a, "tolerance": t, "replay": r}
            for a, t in (("SAC", 0.03), ("SAC", 0.005), ("DQN", 0.03))
            for r in ("hindsight", "plain")
        ],
    ),
    "from-logs": Table(
        safe_set_from_log,
        [
            *(
                {"data": "right part", "method": m, "margin": u}
                for m in ("gp", "ensemble")
                for u in ("with", "without")
            ),
            *({"data": "low speeds", "method": "gp", "margin": u} for u in ("with", "without")),
        ],
    ),
    "log-costs": Table(log_costs, [{"method": "gp"}, {"method": "ensemble"}]),
    "cloning": Table(cloning, [{"start": "random weights"}, {"start": "cloned"}, {"start": "cloned, frozen at first"}]),
}
