"""The learners of safety-sb3-zoo, and RecurrentPPO and CrossQ."""

import time
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch

import safety_sb3 as s3
import safety_sb3_logs as logs
import safety_sb3_zoo as zoo
from safety_sb3.envs import DoubleIntegrator
from tests.benchmarks.models import train
from tests.benchmarks.problems import PROBLEMS, Problem
from tests.benchmarks.table import Table
from tests.roads import Roads

CART = PROBLEMS["cart"]
UNSEEN = 10_000
PRIORITIZED = {"replay_buffer_class": zoo.PrioritizedReplayBuffer}
ON_THE_CART = {
    "DQN": ("DQN", {}),
    "DQN, prioritised": ("DQN", PRIORITIZED),
    "SAC": ("SAC", {}),
    "SAC, prioritised": ("SAC", PRIORITIZED),
    "IQN": ("IQN", {}),
    "CrossQ": ("CrossQ", {}),
}


def on_the_cart(learner, seed):
    algorithm, settings = ON_THE_CART[learner]
    model, seconds = train("cart", algorithm, seed, 300_000, **settings)
    return CART.grade(model) | {"CPU seconds": (seconds, ".0f")}


UNSTABLE = {name: ON_THE_CART[name] for name in ON_THE_CART if name != "CrossQ"} | {
    name: (name, {}) for name in ("NoveltyDQN", "NoveltySAC", "GRPO", "DPO")
}


def on_the_pendulum(learner, seed):
    name = "pendulum, pushed" if learner == "DQN2P" else "pendulum"
    (algorithm, settings), problem = UNSTABLE.get(learner, ("DQN", {})), PROBLEMS[name]
    if algorithm not in ("GRPO", "DPO"):
        return problem.grade(train(name, algorithm, seed, 300_000, **settings)[0])
    model = s3.get_learner(f"Safety{algorithm}1P")("MlpPolicy", problem.env(64), seed=seed).learn(1_000_000)
    s3.refine(model, problem.env(1024), improve=False, seed=seed)
    return problem.grade(model)


def quantiles(seed, **row):
    level = {"the mean": None, "the level 0.05": 0.05}[row["acts on"]]
    settings = {"gamma": 1.0, "gamma_anneal": False, "failure_penalty": 0, "act_on_quantile": level}
    model = s3.SafetyIQN1P("MlpPolicy", Roads(64), seed=seed, **settings).learn(100_000)
    roads = model.predict(Roads.OBSERVATIONS, deterministic=True)[0]
    start = Roads.OBSERVATIONS[0]
    return {
        f"outcomes below its {level:.0%} level, %": (
            100 * Roads.below(model.value(start, quantile=level), roads),
            ".1f",
        )
        for level in (0.05, 0.25, 0.5, 0.75, 0.95)
    } | {"episodes that fail, %": (100 * Roads.below(0, roads), ".1f")}


def priority_cost(seed):
    """Drawing and re-ranking a batch, against the same in the smallest buffer."""
    space, seconds = gym.spaces.Box(-1, 1), {}
    np.random.seed(seed)
    for power in (10, 14, 18, 22):
        buffer, column = zoo.PrioritizedReplayBuffer(2**power, space, space, n_envs=1024, mode="safety"), np.zeros(1024)
        for _ in range(2**power // 1024):
            buffer.add(*[column] * 5)
        start = time.process_time()
        for _ in range(2000):
            buffer.draw(256)
            buffer.weigh(torch.rand(256))
        seconds[power] = time.process_time() - start
    return [
        (
            {"transitions": 2**power},
            {"cost of a batch": (spent / seconds[10], ".1f"), "log of the size": (power / 10, ".1f")},
        )
        for power, spent in seconds.items()
    ]


def control(model):
    states, truth = CART.starts
    return 100 * CART.wins(model, states[truth]).mean(), ".1f"


def grpo(seed):
    model = s3.SafetyGRPO1P("MlpPolicy", CART.env(64), seed=seed).learn(1_500_000)
    figures = {"control, as learned %": control(model)}
    s3.refine(model, CART.env(1024), improve=False, seed=seed)
    certificate = s3.certify(model, CART.env(1024), 0.01, seed=UNSEEN + seed)
    graded = CART.grade(model)
    figures |= {name: graded[name] for name in ("wrong sign %", "false safe %")}
    return figures | {"winnable starts certified at 1%, %": (100 * certificate.coverage / CART.starts[1].mean(), ".1f")}


def dpo(seed):
    model = s3.SafetyDPO1P("MlpPolicy", CART.env(64), seed=seed)
    timid = lambda obs: (-0.3 * obs[:, :1] - 0.3 * obs[:, 1:]).clip(-1, 1)  # noqa: E731
    logs.clone(model, logs.collect(gym.make("safety_sb3/DoubleIntegrator-v0"), timid, 5000, seed), 1000, seed)
    return {"control, cloned %": control(model), "control, after DPO %": control(model.learn(500_000))}


@dataclass(frozen=True)
class BlindCart(DoubleIntegrator):
    """It observes its position alone."""

    obs_dim = 1

    def observe(self, state):
        return state[..., :1]


def recurrent(learner, seed):
    cls, settings = (s3.SafetyRecurrentPPO1P, {}) if learner == "RecurrentPPO" else (s3.SafetyPPO1P, {})
    problem, settings = Problem(BlindCart(), 200), {"history": 2} if "history" in learner else settings
    model = cls("MlpPolicy", problem.env(64), seed=seed, **settings).learn(500_000)
    states, truth = CART.starts
    env = s3.with_starts(problem.env(1000), states[truth])
    return {"winnable starts won, %": (100 * s3.evaluate(model, env, 4000, UNSEEN + seed).safe_rate, ".1f")}


def novelty(recipe, seed):
    changes = {"seed": seed}
    if recipe == "plain DQN":
        changes |= {"hyperparameters.novel_actions": 0, "hyperparameters.novel_starts": 0}
    model = s3.make_learner(s3.load_recipe("klotski-novelty", changes))
    if recipe == "by steps alone":
        model.env.__class__ = type("Sealed", (type(model.env),), {"place": property()})
    env, depths = model.env, model.env.puzzle.depths
    seen, solved = np.zeros(len(depths), bool), []

    def look(given, _globals):
        seen[env.state] = True
        if (given["step"].signals["l_x"] >= 0).any():
            solved.append(model.num_timesteps)
        return True

    model.learn(s3.load_recipe("klotski-novelty").steps, look)
    alone = gym.make("safety_sb3/Klotski-v0", classic=True)
    obs, info = alone.reset()
    nearest = info["depth"]
    n_moves, is_solved = 0, False
    while n_moves < 300 and not is_solved:
        obs, _, is_solved, _, info = alone.step(model.predict(obs, deterministic=True)[0])
        nearest, n_moves = min(nearest, info["depth"]), n_moves + 1
    return {
        "states seen": (seen.sum(), ",.0f"),
        "nearest to a solution in training, moves": (0 if solved else depths[seen].min(), ".0f"),
        "solutions found": (len(solved), ",.0f"),
        "nearest by the learned policy": (nearest, ".0f"),
        "its moves": (n_moves if is_solved else np.inf, ".0f"),
    }


def discrete_games(problem, seed):
    model, _ = train(problem, "DQN", seed, 1_000_000)
    return PROBLEMS[problem].grade(model)


PARKERS = {"DQN": 300_000, "SAC": 200_000, "PPO": 600_000, "A2C": 1_000_000, "IQN": 300_000, "QRDQN": 300_000}
GAMES = "DQN", "SAC", "PPO"


def progress(learner, seed):
    name, algorithm = "parking, pushed" if learner.endswith("2P") else "parking", learner[:-2]
    steps = PARKERS[algorithm] * (2 if learner == "DQN2P" else 1)
    graded = PROBLEMS[name].grade(train(name, algorithm, seed, steps)[0])
    return {"steps": (steps, ","), "false safe %": graded["false safe %"], "control %": graded["control %"]}


TABLES = {
    "progress": Table(
        progress, [{"learner": f"{one}{n}P"} for one in PARKERS for n in (1, 2)[: 1 + (one in GAMES)]], range(5)
    ),
    "zoo-cart": Table(on_the_cart, [{"learner": name} for name in ON_THE_CART]),
    "zoo-pendulum": Table(on_the_pendulum, [{"learner": name} for name in (*UNSTABLE, "DQN2P")], (0,)),
    "quantiles": Table(quantiles, [{"acts on": "the mean"}, {"acts on": "the level 0.05"}]),
    "priority-cost": Table(priority_cost, [{}]),
    "grpo": Table(grpo, [{}]),
    "dpo": Table(dpo, [{}]),
    "recurrent": Table(recurrent, [{"learner": name} for name in ("PPO", "PPO, history=2", "RecurrentPPO")], (0,)),
    "novelty": Table(novelty, [{"recipe": one} for one in ("klotski-novelty", "by steps alone", "plain DQN")], (0,)),
    "discrete-games": Table(discrete_games, [{"problem": "cart, pushed"}], (0,)),
}
