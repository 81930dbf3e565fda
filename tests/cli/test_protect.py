"""`safety-sb3 protect`. One real call is cut short and resumed, and the other tests start from what it left."""

import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import safety_sb3 as s3
from safety_sb3.envs.craft import pd_pilot
from safety_sb3.experiments import yaml_file
from safety_sb3.protection.finishing import Finish
from safety_sb3.protection.stages import Protection
from tests.cli.test_commands import data, run
from tests.experiments.plants import SAC
from tests.toys import CART

RECIPE = """
env: safety_sb3.cli.demo:crafts
driver: safety_sb3.envs.craft:pd_pilot
epsilon: 0.3
confidence: 0.9
horizon: 30
effort: 0.02
"""
OBS = np.array([[0, 0, 0, 0, 1.5, 1.5], [1.2, 0, 1.2, 0, 1.8, 1.5]], np.float32)


def interrupt(*_):
    raise KeyboardInterrupt


def clearance(obs):
    return 0.5 - abs(obs[0])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("protect"))
        Path("craft.yaml").write_text(RECIPE)
        finish = Finish.certified
        patch.setattr(Finish, "certified", interrupt)
        assert "safety-sb3 resume done" in run("protect craft.yaml seed=3 --out done", 130).stderr
        shutil.copytree("done", "cut")
        patch.setattr(Finish, "certified", finish)
        patch.setattr(Protection, "_explore", lambda *_: pytest.fail("A stage was done again."))
        patch.setattr("safety_sb3.protection.finishing._MOST_FURTHER", 0)
        assert "failures" in run("resume done").stdout
    return folder


@pytest.fixture(autouse=True)
def _inside_a_copy(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def calls(monkeypatch):
    """The arguments that `protect` gets. It returns the finished filter."""
    seen, shield = [], s3.load_filter("done")
    # Tracing it again would take seconds.
    monkeypatch.setattr(type(shield), "save", lambda _, path: shutil.copy("done/shield.filter", path))
    monkeypatch.setattr(s3, "protect", lambda *args, **kwargs: seen.append((*args, kwargs)) or shield, raising=False)
    return seen


def test_it_leaves_the_filter_its_certificate_and_its_report():
    shield = s3.load_filter("done")
    assert shield.certificate == s3.Certificate.load("done/certificate.json")
    assert (shield.certificate.failure_bound, shield.certificate.horizon, shield.certificate.seed) == (0.3, 30, 3)
    assert shield.report.steps > s3.load_filter("cut/uncertified.filter").report.steps
    assert f"{shield.report.steps:,}" in Path("done/report.html").read_text()
    assert not Path("done/uncertified.filter").exists()


def test_a_finished_folder_is_not_redone_and_takes_no_other_settings(calls):
    assert "nothing was redone" in run("resume done").stdout
    assert data("protect craft.yaml --out done")["report"]["steps"] == s3.load_filter("done").report.steps
    assert "a filter for epsilon=0.3" in run("protect craft.yaml epsilon=0.1 --out done", 1).stderr
    assert not calls


def test_unfinished_work_takes_another_budget_but_no_other_problem(calls):
    assert "work for seed=3" in run("protect craft.yaml seed=4 --out cut", 1).stderr
    assert "work for driver=" in run("protect craft.yaml driver=random --out cut", 1).stderr
    run("protect craft.yaml budget=1e6 --out cut")
    ((_, driver, limits, settings),) = calls
    assert (driver, limits, settings["budget"], settings["seed"]) == (pd_pilot, None, 1_000_000, 3)
    assert yaml_file.read(Path("cut/protect.yaml")).data["budget"] == 1_000_000


def test_a_recipes_log_and_deadline_reach_the_call(calls):
    run("protect craft.yaml log=tests.protection.test_model:log_of deadline=60 --out logged")
    assert (len(calls[0][-1]["log"]), calls[0][-1]["deadline"]) == (20_000, 60)


def test_a_failure_to_certify_keeps_the_best_filter_under_another_name(monkeypatch):
    error = s3.CertificationError("Too many failed.")
    error.shield = s3.load_filter("cut/uncertified.filter")
    error.report = error.shield.report

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(s3, "protect", fail, raising=False)
    assert "Too many failed" in run("protect craft.yaml --out new", 1).stderr
    assert not s3.load_filter("new/uncertified.filter").is_certified
    assert "It has none" in Path("new/report.html").read_text()
    with pytest.raises(s3.ContractError, match=r"no certified filter yet.*resume new"):
        s3.load_filter("new")


def test_the_recipes_env_limits_and_model_reach_the_call(calls):
    s3.make_learner(SAC).save("driver.zip")
    Path("cart.yaml").write_text(f"env: {CART}\ndriver: driver.zip\nearly_end: safe")
    run("protect cart.yaml --out plain")
    run("protect cart.yaml env_kwargs.wall=3 n_envs=5 --out batch")
    run(f"protect cart.yaml env_kwargs.wall=3 limits.near={__name__}:clearance --out single")
    (env, driver, _, settings), (make_batch, *_), (make_one, _, limits, _) = calls
    assert (env, type(driver), settings["early_end"]) == (CART, s3.SafetySAC1P, "safe")
    assert (make_batch().num_envs, make_batch().system.wall) == (5, 3)
    assert isinstance(make_one(), gym.Env)
    assert (make_one().unwrapped.system.wall, limits) == (3, {"near": clearance})
    stored = yaml_file.read(Path("plain/protect.yaml")).data
    assert (stored["driver"], stored["seed"]) == (str(Path.cwd() / "driver.zip"), settings["seed"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("protect craft.yaml epsilom=0.1", "Did you mean"),
        ("protect craft.yaml epsilon=1", "less than 1"),
        ("protect craft.yaml driver=absent:pilot", "cannot be imported"),
        ("protect craft.yaml limits.wall=absent:wall", "override of limits.wall"),
        ("protect dubins", "is for safety-sb3 train"),
        ("train craft.yaml", "is for safety-sb3 protect"),
    ],
)
def test_a_wrong_recipe_leaves_no_folder(line, message):
    assert message in run(f"{line} --out new", 1).stderr
    assert not Path("new").exists()


def test_a_folder_of_anything_else_is_left_alone():
    assert "never overwritten" in run("protect craft.yaml --out .", 1).stderr


def test_a_saved_filter_exports_as_it_is():
    written = data("export done")
    assert (written["file"], written["certified"]) == (str(Path("done/shield.filter.onnx")), True)
    graph = onnxruntime.InferenceSession(written["file"])
    inputs = dict(zip((one.name for one in graph.get_inputs()), (OBS, pd_pilot(OBS)), strict=True))
    np.testing.assert_allclose(graph.run(None, inputs)[0], s3.load_filter("done")(OBS, pd_pilot(OBS))[0], atol=1e-2)


def test_export_changes_no_saved_filter_and_needs_a_threshold_without_a_certificate(monkeypatch):
    assert "certified threshold" in run("export done/shield.filter --threshold 0.1", 1).stderr
    assert "has its settings" in run("export done --kappa 0.5", 1).stderr
    assert "no certificate" in run("export cut/uncertified.filter", 1).stderr
    monkeypatch.setattr(s3, "export_onnx", lambda *_, **__: None, raising=False)
    written = data("export cut/uncertified.filter --threshold 0.25")
    assert (written["threshold"], written["certified"]) == (0.25, False)
