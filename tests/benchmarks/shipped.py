"""The trained filters of the tasks plugin, made by the commands that its page gives, and the two large tasks.

`SAFETY_SB3_BENCHMARKS=FOLDER python -m tests.benchmarks.shipped [TASK ...]` makes those filters anew.
"""

import sys
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

import safety_sb3 as s3
import safety_sb3_tasks
from safety_sb3.cli import app
from safety_sb3_tasks.quadrotor import pd_driver
from tests.benchmarks import store
from tests.benchmarks.table import Table
from tests.benchmarks.tasks import UNSEEN, minutes, percent, trained

PD = "--nominal safety_sb3_tasks.quadrotor:pd_driver"
COMMANDS = {
    "planar-quadrotor": ("small", f"--width 32 {PD}", f"{PD} --filter barrier --epsilon 0.002 --adversary learned"),
    "quadrotor13": ("refined_model", None, "--nominal random --epsilon 0.005"),
    "go1": ("model", None, "--nominal random --epsilon 0.02 --confidence 0.99 --episodes 800 --adversary learned"),
}
"""The model's name in the run, and the options of `refine` and `certify`."""
GAMES = {"planar-quadrotor": (625, 0.01, 0.999, 5000, pd_driver), "go1": (64, 0.1, 0.99, 256, "random")}
"""For the proof of that threshold against the default adversaries: copies, epsilon, confidence, episodes and driver."""


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


def certified(task, seed):
    run, (name, refining, certifying) = trained(task, seed), COMMANDS[task]
    path = run.path / f"{name}.zip"
    if not path.exists():
        print(command("refine", run.path, *refining.split(), "--seed", seed, "--out", path))
    print(store.once(lambda: command("certify", path, *certifying.split(), "--seed", seed), "shipped", task, seed))
    return s3.load_filter(path)


def ship(task):
    """Into the plugin, without the optimisers' state, which is most of a checkpoint."""
    shield, folder = certified(task, 0), Path(safety_sb3_tasks.__file__).parent / "trained"
    parameters = shield.model.get_parameters()
    shield.model.set_parameters({k: one | {"state": {}} if "state" in one else one for k, one in parameters.items()})
    folder.mkdir(exist_ok=True)
    shield.model.save(folder / f"{task}.zip")
    proof = shield.certificate
    if task in GAMES:
        n_envs, epsilon, confidence, n, driver = GAMES[task]
        env = s3.make_tensor_env(s3.load_recipe(task).env, n_envs)
        proof = s3.certify(shield, env, epsilon, confidence, 1, nominal=driver, n_episodes=n)
    proof.save(folder / f"{task}.certificate.json")


def quadrotor13(seed):
    run, figures = trained("quadrotor13", seed), []
    for name, file in (("learned", "model.zip"), ("and refined", "refined_model.zip")):
        model, env = s3.load(run.path / file), run.make_env(5000)
        report = s3.evaluate(model, env, 100_000, UNSEEN + seed)
        rightly_safe = report.n_certified * (1 - report.false_safe_rate) / report.n_episodes
        columns = {
            "saved, %": percent(report.success_rate),
            "false safe, %": percent(report.false_safe_rate, 2),
            "false unsafe, %": percent(1 - rightly_safe / report.success_rate, 2),
            "certified at 0.1%, %": percent(s3.certify(model, env, 0.001, seed=2 * UNSEEN + seed).coverage),
        }
        figures.append(({"model": name}, columns))
    return figures


def alone(shield, env, seed):
    rng = np.random.default_rng(seed)
    return s3.evaluate(lambda obs: rng.uniform(-0.5, 0.5, (len(obs), 12)), env, 500, seed, adversary=shield.model)


def go1(seed):
    run, shield = trained("go1", seed), certified("go1", seed)
    filtered = s3.evaluate(shield, run.make_env(250), 500, UNSEEN + seed, nominal="random")
    return [
        (
            {"random driver": name},
            {
                "falls, %": percent(1 - report.safe_rate),
                "steps that it drives, %": percent(1 - (report.intervention_rate or 0), 0),
                "mean length, steps": (report.mean_length, ".0f"),
            }
            | minutes(run),
        )
        for name, report in (("alone", alone(shield, run.make_env(250), UNSEEN + seed)), ("filtered", filtered))
    ]


if __name__ == "__main__":
    for name in sys.argv[1:] or COMMANDS:
        ship(name)

TABLES = {"quadrotor13": Table(quadrotor13, [{}], (0,)), "go1": Table(go1, [{}], (0,))}
