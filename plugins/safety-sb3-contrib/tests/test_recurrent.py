import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import safety_sb3 as s3


class Cue(s3.TensorVecEnv):
    """The first observation says which way to push at the third step. A push the other way fails."""

    def __init__(self, n=32):
        super().__init__(n, gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1))

    def reset(self):
        self.time, self.cue = 0, torch.randint(2, (self.num_envs,)) * 2.0 - 1
        return torch.stack([self.cue, 0 * self.cue], 1)

    def step_tensor(self, actions):
        self.time += 1
        ends = torch.full((self.num_envs,), self.time == 3)
        g = torch.where(ends, self.cue * actions[:, 0] - 0.1, 1.0)
        obs = self.reset() if self.time == 3 else torch.tensor([0, self.time / 2]).repeat(self.num_envs, 1)
        return obs, g, ends, ends & False, None


EPISODES = np.float32([[[1, 0], [-1, 0]], [[0, 0.5]] * 2, [[0, 1]] * 2])


@pytest.fixture(scope="module")
def model():
    return s3.SafetyRecurrentPPO1P("MlpLstmPolicy", Cue(), n_steps=6, batch_size=96, n_epochs=2, seed=0).learn(8000)


def test_it_remembers_what_it_no_longer_sees(model, tmp_path):
    model.save(tmp_path / "model")
    loaded, state = s3.load(tmp_path / "model"), None
    for obs in EPISODES:
        actions, state = loaded.predict(obs, state, deterministic=True)
    assert actions[0] > 0.1 > -0.1 > actions[1]
    assert s3.evaluate(loaded, Cue(), 128, 0).safe_rate == 1


def test_a_new_episode_forgets(model):
    first, state = model.predict(EPISODES[0], deterministic=True)
    again = model.predict(EPISODES[0], state[::-1].copy(), np.array([True, False]), deterministic=True)[0]
    assert again[0] == first[0]
    assert again[1] != first[1]


def test_its_cell_is_torchs_lstm(model):
    policy, state = model.policy, torch.randn(5, 128)
    obs, (hidden, cell) = torch.randn(5, 2), state[None, :, :64].split(32, 2)
    expected = policy.lstm_actor(obs[None], (hidden.contiguous(), cell.contiguous()))[1]
    torch.testing.assert_close(policy.next_state(torch.cat([obs, state], 1))[:, :64], torch.cat(expected, 2)[0])


def test_a_refined_filter_carries_the_state_in_python_and_in_onnx(model, tmp_path):
    model.save(tmp_path / "model")
    shield = s3.ValueFilter(s3.refine(s3.load(tmp_path / "model"), Cue(256), steps=20_000, improve=False, seed=0))
    s3.export_onnx(shield, tmp_path / "shield.onnx")
    session, push = onnxruntime.InferenceSession(tmp_path / "shield.onnx"), np.float32([[0.9], [0.9]])
    state = np.zeros((2, 129), np.float32)
    for obs in EPISODES:
        safe, intervened = shield(obs, push)
        exported, state = session.run(["safe_action", "next_state"], {"obs": obs, "action": push, "state": state})
        np.testing.assert_allclose(exported, safe, atol=1e-4)
    assert intervened.tolist() == [False, True]
