import errno
import os
import shutil

import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3.experiments import training
from safety_sb3.refinement import procedure
from tests.cli.test_commands import data, run
from tests.experiments.plants import PPO

RECIPE = PPO | {"evaluation": {"episodes": 0, "max_ep_steps": 5}}
BRIEFLY = "--effort 0.01 --no-improve"


@pytest.fixture(autouse=True)
def _always_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    monkeypatch.chdir(tmp_path)


def test_the_other_commands_take_the_refined_model_and_an_earlier_certificate_stays_with_its_own(tmp_path):
    folder = s3.train(RECIPE, "run").path
    run("certify run --epsilon 0.5 --horizon 1 --nominal random")
    before = {name: (folder / name).read_bytes() for name in ("model.zip", "certificate.json")}
    assert data(f"refine run {BRIEFLY}")["file"] == "run/refined_model.zip"
    assert hasattr(s3.Run("run").model(), "q_value")
    assert data("certify run --epsilon 0.5 --horizon 1")["file"] == "run/refined_model.certificate.json"
    assert before == {name: (folder / name).read_bytes() for name in before}
    s3.Certificate.load(folder / "certificate.json", s3.load(folder / "model.zip"))
    assert "kept as run/refined_model.1.zip" in run(f"refine run --seed 1 {BRIEFLY}").output
    assert "weights" in run("export run", 1).output
    shutil.copy(folder / "model.zip", "lone.zip")
    assert data(f"refine lone.zip --env run/recipe.yaml {BRIEFLY}")["file"] == "lone.refined.zip"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("writes", [0, 1])
def test_a_disk_that_fills_at_either_write_leaves_the_run_its_refined_model(writes, monkeypatch):
    folder = s3.train(RECIPE | {"refine": {"effort": 0.01, "improve": False}}, "run").path
    before, left = contents(folder), iter(range(writes))

    def filling(_descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert "No space left" in run(f"refine run --seed 2 {BRIEFLY}", 1).stderr
    assert contents(folder).items() >= before.items()
    run(f"refine run --seed 2 {BRIEFLY}")
    assert (
        contents(folder)["refined_model.1.zip"] == before["refined_model.zip"] != contents(folder)["refined_model.zip"]
    )


@pytest.mark.parametrize(
    "line", ["plot run --kind curves --out", "compare run --out", "evaluate run --starts starts.yaml --plot"]
)
def test_a_picture_that_cannot_be_written_leaves_the_earlier_one(line):
    resource = pytest.importorskip("resource")
    folder = s3.train(RECIPE, "run").path
    (folder.parent / "starts.yaml").write_text("- [0, 0]")
    run(f"{line} run/a.svg")
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        run(f"{line} run/a.svg", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


def test_the_filter_that_was_certified_is_the_one_that_is_evaluated_and_exported():
    s3.train(RECIPE | {"refine": {"effort": 0.01, "improve": False, "nominal": "hostile"}}, "run")
    proof = data("certify run --epsilon 0.5 --horizon 1 --nominal hostile --kappa 0.5")
    assert (proof["filter"], proof["settings"]["kappa"], proof["nominal"]) == ("BarrierFilter", 0.5, "hostile")
    assert 0 <= data("evaluate run --episodes 8 --nominal random")["intervention_rate"] <= 1
    assert "a BarrierFilter" in run("export run").output
    assert "covers no ValueFilter" in run("export run --filter value", 1).output
    assert "kappa" in run("export run --kappa 0.9", 1).output
    assert "--nominal" in run("certify run --filter barrier", 1).output


def test_a_recipe_refines_after_training_and_a_stopped_run_does_so_on_resuming(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(training, "refine", interrupt)
        s3.train(RECIPE | {"refine": {"effort": 0.01, "improve": False, "nominal": "random"}}, "run")
    assert "has not finished" in run("refine run", 1).output
    assert "refined_model.zip" in run("resume run").output
    assert hasattr(s3.Run("run").model(), "q_value")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"refine": {"risk": 2}}, "risk"),
        ({"refine": {"nominal": "nowhere:driver"}}, "cannot be imported"),
        ({"refine": True, "learner": "CumulativePPO1P"}, "sum of rewards"),
    ],
)
def test_a_recipe_that_cannot_be_refined_is_refused_before_training(keys, message, tmp_path):
    with pytest.raises(s3.ContractError, match=message):
        s3.train(RECIPE | keys, "run")
    assert not (tmp_path / "run").exists()
