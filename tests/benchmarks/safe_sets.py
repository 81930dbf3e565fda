"""How good the defaults are."""

import numpy as np

from tests.benchmarks.models import STEPS, train, trained
from tests.benchmarks.problems import PROBLEMS
from tests.benchmarks.table import Table

STEPS_WITH_ONE_ENV = {"PPO": 100_000, "SAC": 30_000}
MAIN = ["cart", "cart, pushed", "Air3D", "pendulum", "five carts", "Dubins", "parking"]
SEEDS = (0, 1, 2)


def graded(problem, model, seconds):
    return PROBLEMS[problem].grade(model) | {"CPU seconds": (seconds, ".0f")}


def accuracy(problem, algorithm, seed):
    return graded(problem, *trained(problem, algorithm, seed))


def variant(problem, algorithm, seed, mode=None, **settings):
    return graded(problem, *train(problem, algorithm, seed, prefix=mode, **settings))


def hsu(algorithm, seed):
    """The critic against its own rollouts, as shares of all starts in the arena."""
    problem, model = PROBLEMS["Dubins"], trained("Dubins", algorithm, seed)[0]
    car = problem.system
    states = car.start(np.random.default_rng(1).random((10_000, 3)))
    claims, won = model.value(car.observe(states)) >= 0, problem.wins(model, states)
    return {
        "false success %": (100 * np.mean(claims & ~won), ".1f"),
        "false failure %": (100 * np.mean(~claims & won), ".1f"),
        "updates": (model._n_updates, ",.0f"),
    }


def pairs(problems, algorithms):
    return [{"problem": problem, "algorithm": algorithm} for problem in problems for algorithm in algorithms]


PLUGINS = {"TQC": 200_000, "QRDQN": 200_000, "TRPO": 600_000, "MaskablePPO": 600_000}
TABLES = {
    "accuracy": Table(accuracy, pairs(MAIN, ["PPO", "SAC"]) + pairs(["Dubins"], ["DQN"]), SEEDS),
    "hsu": Table(hsu, [{"algorithm": "DQN"}]),
    "units": Table(accuracy, pairs(["cart × 1,000", "Dubins × 1,000"], ["PPO", "SAC"]), (0,)),
    "envs": Table(
        variant,
        [
            {"problem": "cart", "algorithm": algorithm, "envs": envs, "steps": steps[algorithm]}
            for envs, steps in ((1, STEPS_WITH_ONE_ENV), (4096, STEPS))
            for algorithm in (["SAC"] if envs == 1 else ["PPO", "SAC", "DQN"])
        ],
        (0,),
    ),
    "others": Table(
        variant,
        [
            {"problem": problem, "mode": mode, "algorithm": algorithm, "steps": steps}
            for problem, mode, algorithm, steps in [
                ("cart", "Safety", "A2C", STEPS["A2C"]),
                *(("cart", "Safety", *pair) for pair in PLUGINS.items()),
                ("Dubins", "LipschitzReachAvoid", "PPO", STEPS["PPO"]),
            ]
        ],
        (0,),
    ),
}
