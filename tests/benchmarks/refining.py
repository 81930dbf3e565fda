"""What `refine` makes of problems with many states."""

import time

import safety_sb3 as s3
from tests.benchmarks.large_problems import Carts, Pendulums, Quadrotor
from tests.benchmarks.models import STEPS
from tests.benchmarks.problems import Problem
from tests.benchmarks.table import Table

PROBLEMS = {
    # The more carts, the slower they start, so that about 70% of the starts can be saved.
    "two carts": Carts(2, 1.5),
    "five pendulums": Pendulums(),
    "quadrotor": Quadrotor(),
    "twenty carts": Carts(20, 0.73),
}


def before_and_after(problem, states, seed):
    problem = Problem(PROBLEMS[problem], 100)

    def graded(seconds):
        return problem.grade(model) | {"CPU seconds": (seconds, ".0f")}

    start = time.process_time()
    model = s3.SafetySAC1P("MlpPolicy", problem.env(64), seed=seed).learn(STEPS["SAC"])
    learned = graded(seconds := time.process_time() - start)
    start = time.process_time()
    s3.refine(model, problem.env(1024), seed=seed)
    return [({"after": "learn"}, learned), ({"after": "refine"}, graded(seconds + time.process_time() - start))]


ROWS = [{"problem": name, "states": system.state_dim} for name, system in PROBLEMS.items()]
TABLES = {"dimension": Table(before_and_after, ROWS)}
