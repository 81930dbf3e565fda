"""`protect` beside the driver alone, and beside control barrier functions that were written for the problem."""

import inspect
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import safety_sb3 as s3
from safety_sb3.cli import demo
from safety_sb3.envs.craft import Craft, pd_pilot
from safety_sb3.shield import report_page
from tests.benchmarks import store
from tests.benchmarks.table import Table

CAR, CAR_WALL = "MountainCarContinuous-v0", -1.15
EPISODES, TUNING_EPISODES, UNSEEN = 1000, 50, 10_000


def rocking(obs):
    return np.sign(obs[:, 1:])


def craft_by_protect(seed):
    return s3.protect(demo.crafts(), pd_pilot, seed=seed)


def car_by_protect(seed):
    return s3.protect(CAR, rocking, {"wall": lambda obs: obs[0] - CAR_WALL}, early_end="safe", seed=seed)


def craft_by_hand(gain, clearance):
    """For each wall, the room that full braking would leave. That allows for the bound on the thrust."""
    import jax.numpy as jnp
    from cbfpy import CBF, CBFConfig

    class Config(CBFConfig):
        def f(self, z):
            return jnp.concatenate([z[2:4], jnp.zeros(4)])

        def g(self, z):
            return jnp.eye(6, 2, -2)

        def h_1(self, z):
            position, speed = (jnp.concatenate([part, -part]) for part in (z[:2], z[2:4]))
            # Without the term in the speed alone, the thrust has no say at rest, and a whole step passes unchecked.
            return 2.0 - clearance - position - 0.1 * speed - jnp.maximum(speed, 0) ** 2 / 2

        def alpha(self, h):
            return gain * h

    return CBF.from_config(Config(6, 2, [-1, -1], [1, 1]))


def car_by_hand(gain, clearance):
    """The distance to the wall as a barrier of relative degree 2. The model is from the env's source, in steps."""
    import jax.numpy as jnp
    from cbfpy import CBF, CBFConfig

    class Config(CBFConfig):
        def f(self, z):
            return jnp.array([z[1], -0.0025 * jnp.cos(3 * z[0])])

        def g(self, z):
            return jnp.array([[0.0], [0.0015]])

        def h_2(self, z):
            # In units of one step's thrust, or the solver would rather pay for the slack.
            return (z[:1] - CAR_WALL - clearance) / 0.0015

        def alpha(self, h):
            return gain * h

        alpha_2 = alpha

    return CBF.from_config(Config(2, 1, [-1], [1]))


def fly(act, n, seed, stops=True):
    """For each episode whether it failed, its score and its steps. If it `stops`, a failure ends it."""
    craft, (failed, score, steps) = Craft(), np.zeros((3, n))
    state = craft.start(np.random.default_rng(seed).random((n, 6)))
    for _ in range(100):
        state, counts = craft.step(state, np.clip(act(state.astype(np.float32)), -1, 1)), 1 - stops * failed
        score, steps = score + counts * craft.task_reward(state), steps + counts
        failed = np.maximum(failed, craft.g(state) < 0)
    return failed, score, steps


def drive(act, n, seed, stops=True):
    """As `fly`, on Gymnasium's own env."""
    envs, (failed, score, steps), playing = [gym.make(CAR) for _ in range(n)], np.zeros((3, n)), np.ones(n, bool)
    obs = np.array([env.reset(seed=seed * EPISODES + i)[0] for i, env in enumerate(envs)])
    while playing.any():
        for i, action in zip(rows := np.flatnonzero(playing), act(obs)[rows], strict=True):
            obs[i], reward, arrived, timed_out, _ = envs[i].step(action)
            failed[i], score[i], steps[i] = failed[i] or obs[i, 0] < CAR_WALL, score[i] + reward, steps[i] + 1
            playing[i] = not (arrived or timed_out or (stops and failed[i]))
    return failed, score, steps


class Problem(NamedTuple):
    play: Callable
    driver: Callable
    by_protect: Callable
    by_hand: Callable
    gains: tuple
    clearances: tuple


PROBLEMS = {
    "craft": Problem(fly, pd_pilot, craft_by_protect, craft_by_hand, (0.5, 1, 2, 5), (0.01, 0.1)),
    "car": Problem(drive, rocking, car_by_protect, car_by_hand, (0.025, 0.05, 0.1, 0.2), (0.0, 0.05)),
}


def lines_of(function):
    """Those of its body, without its docstring, comments and blank lines."""
    lines = [line.strip() for line in inspect.getsource(function).splitlines()[1:]]
    return sum(bool(line) and not line.startswith(("#", '"""')) for line in lines)


def protected(name, seed):
    """The filter, and the processor's seconds that it took."""
    file = store.path_of("protected", name, seed).with_suffix(".filter")

    def make():
        start = time.process_time()
        PROBLEMS[name].by_protect(seed).save(file)
        return time.process_time() - start

    seconds = store.once(make, "protect's seconds", name, seed)
    return s3.load_filter(file), seconds


def tuned(problem, seed):
    """Of the settings with the fewest failures, that with the best score. And the steps that they all took."""
    os.environ["JAX_ENABLE_X64"] = "1"
    import jax

    def behind(cbf):
        filtered = jax.jit(jax.vmap(cbf.safety_filter))
        return lambda obs: np.asarray(filtered(obs.astype(float), problem.driver(obs).astype(float)))

    settings = [(gain, clearance) for gain in problem.gains for clearance in problem.clearances]
    trials = {one: problem.play(behind(problem.by_hand(*one)), TUNING_EPISODES, seed) for one in settings}
    best = max(settings, key=lambda one: (-trials[one][0].sum(), trials[one][1].mean()))
    print(f"The best gain and clearance are {best}.")
    return behind(problem.by_hand(*best)), int(sum(trial[2].sum() for trial in trials.values()))


def measure(name, seed):
    problem = PROBLEMS[name]
    play = partial(problem.play, n=EPISODES, seed=UNSEEN + seed)
    unbounded = play(problem.driver, stops=False)[1].mean()

    def row(label, act, steps=0, lines=0):
        failed, score, _ = play(act)
        return {"filter": label}, {
            "failures, %": (100 * failed.mean(), ".1f"),
            "score": (score.mean(), ".2f"),
            "score kept, %": (100 * score.mean() / unbounded, ".1f"),
            "env steps to make": (steps, ","),
            "lines of code": (lines, "d"),
        }

    (shield, seconds), (by_hand, steps) = protected(name, seed), tuned(problem, seed)
    print(f"protect took {seconds:.0f} s of a core. With no limit, the driver scores {unbounded:.2f}.\n{shield.report}")
    made = shield.report.steps, lines_of(problem.by_protect)
    return [
        row("none", problem.driver),
        row("`protect`", lambda obs: shield(obs, problem.driver(obs))[0], *made),
        row("`cbfpy`, by hand", by_hand, steps, lines_of(problem.by_hand)),
    ]


def flights():
    return demo.draw(protected("craft", 0)[0])


def report():
    return report_page.draw(protected("car", 0)[0].report)


TABLES = {f"protect-{name}": Table(partial(measure, name), [{}], (0,)) for name in PROBLEMS}
