"""Runs, sweeps and two-stage controllers of the first release that had them. Their files are never written anew."""

import json
import shutil
from pathlib import Path

import numpy as np

import safety_sb3 as s3

DATA = Path(__file__).parents[1] / "data" / "experiments1"
EXPECTED = json.loads((DATA / "expected.json").read_text())


def test_an_interrupted_run_opens_whole_and_goes_on(tmp_path, recwarn):
    run = s3.Run(shutil.copytree(DATA / "run", tmp_path / "run"))
    assert (run.steps, run.finished, run.recipe.hyperparameters["replay_buffer_class"]) == (
        132,
        False,
        "HindsightReplayBuffer",
    )
    rates = run.metrics()["eval/success_rate"]
    assert s3.resume(run.path).finished
    np.testing.assert_array_equal(run.metrics()["eval/success_rate"][: len(rates)], rates)
    assert not recwarn.list


def test_a_two_stage_controller_gives_the_same_answers():
    controller, obs = s3.load(DATA / "two_stage.zip"), np.array(EXPECTED["obs"])
    assert controller.hands_over(obs).tolist() == EXPECTED["hands_over"]
    np.testing.assert_allclose(controller.predict(obs, deterministic=True)[0], EXPECTED["actions"], atol=1e-6)
    np.testing.assert_allclose(controller.value(obs), EXPECTED["values"], atol=1e-5)


def test_a_finished_sweep_gives_its_ranking(tmp_path):
    result = s3.resume_sweep(shutil.copytree(DATA / "sweep", tmp_path / "sweep"))
    assert [[trial.status, trial.scores] for trial in result.trials] == EXPECTED["trials"]
    assert result.best_recipe.hyperparameters["gamma"] == 0.9
