"""An observation entry that never varied in training has untrained weights, so what it reads later must not matter."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.handover import _fit
from safety_sb3.two_stage import Arrival
from tests.toys import CART, batch, quick

STATES = np.random.default_rng(0).uniform(-1, 1, (20, 2))


def cart(constant, unit=1.0):
    space = gym.spaces.Box(-np.inf, np.inf, (3,))
    return gym.wrappers.TransformObservation(gym.make(CART), lambda obs: np.float32([*unit * obs, constant]), space)


def reading(third):
    return np.column_stack([STATES, np.full(len(STATES), third)]).astype(np.float32)


def answers(model, obs):
    controller, obs = model.as_controller(), torch.as_tensor(obs)
    return torch.column_stack([controller.value(obs), controller.control(obs)]).detach().numpy()


@pytest.mark.parametrize("constant", [0.0, 9.81])
@pytest.mark.parametrize("normalizer", ["own", "VecNormalize", "TensorVecNormalize"])
def test_it_is_ignored_by_a_loaded_model_and_by_one_that_starts_from_it(tmp_path, normalizer, constant):
    env = batch("tensor" if normalizer[0] == "T" else "numpy", [cart(constant), cart(constant)])
    wrap = {"VecNormalize": lambda env: VecNormalize(env, norm_reward=False), "own": lambda env: env}
    quick("Safety", "PPO", wrap.get(normalizer, s3.TensorVecNormalize)(env)).learn(64).save(tmp_path / "model")
    model, heir = s3.load(tmp_path / "model"), quick("Safety", "PPO", env)
    s3.warm_start(heir, model)
    for one in (model, heir):
        trained_on = answers(one, reading(constant))
        assert np.ptp(trained_on, axis=0).min() > 0
        np.testing.assert_array_equal(answers(one, reading(constant + 1e-6)), trained_on)
        # The control is the same further off too, but no value is claimed there.
        np.testing.assert_array_equal(answers(one, reading(constant + 0.1)), trained_on * [np.nan, 1])


def test_it_is_ignored_behind_the_users_wrapper_too():
    model = quick("Safety", "PPO", VecNormalize(batch("numpy", [cart(0.0)]), norm_reward=False)).learn(64)
    same, shifted = (s3.evaluate(model, cart(third), 3, seed=0, max_ep_steps=20) for third in (0.0, 0.1))
    assert same.mean_return == shifted.mean_return
    for third, factors in ((1e-4, 1), (0.1, [np.nan, 1])):
        seen = model.get_env().normalize_obs(reading(third))
        given = np.column_stack([model.value(seen), model.predict(seen, deterministic=True)[0]])
        np.testing.assert_allclose(given, answers(model, reading(0.0)) * factors, atol=1e-6)


def test_a_model_with_the_old_gain_keeps_its_tensors_and_exports_safely(tmp_path):
    model = quick("Safety", "SAC", cart(0.0)).learn(32)
    stored = {key.rpartition(".")[2]: value for key, value in model.policy.state_dict().items() if "obs_norm" in key}
    # Certificates hash these, so they are as in the first release.
    assert (list(stored), stored["gain"][2]) == (["mean", "var", "centre", "gain", "_extra_state"], 1e12)
    s3.export_onnx(model, tmp_path / "model.onnx")
    graph = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_equal(*(graph.run(None, {"obs": reading(third)}) for third in (0, 1e-6)))


def test_tiny_units_are_not_taken_for_constants():
    plain, tiny = (quick("Safety", "PPO", cart(0.0, unit)).learn(16) for unit in (1.0, 2.0**-30))
    np.testing.assert_allclose(answers(tiny, reading(0) * 2.0**-30), answers(plain, reading(0)), atol=1e-2)


def test_the_arrival_classifier_ignores_it(monkeypatch):
    monkeypatch.setattr("safety_sb3.handover._UPDATES", 1)
    features = torch.as_tensor(reading(0))
    _fit(arrival := Arrival(gym.spaces.Box(-1, 1, (3,))), features, features[:, 0] > 0)
    assert torch.equal(arrival.score(torch.as_tensor(reading(1e-6))), arrival.score(features))


def test_check_env_mentions_it():
    with pytest.warns(UserWarning, match=r"entries \[2\] of the observation never varied"):
        assert len(s3.check_env(cart(0.0), steps=600)) == 1
