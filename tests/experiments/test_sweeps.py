"""Real sweeps, on Rays that listen on the loopback address only."""

import json
import math
import os
import signal
import socket
import subprocess
import sys

import pytest

import safety_sb3 as s3
from safety_sb3.experiments.trials import Plan, Trial, read_trials
from safety_sb3.experiments.yaml_file import MaybeThousands
from tests.clusters import ray_environment
from tests.experiments.plants import COUNTER, PPO, command, wait_for
from tests.toys import same_weights

HEAD = """
import sys
from ray.scripts.scripts import cli
from safety_sb3.cluster import on_this_machine
with on_this_machine():
    cli(sys.argv[1:])
"""


@pytest.fixture
def environment():
    return ray_environment()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_grid_outlives_a_failed_trial_and_an_interruption(tmp_path, environment):
    flag, folder = tmp_path / "full speed", tmp_path / "my sweep"
    recipe = COUNTER | {"learner": "SafetyTRPO1P", "hyperparameters": {"n_steps": 32}, "steps": 512}
    s3.load_recipe(recipe, {"env_kwargs": {"after": 80, "unless": str(flag)}}).save(tmp_path / "r.yaml")
    grid = ["--grid", "env_kwargs.trouble=null,raise,crawl", "--grid", "env_kwargs.g=-1,1", "--workers", "1"]
    process = command("sweep", tmp_path / "r.yaml", *grid, "--out", folder, env=environment)
    wait_for(lambda: any(folder.glob("trials/*crawl*/seed_1/model.zip")), process)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert (process.returncode, "safety-sb3 resume" in errors, "Traceback" in errors) == (130, True, False), errors
    assert {trial.status for trial in read_trials(folder)} == {"finished", "failed", "started"}
    stamps = {path: path.stat().st_mtime_ns for path in folder.rglob("step_*.zip")}

    flag.touch()
    output, errors = command("resume", folder, "--json", "--workers", "1", env=environment).communicate()
    trials = json.loads(output)["trials"]
    assert stamps.items() <= {path: path.stat().st_mtime_ns for path in folder.rglob("step_*.zip")}.items()
    assert sorted(trial["status"] for trial in trials) == ["failed"] * 2 + ["finished"] * 4, errors
    assert {trial["error"] for trial in trials} == {None, "ZeroDivisionError: division by zero"}
    assert [(trial["settings"]["env_kwargs.g"], trial["scores"]) for trial in trials[:4]] == [(1, [1])] * 2 + [
        (-1, [0])
    ] * 2
    best = s3.train(folder / "best_recipe.yaml", tmp_path / "best")
    assert best.recipe.env_kwargs["g"] == 1
    assert same_weights(
        best.model(), s3.Run(folder / "trials" / s3.resume_sweep(folder).trials[0].name / "seed_1").model()
    )


SEARCH = """
import sys
import safety_sb3 as s3
from tests.experiments.plants import COUNTER

class Mine:
    @s3.hookimpl
    def safety_sb3_envs(self):
        return [s3.EnvSpec("mine/Counter-v0", "tests.experiments.plants:Counter")]

s3.register_plugin(Mine)
recipe = COUNTER | {"env": "mine/Counter-v0", "steps": 512, "evaluation": {"every": 128, "max_ep_steps": 3}}
folder, address, ended = *sys.argv[1:], []

def interrupt(trial):
    ended.append(trial)
    if len(ended) == 2:
        raise KeyboardInterrupt

try:
    s3.sweep(recipe, folder + "/search", seeds=[3, 4], search={"env_kwargs.g": "uniform(-1, 1)"}, trials=5,
             metric="coverage", epsilon=0.2, confidence=0.9, address=address, watch=interrupt)
except KeyboardInterrupt:
    s3.resume_sweep(folder + "/search", address=address)
grid = {"env_kwargs": [{"g": 1}, {"g": -1}, {"trouble": "die"}]}
s3.sweep(recipe, folder + "/halving", grid=grid, early_stop=True, address=address)
"""


def test_a_search_and_early_stopping_on_a_head_node_that_was_started_apart(tmp_path, environment):
    port = free_port()
    options = [
        "--head",
        "--block",
        f"--port={port}",
        "--num-cpus=1",
        "--include-dashboard=false",
        "--disable-usage-stats",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    head = subprocess.Popen(
        [sys.executable, "-c", HEAD, "start", *options], env=environment, start_new_session=True, **quiet
    )
    try:
        wait_for(lambda: answers(port), head)
        arguments = [sys.executable, "-c", SEARCH, tmp_path, f"127.0.0.1:{port}"]
        driver = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=600, check=False)
        assert driver.returncode == 0, driver.stderr
        assert head.poll() is None
    finally:
        os.killpg(head.pid, signal.SIGTERM)
        head.wait()
    trials = read_trials(tmp_path / "search")
    assert [trial.status for trial in trials] == ["finished"] * 5
    assert all(trial.scores == [float(trial.settings["env_kwargs.g"] >= 0)] * 2 for trial in trials)
    assert {trial.scores[0] for trial in trials} == {0, 1}
    statuses = {str(trial.settings["env_kwargs"]): trial.status for trial in read_trials(tmp_path / "halving")}
    assert statuses == {"{'g': 1}": "finished", "{'g': -1}": "stopped", "{'trouble': 'die'}": "failed"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"grid": {"hyperparameters.gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"grid": {"seed": [0, 1]}}, "averages over seeds"),
        ({"grid": {"n_envs": [2, MaybeThousands("1.000")]}}, "thousands separator"),
        ({"grid": {"n_envs": []}}, "grid n_envs"),
        ({"search": {"hyperparameters.gamma": "log(0, 1)"}}, "positive for log"),
        ({"search": {"hyperparameters.gamma": "0.1..0.9"}}, "Write uniform"),
        ({"metric": "reward"}, "'success' or 'coverage'"),
        ({"address": "nowhere"}, "host:port"),
    ],
)
def test_what_would_fail_every_trial_is_refused_before_ray_starts(tmp_path, keywords, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.sweep(PPO, tmp_path / "sweep", **keywords)
    assert not (tmp_path / "sweep").exists()


def test_an_address_where_nothing_answers_is_refused(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(s3.ContractError, match="No Ray cluster answers"):
            s3.sweep(PPO, tmp_path, address=f"127.0.0.1:{silent.getsockname()[1]}")


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(s3.ContractError, match=r"pip install '\.\[tune\]'"):
        s3.sweep(PPO, tmp_path)


def test_an_infinite_setting_is_stored_as_it_is():
    trial = Trial(settings={"hyperparameters.max_grad_norm": math.inf}, seeds=[0])
    assert Trial.model_validate_json(trial.model_dump_json()) == trial
    recipe = s3.load_recipe(PPO, {"hyperparameters.max_grad_norm": math.inf})
    settings = {"seeds": [0], "search": {}, "trials": 1, "metric": "success", "early_stop": False}
    plan = Plan(recipe=recipe, grid={"a": [1, math.inf]}, epsilon=0.1, confidence=0.9, **settings)
    assert Plan.model_validate_json(plan.model_dump_json()) == plan
