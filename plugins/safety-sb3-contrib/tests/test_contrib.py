import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

import safety_sb3 as s3
from safety_sb3.testing import check_learner

ALGORITHMS = ["TQC", "QRDQN", "TRPO", "MaskablePPO", "RecurrentPPO", "CrossQ"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("prefix", ["Safety", "ReachAvoid", "Cumulative"])
def test_every_learner_conforms(prefix, algorithm):
    assert issubclass(s3.get_learner(f"{prefix}{algorithm}1P"), getattr(sb3_contrib, algorithm))
    check_learner(f"{prefix}{algorithm}1P")


def test_a_learner_that_no_one_wrote(tmp_path):
    pytest.importorskip("safety_sb3_lipschitz")
    from safety_sb3 import LipschitzReachAvoidTQC1P

    check_learner(LipschitzReachAvoidTQC1P)
    model = LipschitzReachAvoidTQC1P("MlpPolicy", "safety_sb3/Dubins-v0", learning_starts=50).learn(100)
    model.save(tmp_path / "model")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there = pool.submit(LipschitzReachAvoidTQC1P.load, tmp_path / "model").result()
    obs = [0.7, 0, -1, 0]
    assert type(there) is LipschitzReachAvoidTQC1P
    assert there.value(obs, quantile=0.1) == s3.load(tmp_path / "model").value(obs, 0.1) == model.value(obs, 0.1)


class Lottery(s3.TensorVecEnv):
    """A safe first step, and then a margin that is uniform from -0.25 to 0.75."""

    def __init__(self, actions):
        super().__init__(16, gym.spaces.Box(0, 1, (1,)), actions)

    def reset(self):
        self.obs = torch.zeros(16, 1)
        return self.obs

    def step_tensor(self, actions):
        last, self.obs = self.obs[:, 0] == 1, 1 - self.obs
        return self.obs, torch.where(last, torch.rand(16) - 0.25, 0.5), last, last & False, None


@pytest.mark.parametrize(("algorithm", "actions"), [("TQC", gym.spaces.Box(-1, 1)), ("QRDQN", gym.spaces.Discrete(2))])
def test_each_quantile_is_backed_up(algorithm, actions):
    settings = {"gamma": 1.0, "gamma_anneal": False, "failure_penalty": 0, "batch_size": 128, "seed": 0}
    model = s3.get_learner(f"Safety{algorithm}1P")("MlpPolicy", Lottery(actions), **settings).learn(12_000)
    levels = np.array([0.05, 0.5, 0.95])
    for obs, expected in ([1], levels - 0.25), ([0], np.minimum(0.5, levels - 0.25)):
        np.testing.assert_allclose([model.value(obs, quantile=level) for level in levels], expected, atol=0.05)
    assert model.value([0], quantile=0.05) < 0 < model.value([0])
    with pytest.raises(s3.ContractError, match="quantile=5"):
        model.value([0], quantile=5)


class Doors(gym.Env):
    """Two of three doors are locked, and the observation does not tell which. Trying a locked one is a failure."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)
    tried_locked = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open, self.t = self.np_random.integers(3), 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.arange(3) == self.open

    def step(self, action):
        g = 1.0 if action == self.open else -1.0
        self.open, self.t, self.tried_locked = self.np_random.integers(3), self.t + 1, self.tried_locked + (g < 0)
        return np.zeros(1, np.float32), g, g < 0, self.t == 5, {}


class TensorDoors(s3.TensorVecEnv):
    def __init__(self):
        super().__init__(2, Doors.observation_space, Doors.action_space)
        self.masks = torch.zeros(2, 3)

    def reset(self):
        self.masks.copy_(torch.eye(3)[torch.randint(3, (2,))])
        return torch.zeros(2, 1)

    def action_masks(self):
        return self.masks

    def step_tensor(self, actions):
        g = 2 * self.masks[range(2), actions] - 1
        return self.reset(), g, torch.ones(2), torch.zeros(2), None


@pytest.mark.parametrize(
    "make",
    [
        Doors,
        lambda: DummyVecEnv([Doors] * 2),
        lambda: gym.vector.SyncVectorEnv([Doors] * 2),
        TensorDoors,
        lambda: TensorDoors().as_numpy(),
    ],
    ids=["single", "VecEnv", "vector", "tensor", "as_numpy"],
)
def test_masks_hold_in_training_and_in_evaluation(make, tmp_path):
    model = s3.SafetyMaskablePPO1P("MlpPolicy", make(), n_steps=32, seed=0).learn(64)
    assert model.rollout_buffer.rewards.min() == 1
    assert all(
        (batch.action_masks[range(len(batch.actions)), batch.actions.long().flatten()]).all()
        for batch in model.rollout_buffer.get(8)
    )
    model.save(tmp_path / "model")
    assert s3.evaluate(s3.load(tmp_path / "model"), make(), 50, seed=0, early_end="safe").safe_rate == 1
    assert model.predict([0], action_masks=np.array([0, 0, 1]))[0] == 2
    model.learn(64, use_masking=False)
    assert s3.evaluate(model, make(), 50, seed=0, early_end="safe").safe_rate < 0.6


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 0, 0], "allows no action"), ([1, 1], "has 2 entries"), (None, "use_masking=False")]
)
def test_bad_masks(mask, message):
    env = "CartPole-v1" if mask is None else type("Masked", (Doors,), {"action_masks": lambda _: np.array(mask)})()
    with pytest.raises(s3.ContractError, match=message):
        s3.SafetyMaskablePPO1P("MlpPolicy", env).learn(1)
