"""What `refine` makes of problems with many states."""

import time

import safety_sb3 as s3
from tests.benchmarks.large_problems import Carts, Pendulums, Quadrotor
from tests.benchmarks.models import STEPS
from tests.benchmarks.problems import Problem
from tests.benchmarks.table import Table

NONLINEAR = {"five pendulums": Pendulums(), "quadrotor": Quadrotor()}
# The more carts, the slower they start, so that about 70% of the starts can be saved.
CARTS = {4: Carts(2, 1.5), 10: Carts(5, 1.05), 20: Carts(10, 0.87), 40: Carts(20, 0.73)}


def before_and_after(system, seed):
    problem = Problem(system, 100)

    def graded(seconds):
        return problem.grade(model) | {"CPU seconds": (seconds, ".0f")}

    start = time.process_time()
    model = s3.SafetySAC1P("MlpPolicy", problem.env(64), seed=seed).learn(STEPS["SAC"])
    learned = graded(seconds := time.process_time() - start)
    start = time.process_time()
    s3.refine(model, problem.env(1024), seed=seed)
    return [({"after": "learn"}, learned), ({"after": "refine"}, graded(seconds + time.process_time() - start))]


def nonlinear(problem, seed):
    return before_and_after(NONLINEAR[problem], seed)


def dimension(states, seed):
    return before_and_after(CARTS[states], seed)


TABLES = {
    "dimension": Table(dimension, [{"states": states} for states in CARTS], (0,)),
    "nonlinear": Table(nonlinear, [{"problem": problem} for problem in NONLINEAR], (0,)),
}
