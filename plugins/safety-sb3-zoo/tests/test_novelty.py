import gymnasium as gym
import numpy as np
import pytest
import torch

import safety_sb3 as s3
from safety_sb3_zoo.measures import Distillation, VisitCounts


class Lock(gym.Env):
    """A combination lock: each right key moves one place on, and a wrong one goes back to the start."""

    KEYS = np.random.default_rng(0).integers(3, size=13)
    observation_space, action_space = gym.spaces.Discrete(13), gym.spaces.Discrete(3)
    furthest = state = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.place(0), {}

    def place(self, state):
        self.state = int(state)
        return self.state

    def step(self, action):
        self.state = (self.state + 1) * int(action == self.KEYS[self.state])
        self.furthest = max(self.furthest, self.state)
        return self.state, 1.0, self.state == 12, False, {"l_x": self.state - 11.5}


@pytest.mark.parametrize(("settings", "opens"), [({}, True), ({"novel_actions": 0, "novel_starts": 0}, False)])
def test_novelty_opens_a_lock_that_chance_does_not(settings, opens):
    env = gym.wrappers.TimeLimit(lock := Lock(), 13)
    model = s3.ReachAvoidNoveltyDQN1P("MlpPolicy", env, learning_starts=1500, seed=0, **settings).learn(1500)
    assert (lock.furthest == 12) == opens
    # Nothing was added to a margin.
    np.testing.assert_array_equal(model.replay_buffer.rewards[:1500], 1)


def test_counts_tell_rows_apart():
    counts, rows = VisitCounts(2, None), torch.tensor([[0.0, 1], [1, 0], [2, 2]])
    counts.visit(rows[[0, 0, 0, 1]])
    torch.testing.assert_close(counts(rows), torch.tensor([4.0, 2, 1]).rsqrt())


def test_distillation_finds_unvisited_rows_newer():
    torch.manual_seed(0)
    measure = Distillation(2, torch.device("cpu"))
    for _ in range(200):
        measure.visit(torch.randn(256, 2))
    assert measure(torch.randn(100, 2) + 4).mean() > 3 * measure(torch.randn(100, 2)).mean()


def test_a_bonus_is_for_cumulative_only():
    with pytest.raises(s3.ContractError, match="bonus on a margin"):
        s3.ReachAvoidNoveltyDQN1P("MlpPolicy", Lock(), bonus=0.1)
    targets = []
    for bonus in (0, 2):
        model = s3.CumulativeNoveltyDQN1P("MlpPolicy", Lock(), bonus=bonus, learning_starts=9, seed=0).learn(1)
        targets.append(model.sample_targets(model.replay_buffer, 64))
    added = 2 * model.state_novelty(targets[1].next_observations.float())
    torch.testing.assert_close((targets[1].rewards - targets[0].rewards)[:, 0], added)


def test_starts_are_not_moved_behind_a_wrapper_that_changes_the_observation():
    env = s3.with_noise(gym.make("safety_sb3/DoubleIntegrator-v0"), observation=0.1)
    with pytest.raises(s3.ContractError, match="novel_starts=0"):
        s3.SafetyNoveltySAC1P("MlpPolicy", env, novel_starts=0.5).learn(20)
