"""Which GPUs Ray hands to trials and to a certificate's workers. Its two are only numbers here, so none is needed."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch

import safety_sb3 as s3
from safety_sb3.cluster import on_this_machine
from safety_sb3.experiments import tuning
from safety_sb3.experiments.trials import Plan
from safety_sb3.verify import workers
from tests.clusters import ray_environment
from tests.toys import CART, quick

RECIPE = {"learner": "SafetyPPO1P", "env": CART, "steps": 64, "n_envs": 4, "evaluation": {"episodes": 4}}
GYMNASIUM = {"tensor": False}


@pytest.mark.parametrize(
    ("entries", "grid", "gpus", "wanted"),
    [
        (GYMNASIUM, {}, 2, 0.3333),
        (GYMNASIUM, {}, 8, 1),
        (GYMNASIUM, {}, 0, 0),
        (GYMNASIUM | {"hyperparameters": {"device": "cpu"}}, {}, 2, 0),
        (GYMNASIUM | {"hyperparameters": {"device": "cuda"}}, {}, 2, 1),
        (GYMNASIUM | {"hyperparameters": {"device": "cuda:1"}}, {}, 2, 0),
        ({}, {}, 2, 0),
        ({"env_kwargs": {"device": "cuda"}}, {}, 2, 1),
        ({}, {"env_kwargs.device": ["cpu", "cuda"]}, 2, 1),
    ],
)
def test_what_each_of_six_trials_asks_for(entries, grid, gpus, wanted, monkeypatch):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": gpus} if gpus else {})
    plan = Plan.model_construct(recipe=s3.load_recipe(RECIPE | entries), grid=grid, search={})
    assert tuning._gpus_of_a_trial(plan, 6) == wanted


def noting(folder, num_envs):
    """The cart, which leaves a file with its process and the GPUs that it may use."""
    (Path(folder) / f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}").touch()
    return s3.make_tensor_env(CART, num_envs, max_episode_steps=10)


def handed_out(folder):
    notes = [file.name.split() for file in folder.iterdir()]
    return sorted(gpus for process, gpus in notes if int(process) != os.getpid())


def main(folder):
    (trials := folder / "trials").mkdir()
    (rounds := folder / "rounds").mkdir()
    with on_this_machine():
        ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False)
    recipe = RECIPE | {"env": f"{__name__}:noting", "env_kwargs": {"folder": str(trials)}}
    s3.sweep(recipe | {"hyperparameters": {"n_steps": 16}}, folder / "sweep", seeds=[0, 1])
    assert handed_out(trials) == ["0", "1"]

    def as_if_on_a_gpu(*arguments, on_ray=workers.on_ray):
        return on_ray(*arguments[:-1], [torch.device("cuda:0")])

    shield = s3.BarrierFilter(quick("Safety", "SAC", s3.make_tensor_env(CART, 8)).learn(64))
    with mock.patch.object(workers, "on_ray", as_if_on_a_gpu):
        s3.certify(shield, partial(noting, rounds, 32), 0.6, 0.9, 0, nominal="random", n_episodes=640, workers=2)
    assert handed_out(rounds) == ["0", "1"]
    ray.shutdown()


def test_two_trials_and_two_workers_get_a_gpu_each(tmp_path):
    code = f"import pathlib, sys, {__name__} as scenario; scenario.main(pathlib.Path(sys.argv[1]))"
    environment = ray_environment() | {"CUDA_VISIBLE_DEVICES": "0,1"}
    result = subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, capture_output=True, timeout=500)
    assert result.returncode == 0, result.stderr.decode()
