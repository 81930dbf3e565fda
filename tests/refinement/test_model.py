"""A refined model is a model like any other, and refine leaves the rest as it was."""

import copy
import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.refinement import procedure
from tests.known import perfect_cart
from tests.toys import CART, quick, reference

TINY = {"effort": 0.02, "max_ep_steps": 10}
OBS = np.random.default_rng(0).uniform(-1, 1, (16, 2)).astype(np.float32)


def cart(algorithm="SAC", kind="tensor", n=256):
    return reference(algorithm, kind, n, CART)


def answers(model, obs=OBS):
    control = model.predict(obs, deterministic=True)[0]
    more = [model.predict_disturbance(obs)] if model.n_players == 2 else []
    return np.column_stack([control, model.value(obs), model.q_value(obs, control * 0), *more])


@pytest.fixture(scope="module")
def refined():
    model = s3.refine(quick("Safety", "PPO2P", cart("PPO2P", n=4)), cart("PPO2P"), **TINY)
    assert model.refinement.is_kept
    assert model.refinement.has_new_controller
    return model


def reloaded(model, folder, env=None):
    model.save(folder / "model")
    return s3.load(folder / "model", env)


def test_it_saves_in_a_format_that_the_first_release_refuses(refined, tmp_path):
    loaded = reloaded(refined, tmp_path)
    for twin in (loaded, type(refined).load(tmp_path / "model")):
        np.testing.assert_array_equal(answers(twin), answers(refined))
        assert twin.as_controller().fingerprint() == refined.as_controller().fingerprint()
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert json.loads(archive.read("safety_sb3.json"))["format_version"] == 3


def test_a_fit_that_asks_for_more_than_its_weights_is_refused(refined, tmp_path):
    parameters = copy.deepcopy(refined.get_parameters())
    parameters["refined"]["design"]["n_pieces"] = 10**6
    with pytest.raises(s3.ContractError, match="twice its stored weights"):
        reloaded(refined, tmp_path).set_parameters(parameters)


def test_its_controller_and_a_snapshot_answer_as_it_does(refined):
    obs, expected = torch.tensor(OBS), answers(refined)
    for controller in (refined.as_controller(), refined.as_controller().snapshot()):
        found = [controller.control(obs)[:, 0], controller.value(obs), controller.q(obs, torch.zeros(16, 1))]
        np.testing.assert_allclose(torch.stack(found, 1).detach(), expected[:, :3], atol=1e-6)
    assert refined.predict(OBS[0])[0].shape == (1,)
    assert refined.value(OBS[0]).shape == ()


def test_its_filter_exports(refined, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    s3.export_onnx(s3.ValueFilter(refined, 0), tmp_path / "filter.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "filter.onnx")
    _, value, _ = session.run(None, {"obs": OBS, "action": np.zeros((16, 1), np.float32)})
    np.testing.assert_allclose(value, answers(refined)[:, 2], atol=1e-4)


def test_learning_on_discards_the_fit_and_a_filter_notices(refined, tmp_path):
    model = reloaded(refined, tmp_path, cart("PPO2P", n=4))
    controller, parameters = model.as_controller(), copy.deepcopy(model.get_parameters())
    with pytest.warns(UserWarning, match="learn discards what refine fitted"):
        model.learn(64)
    assert "refined" not in model.get_parameters()
    assert not hasattr(model, "q_value")
    assert controller.fingerprint() != refined.as_controller().fingerprint()
    model.set_parameters(parameters)
    np.testing.assert_array_equal(answers(model), answers(refined))


def test_a_certificate_does_not_pass_to_the_refined_model(monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    model = quick("Safety", "SAC", cart(n=4))
    certificate = s3.certify(model, cart(), 0.5, horizon=1)
    shield = s3.ValueFilter(model, certificate=certificate)
    s3.refine(model, cart(), improve=False, **TINY)
    with pytest.raises(s3.ContractError, match="weights"):
        shield(OBS, np.zeros((16, 1)))


def test_the_seed_decides_and_the_callers_generators_are_left_alone():
    results = []
    for seed, noise in ((0, 1), (0, 2), (1, 1)):
        model = quick("Safety", "PPO", cart(n=4))
        torch.manual_seed(noise), np.random.seed(noise)
        before = torch.get_rng_state(), np.random.get_state()[1].copy()
        with torch.inference_mode(noise == 2):
            results.append(answers(s3.refine(model, cart(), seed=seed, improve=False, **TINY)))
        assert torch.equal(before[0], torch.get_rng_state())
        assert (before[1] == np.random.get_state()[1]).all()
    assert (results[0] == results[1]).all()
    assert (results[0] != results[2]).any()


def test_when_it_does_not_help_it_says_so_and_changes_nothing():
    model = perfect_cart(with_q=True)
    before = answers(model)
    with pytest.warns(UserWarning, match="refine did not help"):
        s3.refine(model, cart(n=2048), effort=0.001, improve=False)
    assert not model.refinement.is_kept
    assert model.refinement.before.false_unsafe < 0.01
    np.testing.assert_array_equal(answers(model), before)


def test_refining_again_keeps_the_controller_of_the_first_time(refined, tmp_path, monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    model = reloaded(refined, tmp_path)
    s3.refine(model, cart("PPO2P"), seed=1, improve=False, **TINY)
    np.testing.assert_array_equal(answers(model)[:, 0], answers(refined)[:, 0])
    assert (answers(model)[:, 1] != answers(refined)[:, 1]).all()


@pytest.mark.parametrize("name", ["ReachAvoidPPO2P", "SafetyDQN1P"])
def test_a_model_of_the_first_release_on_a_gymnasium_env(name, monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    model = s3.load(Path(__file__).parents[1] / "data" / "format1" / name)
    env = reference(model.algorithm + "2P" * (model.n_players - 1), "numpy", 8, max_episode_steps=10)
    s3.refine(model, env, effort=0.01, steps=2000, improve=False)
    assert np.isfinite(answers(model, env.reset())).all()
    assert "refined" in model.get_parameters()


def test_behind_a_users_normaliser_its_controller_still_takes_the_envs_units(monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    env = VecNormalize(cart(kind="numpy", n=8), norm_reward=False)
    model = quick("Safety", "PPO", env).learn(256)
    s3.refine(model, cart(), "random", improve=False, **TINY)
    expected = model.value(env.normalize_obs(OBS))
    np.testing.assert_allclose(model.as_controller().value(torch.tensor(OBS)), expected, atol=1e-4)


def test_refusals():
    model = quick("Safety", "PPO", cart(n=4))
    pictures = gym.wrappers.TransformObservation(
        gym.make(CART), lambda _: np.zeros((3, 8, 8), np.uint8), spaces.Box(0, 255, (3, 8, 8), np.uint8)
    )
    for arguments, keywords, message in [
        ((quick("Cumulative", "PPO", cart(n=4)), cart()), {}, "sum of rewards"),
        ((model.as_controller(), cart()), {}, "needs a safety_sb3 learner"),
        ((quick("Safety", "PPO", pictures), pictures), {}, "not for images"),
        ((model, cart("SAC2P")), {}, "as it was built for training"),
        ((model, cart(), "reckless"), {}, "not a controller"),
        ((model, cart()), {"risk": 1}, "no probability"),
        ((model, cart()), {"effort": 0}, "positive number"),
        ((model, cart()), {"steps": -1}, "whole number"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            s3.refine(*arguments, **keywords)
    assert not hasattr(model, "q_value")


def test_a_width_replaces_all_networks_is_stored_and_lasts(refined, tmp_path):
    def widths(model):
        fit = model._refined
        assert fit.acts_for(0) and fit.acts_for(1)  # noqa: PT018
        return {module.out_features for name, module in fit.named_modules() if name.endswith("first")}

    small = s3.refine(reloaded(refined, tmp_path), cart("PPO2P"), width=8, improve=False, **TINY)
    loaded = reloaded(small, tmp_path)
    np.testing.assert_array_equal(answers(loaded), answers(small))
    assert widths(loaded) == widths(s3.refine(small, cart("PPO2P"), improve=False, **TINY)) == {8}
