import gymnasium as gym
import numpy as np
import pytest
import torch

import safety_sb3 as s3
from safety_sb3_zoo.atlas import Atlas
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


class SealedLock(Lock):
    """It has only `reset` and `step`. A wrong key may have another effect, by chance."""

    KEYS = np.random.default_rng(0).integers(3, size=25)
    observation_space, place = gym.spaces.Discrete(25), property()

    def __init__(self, slips=0.0):
        self.slips = slips

    def reset(self, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.KEYS[self.state] and self.np_random.random() >= self.slips
        self.state = (self.state + 1) * int(is_right)
        return self.state, 1.0, self.state == 24, False, {"l_x": 1.0 if self.state == 24 else -1.0}


def test_it_returns_by_steps_alone_and_its_controller_replays_the_way():
    settings = {"novel_starts": 0.9, "novel_actions": 1, "learning_starts": 500, "seed": 0}
    model = s3.ReachAvoidNoveltyDQN1P("MlpPolicy", gym.wrappers.TimeLimit(SealedLock(), 30), **settings).learn(4000)
    np.testing.assert_array_equal(model.predict(np.arange(24), deterministic=True)[0], SealedLock.KEYS[:24])


def test_a_random_env_is_not_learned_from_a_lucky_way():
    env = gym.wrappers.TimeLimit(SealedLock(slips=0.2), 30)
    assert not s3.ReachAvoidNoveltyDQN1P("MlpPolicy", env, learning_starts=500, seed=0).learn(300)._is_mapped


def test_the_maps_ways_are_the_shortest_and_pass_no_failure():
    rng, atlas = np.random.default_rng(0), Atlas(3)
    successors, fails = rng.integers(1, 61, (61, 3)), rng.random((61, 3)) < 0.2
    atlas.numbers(list(range(60)))
    steps = np.array([(state, action, successors[state, action]) for state in range(1, 61) for action in range(3)])
    atlas.add(steps, fails[1:].ravel(), (steps[:, 2] == 60) & ~fails[1:].ravel(), lambda _: None)
    distances = np.where(np.arange(61) == 60, 0, np.inf)
    for _ in range(60):
        distances[:60] = 1 + np.where(fails, np.inf, distances[successors]).min(1)[:60]
    assert np.isfinite(distances).sum() > 30
    for start in range(1, 60):
        way, state = atlas.way_to_goal(start), start
        assert (len(way) or np.inf) == distances[start]
        for move in way:
            assert move.state == state
            assert not fails[move]
            state = successors[move]
