import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

import safety_sb3 as s3

BOX = spaces.Box(-1e3, 1e3, (1,))


def make(kind, size, **kwargs):
    return (s3.TensorReplayBuffer if kind == "tensor" else s3.ReachAvoidReplayBuffer)(size, BOX, BOX, "cpu", **kwargs)


def add(buffer, t, g=1.0, done=False, timeout=False, l=-1.0, **kwargs):
    """Step `t` leads from the observation `t` to `t + 0.5`."""
    infos = [{"TimeLimit.truncated": timeout, "l_x": l}]
    buffer.add(
        np.array([[t]]), np.array([[t + 0.5]]), np.zeros((1, 1)), np.array([g]), np.array([done]), infos, **kwargs
    )


def by_start(batch, column):
    return dict(zip(batch.observations.flatten().tolist(), column.flatten().tolist(), strict=True))


def targets(buffer, gamma, value):
    np.random.seed(0)
    batch = buffer.sample(1000)
    return by_start(batch, buffer.targets(batch, value(batch.next_observations), gamma))


@pytest.mark.parametrize("n_steps", [1, 4])
def test_cumulative_targets_are_sb3s_n_step_returns_also_after_wrapping(kind, n_steps):
    ours = make(kind, 30, mode=s3.CUMULATIVE, n_steps=n_steps)
    stock, rng = NStepReplayBuffer(30, BOX, BOX, "cpu", n_steps=n_steps, gamma=0.9), np.random.default_rng(1)
    for t in range(47):
        reward, done, timeout = rng.normal(), rng.random() < 0.2, rng.random() < 0.5
        for buffer in (ours, stock):
            add(buffer, t, reward, done, done and timeout)
    found, batch = targets(ours, 0.9, torch.sin), stock.sample(1000)
    expected = by_start(batch, batch.rewards + (1 - batch.dones) * batch.discounts * batch.next_observations.sin())
    assert len(expected) == 30
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("gamma", [0.5, 0.9])
def test_reach_avoid_targets_nest_with_the_live_gamma(kind, gamma):
    buffer = make(kind, 10, n_steps=3)
    for t, (g, l) in enumerate([(1.0, -0.6), (0.3, -0.4), (1.0, -0.2), (1.0, -0.1)]):
        add(buffer, t, g, l=l)
    third = (1 - gamma) * -0.2 + gamma * 0.8
    second = (1 - gamma) * -0.4 + gamma * min(0.3, third)
    assert targets(buffer, gamma, lambda obs: 0.8 * (obs == 2.5))[0] == pytest.approx(
        (1 - gamma) * -0.6 + gamma * second
    )


def test_runs_stop_at_time_limits_interruptions_gaps_and_the_newest_step(kind):
    buffer = make(kind, 20, n_steps=3)
    add(buffer, 0)
    add(buffer, 1, done=True, timeout=True)
    add(buffer, 2)
    buffer.interrupt()
    add(buffer, 3)
    add(buffer, 4, usable=np.array([False]))
    for t in range(5, 9):
        add(buffer, t)
    np.random.seed(0)
    batch = buffer.sample(500)
    assert by_start(batch, batch.next_observations) == {0: 1.5, 1: 1.5, 2: 2.5, 3: 3.5, 5: 7.5, 6: 8.5, 7: 8.5, 8: 8.5}
    assert not batch.dones.any()


def test_a_failure_ends_the_fold_though_the_env_runs_on(kind):
    buffer = make(kind, 10, mode=s3.AVOID, n_steps=3)
    for t, g in enumerate([1.0, -0.5, -9.0]):
        add(buffer, t, g)
    assert targets(buffer, 0.9, torch.ones_like)[0] == pytest.approx(0.1 - 0.45)


@pytest.mark.parametrize(("handled", "expected"), [(True, -0.8), (False, 1.0)])
def test_time_limits(kind, handled, expected):
    buffer = make(kind, 10, mode=s3.AVOID, handle_timeout_termination=handled)
    add(buffer, 0, done=True, timeout=True)
    assert targets(buffer, 0.9, lambda obs: -torch.ones_like(obs)) == pytest.approx({0: expected})


def test_envs_are_not_mixed_within_a_run(kind):
    buffer = make(kind, 12, mode=s3.AVOID, n_envs=3, n_steps=2)
    for t in range(7):
        obs = np.array([[0], [100], [200]]) + t
        buffer.add(obs, obs + 1, obs * 0, np.ones(3), np.zeros(3))
    np.random.seed(0)
    batch = buffer.sample(500)
    assert by_start(batch, batch.next_observations) == {
        e + t: e + min(t + 2, 7) for e in (0, 100, 200) for t in range(3, 7)
    }


def test_refusals(kind):
    with pytest.raises(s3.ContractError, match="needs l_x"):
        add(make(kind, 10), 0, l=None)
    with pytest.raises(s3.ContractError, match="optimize_memory_usage"):
        make(kind, 10, optimize_memory_usage=True)
    with pytest.raises(RuntimeError, match="no transition"):
        make(kind, 10).sample(1)
