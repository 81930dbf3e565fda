import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import safety_sb3 as s3


class Cue(s3.TensorVecEnv):
    """The first observation says which way to push in the rest of the episode. A push the other way fails."""

    max_episode_steps = 8

    def __init__(self, n=32):
        super().__init__(n, gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1))

    def reset(self):
        self.time, self.cue = 0, torch.randint(2, (self.num_envs,)) * 2.0 - 1
        return torch.stack([self.cue, 0 * self.cue], 1)

    def step_tensor(self, actions):
        self.time += 1
        ends = torch.full((self.num_envs,), self.time == 8)
        g = self.cue * actions[:, 0] + (2 if self.time == 1 else 0.2)
        obs = self.reset() if self.time == 8 else torch.tensor([0.0, 1.0]).repeat(self.num_envs, 1)
        return obs, g, ends, ends & False, None


EPISODES = np.float32([[[1, 0], [-1, 0]], [[0, 1]] * 2, [[0, 1]] * 2])


@pytest.fixture(scope="module")
def model():
    return s3.SafetyRecurrentPPO1P("MlpLstmPolicy", Cue(), n_steps=8, batch_size=128, n_epochs=2, seed=0).learn(6000)


def test_it_remembers_what_it_no_longer_sees(model, tmp_path):
    model.save(tmp_path / "model")
    loaded, state = s3.load(tmp_path / "model"), None
    for obs in EPISODES:
        actions, state = loaded.predict(obs, state, deterministic=True)
    assert actions[0] > 0.1 > -0.1 > actions[1]
    assert s3.evaluate(loaded, Cue(), 128, 0).safe_rate == 1


def test_a_new_episode_forgets(model):
    first = model.predict(EPISODES[0])[1]
    (again,) = model.predict(EPISODES[0], first, np.array([True, False]))[1]
    np.testing.assert_array_equal(again[0], first[0][0])
    assert not np.allclose(again[1], first[0][1])


def test_its_cell_is_torchs_lstm(model):
    policy, state = model.policy, torch.randn(5, 128)
    obs, (hidden, cell) = torch.randn(5, 2), state[None, :, :64].split(32, 2)
    inputs = torch.cat([obs, state], 1)
    expected = policy.lstm_actor(policy.pi_features_extractor(inputs)[None], (hidden.contiguous(), cell.contiguous()))[
        1
    ]
    torch.testing.assert_close(policy.next_state(inputs)[:, :64], torch.cat(expected, 2)[0])


def test_a_saved_filter_carries_the_state(model, tmp_path):
    s3.ValueFilter(model, 9).save(tmp_path / "cue.filter")
    shield, own_state = s3.load_filter(tmp_path / "cue.filter"), None
    state = shield.initial_state(2)
    for obs in EPISODES:
        decision, state = shield.step(state, obs, np.zeros((2, 1)))
        np.testing.assert_allclose(decision.value, model.value(obs, own_state), atol=1e-5)
        actions, own_state = model.predict(obs, own_state, deterministic=True)
        np.testing.assert_allclose(decision.action, actions, atol=1e-5)


def test_a_refined_filter_carries_the_state_in_python_and_in_onnx(model, tmp_path):
    model.save(tmp_path / "model")
    refined = s3.refine(s3.load(tmp_path / "model"), Cue(256), effort=0.005, improve=False, seed=0)
    s3.export_onnx(shield := s3.ValueFilter(refined, 0), tmp_path / "shield.onnx")
    session, push = onnxruntime.InferenceSession(tmp_path / "shield.onnx"), np.float32([[0.9], [0.9]])
    state, own_state = np.zeros((2, 129), np.float32), None
    for obs in EPISODES:
        feed = {"obs": obs, "action": push, "state": state}
        safe, value, state = session.run(["safe_action", "value", "next_state"], feed)
        np.testing.assert_allclose(safe, shield(obs, push)[0], atol=1e-4)
        np.testing.assert_allclose(value, refined.q_value(obs, push, own_state), atol=1e-4)
        own_state = refined.predict(obs, own_state)[1]
    # The last observations are alike, so only the state tells the two rows apart.
    assert abs(value[0] - value[1]) > 1e-3
