"""What a long run costs in memory, and what the contract's checks cost in time."""

import gc
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

import safety_sb3 as s3
from safety_sb3.engine import learner as learner_module
from safety_sb3.stepping import ports
from tests.benchmarks.models import STEPS
from tests.benchmarks.safe_sets import STEPS_WITH_ONE_ENV
from tests.benchmarks.table import Table
from tests.toys import reference

CHECKS = [
    (np, "vdot"),
    (ports.Port, "_require_precision"),
    (ports.NumpyPort, "_signal"),
    (ports.TensorPort, "_total"),
    (ports.TensorPort, "_column"),
    (ports, "refuse_reward_wrappers"),
    (learner_module, "refuse_reward_wrappers"),
]


def build(learner, kind, envs, seed, **kwargs):
    env = reference(learner.removeprefix("ReachAvoid").removesuffix("1P"), kind, envs)
    return s3.get_learner(learner)("MlpPolicy", env, seed=seed, **kwargs)


def checks(learner, kind, envs, steps, seed):
    """The time inside the functions that check a step. Two of them also convert it, which counts against them."""
    spent = [0.0]

    def timed(function):
        def call(*args):
            start = time.perf_counter()
            result = function(*args)
            spent[0] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for owner, name in CHECKS:
            is_static = isinstance(vars(owner)[name], staticmethod)
            call = timed(getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, staticmethod(call) if is_static else call))
        model, start = build(learner, kind, envs, seed), time.perf_counter()
        model.learn(steps)
    return {"checks, % of training": (100 * spent[0] / (time.perf_counter() - start), ".1f")}


def resident_megabytes():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024


def memory(learner, kind, envs, steps, seed):
    """One `learn` call, with a league."""
    model, readings = build(learner, kind, envs, seed, use_leaderboard=True), []

    def read(_locals, _globals):
        if model.num_timesteps >= (len(readings) + 1) * steps / 10:
            readings.append(resident_megabytes())
        return True

    model.learn(steps, read)
    return {
        "MB at a tenth": (readings[0], ".0f"),
        "MB at the end": (readings[-1], ".0f"),
        "highest / first": (max(readings) / readings[0], ".3f"),
    }


def row(name, kind, envs, steps):
    return {"learner": f"ReachAvoid{name}", "kind": kind, "envs": envs, "steps": steps}


TABLES = {
    "checks": Table(
        checks,
        [
            row(f"{algorithm}1P", kind, envs, (STEPS_WITH_ONE_ENV if envs == 1 else STEPS)[algorithm] // 10)
            for algorithm in ("PPO", "SAC")
            for kind, envs in [("numpy", 1), ("numpy", 64), ("tensor", 64)]
        ],
        (0,),
    ),
    "memory": Table(
        memory,
        [row("PPO2P", "tensor", 64, 2_000_000)],
        (0,),
    ),
}
