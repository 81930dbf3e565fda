"""Far outside the training range, nothing is passed."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.toys import CART, batch, quick, reference

FAR = np.float32([[0, 0], [0, 1e6], [-1e3, 0]])


def trained(source):
    if source == "wrapper":
        return quick("Safety", "PPO", VecNormalize(reference("PPO", "numpy", env_id=CART), norm_reward=False)).learn(
            256
        )
    model = quick("Safety", "SAC", s3.make_tensor_env(CART, 16), policy_kwargs={"net_arch": [8]}).learn(256)
    if source == "refined":
        assert s3.refine(model, s3.make_tensor_env(CART, 256), effort=0.02, max_ep_steps=10).refinement.is_kept
    return model


@pytest.mark.parametrize("source", ["learner", "wrapper", "refined"])
def test_a_filter_that_passes_everything_else_refuses_there(source, tmp_path):
    model, proposals = trained(source), np.zeros((3, 1), np.float32)
    shield = s3.ValueFilter(model, -1e9) if source == "wrapper" else s3.BarrierFilter(model, -1e9, kappa=0)
    with pytest.warns(UserWarning, match="far outside the training range"):
        assert shield(FAR, proposals)[1].tolist() == [False, True, True]
    seen = model.get_vec_normalize_env().normalize_obs(FAR) if source == "wrapper" else FAR
    answers = [model.value(seen), *([] if source == "wrapper" else [model.q_value(seen, proposals)])]
    assert np.isnan(answers).tolist() == [[False, True, True]] * len(answers)
    s3.export_onnx(shield, tmp_path / "f.onnx")
    _, value, intervened = onnxruntime.InferenceSession(tmp_path / "f.onnx").run(
        None, {"obs": FAR, "action": proposals}
    )
    assert intervened.tolist() == np.isnan(value).tolist() == [False, True, True]


@pytest.mark.parametrize("name", ["SafetyPPO1P", "SafetySAC2P", "SafetyDQN1P"])
def test_checkpoints_of_the_first_format_are_guarded_too(name):
    model = s3.load(Path(__file__).parents[1] / "data" / "format1" / f"{name}.zip")
    usual = np.float32(model.policy.obs_normalizer.moments()[""]["mean"])
    action = model.predict(usual, deterministic=True)[0]
    with pytest.warns(UserWarning, match="far outside"):
        assert s3.ValueFilter(model, -1e9)([usual, usual + 1e6], [action] * 2)[1].tolist() == [False, True]


def test_a_reading_that_a_wrapper_has_clipped_is_not_valued():
    env = VecNormalize(reference("PPO", "numpy", env_id=CART), norm_reward=False)
    model, far = quick("Safety", "A2C", env), 1e3 * np.vstack([np.eye(2), -np.eye(2)])
    # The clipped reading lies on the range's very edge, so try several roundings.
    for _ in range(8):
        assert np.isnan(model.learn(64).value(env.normalize_obs(far))).all()


def test_a_model_that_has_made_no_update_calls_nothing_safe(family, tmp_path):
    env, obs = reference(family, "tensor", env_id=CART), np.zeros(2)
    model = quick("Safety", family, env, policy_kwargs={"net_arch": [8]})
    model.save(tmp_path / "model")
    proposal = model.predict(obs)[0]
    for one in (model, s3.load(tmp_path / "model")):
        assert np.isnan([one.value(obs), *([one.q_value(obs, proposal)] if hasattr(one, "q_value") else [])]).all()
    with pytest.warns(UserWarning, match="no update yet"):
        assert s3.ValueFilter(model, -9)([obs] * 9, [proposal] * 9)[1].all()
    model.learn(64).save(tmp_path / "model")
    assert np.isfinite([model.value(obs), s3.load(tmp_path / "model").value(obs)]).all()


@pytest.mark.parametrize("way", ["set_parameters", "load_state_dict", "warm_start"])
def test_untrained_weights_in_a_trained_model_call_nothing_safe(way):
    model, fresh = (quick("Safety", "PPO", reference("PPO", "tensor", env_id=CART), seed=seed) for seed in (0, 1))
    held = model.learn(64).as_controller()
    assert held.has_learned
    if way == "load_state_dict":
        model.policy.load_state_dict(fresh.policy.state_dict())
    else:
        s3.warm_start(model, fresh) if way == "warm_start" else model.set_parameters(fresh.get_parameters())
        assert not held.has_learned
    assert np.isnan(model.value(np.zeros(2)))
    assert np.isfinite(model.learn(64).value(np.zeros(2)))
    assert held.has_learned


class Flagged(gym.ObservationWrapper):
    """A third entry, which is 1 at a single step, and a fourth that is always 0."""

    def __init__(self, step):
        super().__init__(gym.make(CART))
        self.observation_space, self.steps_left = gym.spaces.Box(-9, 9, (4,)), step

    def observation(self, obs):
        self.steps_left -= 1
        return np.float32([*obs, self.steps_left == 0, 0])


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: VecNormalize(env, norm_reward=False)], ids=["own", "wrapper"]
)
def test_all_that_training_saw_is_in_range_and_the_entry_outside_is_named(wrap, tmp_path):
    # Once in 512 steps, the flag lies 22 deviations from its mean.
    env = wrap(batch("numpy", [Flagged(step) for step in (40, 0, 0, 0)]))
    quick("Safety", "A2C", env, policy_kwargs={"net_arch": [8]}).learn(512).save(tmp_path / "model")
    shield = s3.ValueFilter(s3.load(tmp_path / "model"), -9)
    assert not shield([[0, 0, 1, 0]] * 9, [[0]] * 9)[1].any()
    for obs, message in [([0, 0, 2, 0], r"Entry 2 of obs .* to 1\."), ([0, 0, 1, 0.1], "Entry 3 of obs")]:
        with pytest.warns(UserWarning, match=message):
            assert shield([obs] * 9, [[0]] * 9)[1].all()
