import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import safety_sb3 as s3
from safety_sb3_zoo import PrioritizedReplayBuffer
from safety_sb3_zoo.prioritized import SumTree

BOX = gym.spaces.Box(-1, 1)


def ranked(errors, **settings):
    """A buffer whose transitions have had these errors."""
    buffer = PrioritizedReplayBuffer(len(errors), BOX, BOX, "cpu", n_envs=2, mode="safety", **settings)
    for _ in range(len(errors) // 2):
        buffer.add(*[np.zeros(2)] * 5)
    buffer.weigh(torch.tensor(errors)[buffer.draw(len(errors))])
    return buffer


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_the_tree_finds_what_a_running_sum_does(size):
    rng, tree = np.random.default_rng(size), SumTree(size)
    for _ in range(2):
        tree[np.arange(size)] = numbers = rng.random(size) * (np.arange(size) % 3 != 1)
    shares = rng.random(500)
    np.testing.assert_array_equal(tree.find(shares), np.searchsorted(numbers.cumsum(), shares * numbers.sum()))
    assert numbers[tree.find(np.array([0.0, 1.0]))].all()


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_sampling_follows_the_priorities(alpha):
    np.random.seed(0)
    errors = [0.1, 2.0, 0.5, 0.0, 1.0, 4.0]
    buffer, priorities = ranked(errors, alpha=alpha), (np.array(errors) + 1e-3) ** alpha
    counts = np.bincount(np.concatenate([buffer.draw(1) for _ in range(4000)]), minlength=6)
    assert chisquare(counts, 4000 * priorities / priorities.sum()).pvalue > 0.001


def test_the_weights_undo_the_bias():
    np.random.seed(0)
    buffer = ranked([0.1, 2.0, 0.5, 0.2, 1.0, 4.0])
    drawn = buffer.draw(6000)
    np.testing.assert_allclose(np.bincount(drawn, buffer.weigh(torch.ones(6000))), 1000, rtol=0.02)


def test_a_step_that_may_not_be_learned_from_is_never_drawn():
    buffer = ranked([1.0] * 4)
    buffer.add(*[np.zeros(2)] * 5, usable=np.array([True, False]))
    assert set(buffer.draw(100)) == {0, 2, 3}


class RareFailure(s3.TensorVecEnv):
    """One step, whose margin is -1 one time in ten, and otherwise 1."""

    def __init__(self, actions):
        super().__init__(32, BOX, actions)

    def reset(self):
        return torch.zeros(32, 1)

    def step_tensor(self, actions):
        ends = torch.ones(32, dtype=torch.bool)
        return self.reset(), torch.where(torch.rand(32) < 0.1, -1.0, 1.0), ends, ~ends, None


def test_the_weights_reach_the_critic():
    """Rare outcomes have large errors, so without weights they count for too much."""

    def learned(beta):
        buffer = {"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": {"alpha": 1, "beta": beta}}
        settings = {"learning_rate": 0.01, "learning_starts": 1000, "train_freq": 1, "gradient_steps": 2, "seed": 0}
        model = s3.CumulativeSAC1P("MlpPolicy", RareFailure(BOX), policy_kwargs={"net_arch": [16]}, **buffer | settings)
        return model.learn(4000).q_value([0.0], [0.0])

    assert learned(beta=1) == pytest.approx(0.8, abs=0.1)
    assert learned(beta=0) < 0.6


@pytest.mark.parametrize("kind", ["numpy", "tensor"])
@pytest.mark.parametrize("name", ["SafetySAC1P", "SafetySAC2P", "SafetyDQN1P", "SafetyIQN1P", "SafetyDQN2P"])
def test_it_serves_any_off_policy_learner(name, kind, tmp_path):
    options = {"discrete": "SAC" not in name, "disturbance": 0.5 * name.endswith("2P")}
    env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 4, **options)
    settings = {"replay_buffer_class": PrioritizedReplayBuffer, "n_steps": 3, "learning_starts": 40, "batch_size": 16}
    model = s3.get_learner(name)("MlpPolicy", env if kind == "tensor" else env.as_numpy(), **settings).learn(200)
    assert len(set(model.replay_buffer.priorities[np.arange(200)])) > 10
    model.save(tmp_path / "model")
    assert isinstance(s3.load(tmp_path / "model", env).learn(60).replay_buffer, PrioritizedReplayBuffer)


def test_unusable_settings_are_refused():
    with pytest.raises(s3.ContractError, match="alpha=2"):
        PrioritizedReplayBuffer(8, BOX, BOX, alpha=2)
