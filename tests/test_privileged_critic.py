import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.questions import as_tensors
from safety_sb3.refinement import procedure
from tests.toys import CART, batch, quick

SPACE = spaces.Dict({key: spaces.Box(-5, 5, (2,)) for key in ("sensed", "true")})
SENSED = {"sensed": np.random.default_rng(0).uniform(-1, 1, (8, 2)).astype(np.float32)}


def cart(**kwargs):
    env = gym.make(CART, max_episode_steps=8, **kwargs)
    return gym.wrappers.TransformObservation(env, lambda obs: {"sensed": obs.round(1), "true": obs}, SPACE)


def learner(family, kind="numpy", **settings):
    envs = [cart(disturbance=0.3 * family.endswith("2P"), discrete=family == "DQN") for _ in range(2)]
    return quick("Safety", family, batch(kind, envs), "MultiInputPolicy", **{"critic_only": ("true",)} | settings)


@pytest.mark.parametrize("family", ["PPO", "SAC", "PPO2P", "SAC2P"])
def test_the_critic_reads_the_keys_and_no_actor_does(family, kind, tmp_path):
    learner(family, kind, history=int(kind == "tensor")).learn(96).save(tmp_path / "model")
    model = s3.load(tmp_path / "model")
    first, second = (SENSED | {"true": sign * SENSED["sensed"]} for sign in (1, -1))
    assert (model.value(first) != model.value(second)).all()
    np.testing.assert_array_equal(*(model.predict(obs, deterministic=True)[0] for obs in (SENSED, second)))
    # The actors themselves, as training calls them.
    windows = [as_tensors(model.as_controller(), obs)[0] for obs in (first, second)]
    np.testing.assert_array_equal(*(model._sample_actions(obs, True).detach() for obs in windows))
    with pytest.raises(s3.ContractError, match="refine"):
        model.value(SENSED)


@pytest.mark.parametrize(("family", "history"), [("PPO", 0), ("SAC2P", 2)])
def test_a_filter_needs_refine_and_then_does_without_the_keys(family, history, tmp_path, monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    model = learner(family, history=history).learn(96)
    for use in (s3.ValueFilter, s3.BarrierFilter, lambda model: s3.export_onnx(model, tmp_path / "no.onnx")):
        with pytest.raises(s3.ContractError, match=r"\['true'\].*refine"):
            use(model)
    env = batch("numpy", [cart(disturbance=0.3 * family.endswith("2P")) for _ in range(32)])
    assert s3.evaluate(model, env, 8).n_episodes == 8
    s3.refine(model, env, "random", effort=0.01).save(tmp_path / "refined")
    shield = s3.BarrierFilter(s3.load(tmp_path / "refined"), 0)
    np.testing.assert_array_equal(model.value(SENSED), model.value(SENSED | {"true": np.ones((8, 2))}))
    assert s3.evaluate(shield, env, 8, nominal="hostile").intervention_rate >= 0
    s3.export_onnx(shield, tmp_path / "shield.onnx")
    inputs = [one.name for one in onnxruntime.InferenceSession(tmp_path / "shield.onnx").get_inputs()]
    assert inputs == ["obs.sensed", "action", "state"][: 2 + bool(history)]
    following = s3.ValueFilter(model, 0)
    assert following(SENSED, np.zeros((8, 1)))[0].shape == (8, 1)
    with pytest.warns(UserWarning, match="discards"):
        model.learn(32)
    with pytest.raises(s3.ContractError, match="refine"):
        following(SENSED, np.zeros((8, 1)))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("DQN", {}, "PPO or SAC"),
        ("SAC", {"critic_only": ["ture"]}, "Did you mean 'true'"),
        ("PPO", {"critic_only": ["true", "sensed"]}, "nothing to see"),
        ("PPO", {"policy_kwargs": {"share_features_extractor": True}}, "extractor for each"),
    ],
)
def test_refusals(family, settings, message):
    with pytest.raises(s3.ContractError, match=message):
        learner(family, **settings)
