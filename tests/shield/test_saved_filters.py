"""A filter in a file of its own. Every later release must open the one in data/filter1, and decide as it says."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3._observations import map_parts
from tests import stored
from tests.known import Governor, Wall
from tests.toys import CART, Noise, batch, quick

DATA = Path(__file__).parents[1] / "data"
STORED = DATA / "filter1" / "cart.filter"
PROOF = {"epsilon": 0.2, "confidence": 0.9, "seed": 0, "n_episodes": 64, "nominal": "random"}


def decisions(shield, space=None, n=10):
    """Of `n` envs over some steps, with a frame that is not finite and one that is far out of range."""
    space = space or spaces.Box(-0.9, 0.9, (2,))
    state, steps, actions = shield.initial_state(n), [], shield.controller.action_space
    space.seed(0)
    actions.seed(0)
    for extra in (0, 0, np.nan, 1e4, 0):
        obs = map_parts(lambda *rows: np.array(rows), *(space.sample() for _ in range(n)))
        (obs["x"] if isinstance(obs, dict) else obs)[0] += extra
        decision, state = shield.step(state, obs, [actions.sample() for _ in range(n)])
        steps.append(decision)
    return s3.Decision(*map(np.array, zip(*steps, strict=True)))


def assert_alike(loaded, shield, space=None, n=10):
    found, wanted = decisions(loaded, space, n), decisions(shield, space, n)
    assert {"", "value", "range", "bad input"} <= {*wanted.cause.ravel()}
    np.testing.assert_array_equal(found.cause, wanted.cause)
    np.testing.assert_allclose(found.value, wanted.value, atol=1e-5)
    np.testing.assert_allclose(found.action, wanted.action, atol=2e-3)
    assert (loaded.kind, loaded.settings(), loaded.certificate) == (shield.kind, shield.settings(), shield.certificate)


def saved(shield, tmp_path, **code):
    shield.save(tmp_path / "one.filter")
    return s3.load_filter(tmp_path / "one.filter", **code)


@pytest.mark.parametrize("name", sorted(path.stem for path in (DATA / "format2").glob("*.zip")))
def test_a_certified_filter_of_a_refined_model(name, tmp_path):
    shield = s3.load_filter(DATA / "format2" / f"{name}.zip")
    assert_alike(saved(shield, tmp_path), shield)


def test_a_dict_discrete_actions_and_a_wrappers_statistics(tmp_path):
    space = spaces.Dict({"x": spaces.Box(100, 300, (2,)), "gear": spaces.Discrete(3)})
    env = batch("tensor", [Noise(space, spaces.Discrete(3)) for _ in range(4)])
    env = s3.TensorVecNormalize(env, norm_obs_keys=["x"])
    model = quick("Safety", "DQN", env, "MultiInputPolicy", policy_kwargs={"net_arch": [8]}).learn(128)
    level = np.median(decisions(s3.ValueFilter(model, 0), space).value[0])
    shield = s3.ValueFilter(model, level + 1e-4, latch=True, emergency_action=2)
    assert_alike(saved(shield, tmp_path), shield, space)


def test_a_users_controller_and_rule(tmp_path):
    certificate = s3.certify(Governor(Wall(), 0.1, reach=0.6), Wall.env(), **PROOF)
    shield = Governor(Wall(), reach=0.6, certificate=certificate)
    assert_alike(loaded := saved(shield, tmp_path), shield, Wall().observation_space)
    assert loaded.covers([[0.89], [0.91]]).tolist() == [True, False]
    assert s3.certify(loaded, Wall.env(), **PROOF).driver_share == certificate.driver_share
    loaded.certificate, loaded.threshold = None, 0.0
    with pytest.raises(s3.ContractError, match="settings of a saved rule"):
        loaded([0.0], [1])


def test_a_rollout_filter_needs_the_same_dynamics_again(tmp_path):
    def dynamics(obs, action):
        return obs + action / 2, 1 - (obs + action / 2)[:, 0]

    certificate = s3.certify(s3.RolloutFilter(Wall(), dynamics, 2, 0.1), Wall.env(), **PROOF)
    shield = s3.RolloutFilter(Wall(), dynamics, certificate=certificate)
    assert_alike(saved(shield, tmp_path, dynamics=dynamics), shield, Wall().observation_space)
    for code, message in [({}, "Pass the same dynamics="), ({"dynamics": lambda x, u: (x, x[:, 0])}, "otherwise")]:
        with pytest.raises(s3.ContractError, match=message):
            s3.load_filter(tmp_path / "one.filter", **code)


def test_what_no_file_can_hold_is_refused(tmp_path):
    branching = type("Branching", (Wall,), {"control": lambda self, obs: obs if obs.sum() > 0 else -obs})
    noisy = type("Noisy", (Wall,), {"control": lambda self, obs: torch.rand_like(obs)})
    for model, threshold, message in [
        (branching(), 0, "torch.where"),
        (noisy(), 0, "random"),
        (Wall(), None, "no thr"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            s3.ValueFilter(model, threshold).save(tmp_path / "one.filter")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (path := tmp_path / "one.filter").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        s3.ValueFilter(Wall(), 0).save(path)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"earlier"]


def test_format_1_decides_as_the_checkpoint_that_it_was_saved_from():
    shield, wanted = s3.load_filter(STORED), json.loads((DATA / "certified2" / "expected.json").read_text())
    assert shield.certificate == s3.Certificate.load(DATA / "certified2" / "wrapped.json")
    np.testing.assert_allclose(stored.decisions(shield), wanted["decisions"]["wrapped"], atol=2e-3)


@pytest.mark.parametrize("method", ["value", "margin_values", "q", "control", "disturbance", "is_familiar"])
@pytest.mark.parametrize("kind", ["saved", "refined", "unrefined", "combined"])
def test_a_filters_controller_says_that_it_takes_tensors(kind, method):
    shield = s3.load_filter(STORED if kind == "saved" else DATA / "format2" / "SafetySAC2P.zip")
    controller = (s3.combine([(shield, [0, 1])]) if kind == "combined" else shield).controller
    controller = controller.base if kind == "unrefined" else controller
    rows, controls = (
        np.zeros((3, *controller.observation_space.shape), np.float32),
        [torch.zeros(3, 1)] * (method == "q"),
    )
    if method != "disturbance" or controller.disturbance_space is not None:
        assert len(getattr(controller, method)(torch.as_tensor(rows), *controls)) == 3
    for given in (rows, rows.tolist()):
        with pytest.raises(s3.ContractError, match=r"torch\.as_tensor"):
            getattr(controller, method)(given, *controls)


def test_a_loaded_filter_is_certified_and_exported(tmp_path):
    shield, original = s3.load_filter(STORED), s3.BarrierFilter(s3.load(DATA / "certified2" / "wrapped.zip"))
    vars(original).update(shield.settings(), threshold=shield.threshold, latch=shield.latch)
    env = s3.make_tensor_env(CART, 32)
    found, wanted = (s3.certify(one, env, horizon=2, **PROOF) for one in (shield, original))
    assert found == wanted
    s3.export_onnx(shield, tmp_path / "one.onnx")
    obs, proposals = np.split(np.random.default_rng(0).uniform(-0.9, 0.9, (40, 3)).astype(np.float32), [2], 1)
    feed = {"obs": obs, "action": proposals} | ({"latched": np.zeros(40, bool)} if shield.latch else {})
    safe = onnxruntime.InferenceSession(tmp_path / "one.onnx").run(["safe_action"], feed)[0]
    np.testing.assert_allclose(safe, original(obs, proposals)[0], atol=2e-3)


def test_loading_imports_no_learner_and_unpickles_nothing():
    code = f"""
import sys, numpy, safety_sb3
sys.addaudithook(lambda event, args: event == "pickle.find_class" and print(args))
safety_sb3.load_filter({str(STORED)!r})(numpy.zeros(2), numpy.zeros(1))
print([name for name in sys.modules if name.startswith(("safety_sb3.engine", "safety_sb3.updates"))])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def edited(name, edit):
    def write(path):
        with zipfile.ZipFile(STORED) as source, zipfile.ZipFile(path, "w") as archive:
            for entry in source.namelist():
                if (content := edit(source.read(entry)) if entry == name else source.read(entry)) is not None:
                    archive.writestr(entry, content)

    return write


def manifest(**changes):
    return edited("filter.json", lambda text: json.dumps(json.loads(text) | changes))


DAMAGE = {
    "cut off": (lambda path: path.write_bytes(STORED.read_bytes()[:-99]), "damaged"),
    "a flipped byte": (lambda path: path.write_bytes((b := STORED.read_bytes())[:999] + b"?" + b[1000:]), "damaged"),
    "no weights": (edited("controller.npz", lambda _: None), "damaged"),
    "other operations": (edited("controller.json", lambda text: text.replace(b'"sub.', b'"add.')), "damaged"),
    "no manifest": (edited("filter.json", lambda _: None), "damaged"),
    "an unknown kind": (manifest(kind="Mine"), "damaged"),
    "unknown settings": (manifest(settings={"gain": 1}), "Upgrade"),
    "a later format": (manifest(format_version=2), "Upgrade"),
    "another threshold": (manifest(threshold=-9.0), "certificate is for threshold"),
}


@pytest.mark.parametrize(("write", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_refused(write, message, tmp_path):
    write(tmp_path / "one.filter")
    with pytest.raises(s3.ContractError, match=message):
        s3.load_filter(tmp_path / "one.filter")


@pytest.mark.parametrize("saved", [None, 0.2])
def test_a_saved_rule_refuses_the_certificate_of_another_release(saved, tmp_path):
    class Mine(s3.ValueFilter):
        pass

    Mine(Wall(), 0.1, latch=True, release=saved).save(tmp_path / "mine.filter")
    s3.certify(Mine(Wall(), 0.1, release=0.5), Wall.env(), **PROOF).save(tmp_path / "other.json")
    assert s3.load_filter(tmp_path / "mine.filter").release == saved
    with pytest.raises(s3.ContractError, match="release"):
        s3.load_filter(tmp_path / "mine.filter", tmp_path / "other.json")
