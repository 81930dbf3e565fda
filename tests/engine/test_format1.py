"""Files that the first release wrote. Every later one must open them, whole, with the same outputs."""

import json
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import safety_sb3 as s3
from tests.toys import quick, reference

DATA = Path(__file__).parents[1] / "data" / "format1"
EXPECTED = json.loads((DATA / "expected.json").read_text())


def outputs(model, obs):
    control = model.predict(obs, deterministic=True)[0]
    found = {"value": model.value(obs), "control": control, "gamma": model.gamma, "steps": model.num_timesteps}
    if hasattr(model, "q_value"):
        found["q_value"] = model.q_value(obs, control * 0)
    if model.n_players == 2:
        found |= {"disturbance": model.predict_disturbance(obs), "board": model.leaderboard.board}
    return {name: np.asarray(value).tolist() for name, value in found.items()}


@pytest.mark.parametrize("name", EXPECTED["models"])
@pytest.mark.parametrize("with_pickle", [False, True])
def test_a_checkpoint_gives_its_outputs_and_resumes(name, with_pickle):
    cls = s3.get_learner(name)
    env = reference(cls.algorithm + "2P" * (cls.n_players == 2), "tensor", max_episode_steps=5)
    model = (cls if with_pickle else s3).load(DATA / name, env, "cpu")
    found = outputs(model, np.float32(EXPECTED["observations"]))
    assert found.keys() == EXPECTED["models"][name].keys()
    for key, expected in EXPECTED["models"][name].items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)
    updates = model._n_updates
    assert model.learn(64, reset_num_timesteps=False)._n_updates > updates > 0


def test_a_replay_buffer_and_a_normaliser():
    env = reference("SAC", "tensor")
    model = s3.load(DATA / "ReachAvoidSAC1P", env, "cpu")
    model.load_replay_buffer(DATA / "replay.pkl")
    assert float(model.replay_buffer.signals["l_x"].sum()) == pytest.approx(EXPECTED["replay_l_x_sum"])
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.n_usable == 136
    wrapper = s3.TensorVecNormalize.load(DATA / "normalizer.npz", env)
    assert wrapper.obs_rms.mean.tolist() == pytest.approx(EXPECTED["normalizer_mean"])


def test_keywords_that_are_newer_than_the_file_stay_off():
    model = s3.SafetyPPO1P.load(DATA / "SafetyPPO1P", reference("PPO", "tensor"))
    assert (model.value_lambda, model.prior_coef, model.focus_on_boundary) == (None, None, None)


@pytest.mark.parametrize("name", ["SafetyPPO1P", "ReachAvoidSAC1P"])
def test_parameters_pass_between_an_old_model_and_a_new_default_one(name):
    env, obs = reference("PPO", "tensor"), np.float32(EXPECTED["observations"])
    old = s3.load(DATA / name, env, "cpu")
    policy = {"net_arch": old.policy.net_arch, "optimizer_class": s3.Soap}
    new = quick(name[:-5], name[-5:-2], reference("PPO", "tensor"), policy_kwargs=policy).learn(64)
    sharpened, values = deepcopy(new.get_parameters()), new.value(obs)
    new.set_parameters(DATA / name)
    np.testing.assert_array_equal(new.value(obs), old.value(obs))
    old.set_parameters(sharpened)
    np.testing.assert_array_equal(old.value(obs), values)
    for model in (old, new):
        assert not np.array_equal(model.value(obs), model.learn(128).value(obs))


@pytest.mark.parametrize("loader", [s3.load, s3.SafetyPPO1P.load])
def test_a_default_checkpoint_names_an_optimiser_that_has_moved(loader):
    folder = DATA.parent / "default1"
    stored = json.loads((folder / "expected.json").read_text())
    model = loader(folder / "SafetyPPO1P", s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 4), "cpu")
    np.testing.assert_allclose(model.value(stored["observations"]), stored["values"]["SafetyPPO1P"], atol=1e-5)
    assert isinstance(model.learn(1).policy.optimizer, s3.Soap)
    assert "safety_sb3.engine.soap" not in sys.modules
