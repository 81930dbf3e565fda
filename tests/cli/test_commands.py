import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3.cli import app
from safety_sb3.registry import REGISTRY
from tests.experiments.plants import COUNTER, PPO, SAC, command
from tests.toys import CART, PLANES


def run(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), prog_name="safety-sb3")
    assert result.exit_code == status, result.output
    return result


def data(line):
    return json.loads(run(f"{line} --json").stdout, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    s3.train(SAC, folder / "cart", {"env_kwargs.wall": 2})
    s3.train(PPO | {"learner": "SafetyPPO2P", "env": PLANES}, folder / "game")
    shutil.copy(folder / "cart" / "model.zip", folder / "lone.zip")
    s3.load_recipe(COUNTER, {"env_kwargs.trouble": "raise"}).save(folder / "broken.yaml")
    return folder


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_train_and_resume_say_where_the_run_stands():
    assert data("train cart/recipe.yaml seed=5 --out new steps=128 --time-budget 1e-9")["finished"] is False
    told = data("resume new")
    assert [one["kind"] for one in told.pop("findings")] == [one.kind for one in s3.Run("new").findings]
    assert told == {"run": "new", "finished": True, "steps": s3.Run("new").steps, "seed": 5}
    assert "with seed 5" in run("resume new").stdout
    assert "--trusted is only for a folder of protect" in run("resume new --trusted", 1).stderr


def test_evaluate_gives_what_the_function_gives_on_the_runs_env():
    env = s3.make_tensor_env(CART, 50, wall=2, max_episode_steps=20)
    report = s3.evaluate(s3.load("lone.zip"), env, 50, seed=3)
    for target in (
        "cart",
        "cart/model.zip",
        f"lone.zip --env {CART} --env-kwarg wall=2 --env-kwarg max_episode_steps=20",
    ):
        assert data(f"evaluate {target} --episodes 50 --seed 3") == json.loads(json.dumps(vars(report)))
    assert run("evaluate cart --episodes 50 --seed 3").stdout == f"{report}\n"


def test_evaluate_plays_listed_and_swept_starts():
    Path("starts.yaml").write_text("- [0, 0]\n- {state: [1.99, 2]}\n")
    results = data("evaluate cart --starts starts.yaml --plot starts.png")
    assert (results["safe"], results["arrival"], Path("starts.png").exists()) == ([True, False], [None, None], True)
    s3.train(PPO | {"env": "safety_sb3/Crane-v0", "steps": 128}, "crane")
    assert data("evaluate crane --sweep load_speed=-1:1:3")["starts"] == [{"load_speed": v} for v in (-1, 0, 1)]


def test_a_certificate_is_kept_with_its_model_and_goes_into_the_export():
    exported = run("export cart --best --threshold 0.25 --out plain.onnx --hold")
    assert onnxruntime.InferenceSession("plain.onnx").get_inputs()[2].name == "last_action"
    assert "not certified" in exported.stdout
    assert "No certificate covers a filter" in run("export cart --best --out none.onnx", 1).stderr
    assert not Path("none.onnx").exists()
    certificate = data("certify cart --epsilon 0.2 --confidence 0.9 --horizon 2 --nominal random")
    assert s3.Certificate.load("cart/certificate.json", s3.load("lone.zip")).threshold == certificate["threshold"]
    assert "certificate.1.json" in run("certify cart --epsilon 0.2 --confidence 0.9 --horizon 1").stdout
    Path("cart/certificate.1.json").replace("cart/certificate.json")
    result = data("export cart")
    assert result["certificate"]["horizon"] == 2
    assert result["certified"]
    session = onnxruntime.InferenceSession(result["file"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["threshold"]) == certificate["threshold"]
    assert len(session.run(None, {"obs": np.zeros((1, 2), "f"), "action": np.zeros((1, 1), "f")})) == 3
    assert "other weights" in run("export game --certificate cart/certificate.json", 1).stderr


@pytest.mark.parametrize("kind", ["auto", "reliability", "trajectories", "curves"])
@pytest.mark.parametrize("name", ["cart", "game"])
def test_plot_writes_a_picture_into_the_run(name, kind):
    file = Path(data(f"plot {name} --kind {kind} --episodes 4")["file"])
    assert (file.parent.name, file.read_bytes()[1:4]) == (name, b"PNG")


def test_league_plays_a_runs_checkpoints_or_several_models():
    board = data("league game --episodes 4")
    assert board["disturbances"] == ["step 256", "step 512", "step 768", "step 1,024", "idle"]
    assert np.shape(board["scores"]) == (4, 5)
    assert "game/best_model.zip" in run("league game game/best_model.zip --episodes 4 --out league.png").stdout


def test_check_env_takes_an_id_a_recipe_a_run_or_a_model():
    for target in (CART, "double-integrator", "cart", f"lone.zip --env {CART}"):
        assert data(f"check-env {target}") == {"env": CART, "mode": "safety", "findings": []}
    assert data("check-env dubins")["mode"] == "reach-avoid"
    assert data("check-env CartPole-v1")["findings"]


def test_compare_prints_a_row_for_each_recipe():
    assert [group["runs"] for group in data("compare cart game --out both.svg")["groups"]] == [["cart"], ["game"]]
    assert re.search(r"1 +1,024 .*SafetyPPO2P", run("compare cart game").stdout)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train dubbins --out x", 1, "Did you mean 'dubins'"),
        ("train dubins stesp=5 --out x", 1, "Did you mean 'steps'"),
        ("train dubins --out cart", 1, "never overwritten"),
        ("train dubins", 2, "--out"),
        ("train dubins --out lone.zip/x steps=64", 1, "Not a directory"),
        ("train broken.yaml --out broken", 1, r"ZeroDivisionError.*\nIn .*plants.py, line"),
        ("resume nowhere", 1, "does not exist"),
        ("resume cart --workers 2", 1, "for a sweep"),
        ("evaluate nowhere", 1, "no run folder or model"),
        ("evaluate lone.zip", 1, "--env"),
        ("evaluate cart/metrics.csv", 1, "no checkpoint"),
        ("evaluate cart --episodes many", 2, "--episodes"),
        ("evaluate cart --sweep speed=0:1:3", 1, "only option is 'state'"),
        ("evaluate cart --sweep speed=0:1", 1, "load_speed=-1:1:100"),
        ("evaluate game --adversary nobody", 1, "is unknown"),
        ("certify cart --episodes 5", 1, "too small a sample"),
        ("certify cart --out cart/model.zip", 1, "Choose another --out"),
        ("certify cart --out cart/run.json", 1, "no certificate"),
        ("export cart --threshold 0 --out cart/model.zip", 1, "Choose another --out"),
        ("plot cart --axes 0 7", 1, "no two axes"),
        ("plot cart --out a.txt", 2, "must end in"),
        ("league cart", 1, "game"),
        (f"check-env {CART} --mode reach-avoid", 1, "l_x"),
        ("compare cart --metric nothing", 1, "no metric"),
        ("sweep dubins --out x --grid steps", 1, "KEY=VALUES"),
    ],
)
def test_an_error_is_one_or_two_lines(line, status, message):
    result = run(line, status)
    assert re.search(message, result.stderr)
    assert (result.stdout, len(result.stderr.splitlines()) <= 2) == ("", True)


def test_help_imports_nothing_heavy():
    names = [[], *([name] for name in REGISTRY.catalogue().offers[s3.CommandSpec])]
    prelude = f"""
import sys
from safety_sb3.cli import app
for name in {names}:
    app([*name, "--help"], standalone_mode=False)
sys.exit(" ".join({{"torch", "ray", "matplotlib", "scipy", "mujoco"}} & sys.modules.keys()) or 0)"""
    output, errors = command(prelude=prelude).communicate()
    assert (output.count("Usage:"), errors) == (len(names), "")
