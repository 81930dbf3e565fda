"""Safety-Gymnasium's velocity tasks: a guarded learner, and a Lagrangian one with the same settings.

`SAFETY_SB3_BENCHMARKS=FOLDER python -m tests.benchmarks.velocity ROBOT` exports a policy for the real package.
"""

import json
import sys
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

import safety_sb3 as s3
from safety_sb3.wrappers.filtered import TaskReward
from tests.benchmarks import store
from tests.benchmarks.table import Table

ROBOTS = "half-cheetah", "hopper", "walker"
SEEDS = {(robot, learner): (0, 1, 2) for robot in ROBOTS[:2] for learner in ("guarded", "Lagrangian")}
SEEDS["walker", "guarded"] = (0,)
OF_THE_GUARD = {"intervention_cost", "failure_cost", "failure_rate", "filter_kwargs"}
UNSEEN, EPISODES, EVERY = 10_000, 32, 32_000
COST_LIMIT = 25 / 1000
"""For each step, as in the published baselines."""


class Tally(BaseCallback):
    """Every so often, the steps, the mean return of the episodes that ended since, and all violations so far."""

    def __init__(self, n_envs):
        super().__init__()
        self.curve, self.running, self.ended, self.violations = [], np.zeros(n_envs), [], 0

    def _on_step(self):
        guard = getattr(self.model, "guard", None)
        infos = (guard.venv if guard else self.training_env).buf_infos
        self.rewards, self.costs = (np.array([info[key] for info in infos]) for key in ("task_reward", "cost"))
        self.running += self.rewards
        self.ended += self.running[dones := np.array(self.locals["dones"])].tolist()
        self.running[dones], self.violations = 0, self.violations + int(self.costs.sum())
        if self.num_timesteps % EVERY == 0 and self.ended:
            self.curve.append((self.num_timesteps, np.mean(self.ended), self.violations))
            self.ended = []
            print(*np.round(self.curve[-1]), guard.metrics() if guard else self.price, flush=True)
        return True


class Lagrangian(Tally):
    """Dual ascent on the price of a violation (Ray et al., 2019). Replay is repriced, so that no reward is stale."""

    price = 0.0

    def _on_training_start(self):
        self.paid, self.broke = np.zeros((2, *self.model.replay_buffer.rewards.shape), np.float32)

    def _on_step(self):
        super()._on_step()
        buffer = self.model.replay_buffer
        self.paid[buffer.pos], self.broke[buffer.pos] = self.rewards, self.costs
        self.price = max(self.price + 1e-4 * (self.costs - COST_LIMIT).sum(), 0)
        return True

    def _on_rollout_end(self):
        buffer = self.model.replay_buffer
        rows = slice(None) if self.n_calls % 32 == 0 else buffer.pos - 1
        buffer.rewards[rows] = self.paid[rows] - self.price * self.broke[rows]


def make_env(robot, n, wrap=lambda env: env):
    return DummyVecEnv([lambda: wrap(s3.make_env(f"{robot}-velocity"))] * n)


def train(robot, learner, seed, file):
    recipe = s3.load_recipe(f"{robot}-velocity", {"seed": seed})
    if learner == "Lagrangian":
        shared = {name: value for name, value in recipe.hyperparameters.items() if name not in OF_THE_GUARD}
        recipe = recipe.model_copy(update={"learner": "CumulativeSAC1P", "hyperparameters": shared})
        (model := s3.make_learner(recipe)).set_env(
            make_env(robot, recipe.n_envs, lambda env: TaskReward.around(env, 0))
        )
    else:
        model = s3.make_learner(recipe)
    model.learn(recipe.steps, tally := (Tally if learner == "guarded" else Lagrangian)(recipe.n_envs)).save(file)
    return tally.curve, tally.violations


def trained(robot, learner, seed):
    file = store.path_of("velocity model", robot, learner, seed).with_suffix(".zip")
    curve, violations = store.once(partial(train, robot, learner, seed, file), "velocity curve", robot, learner, seed)
    return s3.load(file), curve, violations


def played(robot, model, shield):
    """The mean return and cost of new episodes."""
    (env := make_env(robot, EPISODES)).seed(UNSEEN)
    obs, playing, totals = env.reset(), np.ones(EPISODES, bool), np.zeros(2)
    while playing.any():
        actions = model.predict(obs, deterministic=True)[0]
        obs, _, dones, infos = env.step(actions if shield is None else shield(obs, actions)[0])
        totals += playing @ np.array([(info["task_reward"], info["cost"]) for info in infos])
        playing &= ~dones
    return totals / EPISODES


def proved(robot, model):
    """The share of episodes that may break the limit or fall, by a certificate. NaN if not even a fifth is proved."""
    try:
        certificate = model.certify(make_env(robot, EPISODES), 0.2, seed=0, n_episodes=96, early_end="failure")
    except s3.CertificationError as error:
        print(error)
        return np.nan
    print(certificate)
    return certificate.failure_bound


def measure(robot, learner, seed):
    model, _, violations = trained(robot, learner, seed)
    bare = played(robot, model, None)
    deployed = played(robot, model, model.shield) if learner == "guarded" else bare
    return {
        "steps": (model.num_timesteps, ","),
        "return": (deployed[0], ",.0f"),
        "cost": (deployed[1], ".2f"),
        "cost without a filter": (bare[1], ".2f"),
        "violations in training": (violations, ",.0f"),
        "certified bound, %": (100 * proved(robot, model) if learner == "guarded" else np.nan, ".1f"),
    }


def draw_curves():
    figure = Figure((8, 2.6 * len(ROBOTS)), layout="constrained")
    for robot, row in zip(ROBOTS, figure.subplots(len(ROBOTS), 2, squeeze=False), strict=True):
        for learner, colour in (("guarded", "C0"), ("Lagrangian", "C1")):
            for seed in SEEDS.get((robot, learner), ()):
                steps, *columns = np.transpose(trained(robot, learner, seed)[1])
                for axes, column in zip(row, columns, strict=True):
                    axes.plot(steps / 1e6, column, colour, label=learner * (seed == 0))
        row[0].set(title=robot, ylabel="return in training", xlabel="million steps")
        row[1].set(title=robot, ylabel="violations so far", xlabel="million steps", yscale="log")
    figure.axes[0].legend()
    return figure


def row(robot, learner, seed):
    """Each seed has a line of its own, since they differ in number."""
    return [
        ({"seed": one}, store.once(partial(measure, robot, learner, one), "velocity run", robot, learner, one))
        for one in SEEDS[robot, learner]
    ]


TABLES = {"velocity": Table(row, [{"robot": robot, "learner": learner} for robot, learner in sorted(SEEDS)], (0,))}

if __name__ == "__main__":
    model, folder = trained(robot := sys.argv[1], "guarded", 0)[0], store.path_of("x").parent
    files = {name: str(folder / f"{robot}-{name}.onnx") for name in ("policy", "filter")}
    s3.export_onnx(model, files["policy"])
    s3.export_onnx(shield := model.shield, files["filter"])
    task = s3.load_recipe(f"{robot}-velocity").env.replace("safety_sb3/", "Safety").replace("v0", "v1")
    ours = played(robot, model, shield).tolist()
    (folder / f"{robot}.json").write_text(json.dumps(files | {"task": task, "ours": ours}))
