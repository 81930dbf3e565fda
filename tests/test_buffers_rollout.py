import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

import safety_sb3 as s3
from safety_sb3.networks.scales import ValueUnits

BOX = spaces.Box(-1, 1, (1,))


def filled(mode, kind, g, values, last_value, *, gae_lambda=0.5, ends=(), calibration=None, **columns):
    """One env's rollout, with γ = 0.9. `ends` lists the steps that end an episode."""
    buffer = s3.rollout_buffer_classes(mode)[kind == "tensor"](len(g), BOX, BOX, "cpu", gae_lambda, 0.9)
    buffer.calibration = calibration or ValueUnits()
    for t in range(len(g)):
        extra = {name: np.array([column[t]]) for name, column in columns.items()}
        row = np.full((1, 1), t), np.zeros((1, 1)), np.array([g[t]]), np.array([t - 1 in ends])
        buffer.add(*row, torch.tensor([values[t]]), torch.zeros(1), **extra)
    buffer.compute_returns_and_advantage(torch.tensor([last_value]), np.array([len(g) - 1 in ends]))
    return buffer


def returns(buffer):
    return buffer.returns.flatten().tolist()


@pytest.mark.parametrize("gae_lambda", [0, 0.8, 1])
def test_cumulative_returns_are_sb3s_gae(kind, gae_lambda):
    rng, steps, n = np.random.default_rng(0), 40, 5
    ours = s3.rollout_buffer_classes(s3.CUMULATIVE)[kind == "tensor"](steps, BOX, BOX, "cpu", gae_lambda, 0.9, n)
    stock = RolloutBuffer(steps, BOX, BOX, "cpu", gae_lambda, 0.9, n)
    dones = np.ones(n, bool)
    for _ in range(steps):
        starts, dones = dones, rng.random(n) < 0.2
        timeouts, (rewards, values, final_values) = dones & (rng.random(n) < 0.5), rng.normal(size=(3, n))
        obs, rest = np.zeros((n, 1)), (starts, torch.tensor(values), torch.zeros(n))
        ours.add(obs, obs, rewards, *rest, timeouts=timeouts, timeout_values=final_values)
        stock.add(obs, obs, rewards + 0.9 * timeouts * final_values, *rest)
    for buffer in (ours, stock):
        buffer.compute_returns_and_advantage(torch.arange(n).float(), dones)
    np.testing.assert_allclose(ours.returns, stock.returns, atol=1e-5)
    np.testing.assert_allclose(ours.advantages, stock.advantages, atol=1e-5)


def test_safety_returns_nest(kind):
    buffer = filled(s3.AVOID, kind, g=[1.0, 0.8], values=[0.0, 0.4], last_value=0.2)
    last = 0.08 + 0.9 * 0.2
    assert returns(buffer) == pytest.approx([0.1 + 0.9 * (0.4 + last) / 2, last])
    assert isinstance(buffer.returns, torch.Tensor if kind == "tensor" else np.ndarray)


def test_reach_avoid_returns_keep_a_win_from_before_a_crash(kind):
    buffer = filled(s3.REACH_AVOID, kind, [1.0, 1.0, -1.0], [0.0] * 3, 0.0, gae_lambda=1, l_x=[-0.5, 0.3, -0.2])
    assert returns(buffer) == pytest.approx([-0.05 + 0.9 * 0.3, 0.3, -1])


def test_a_failure_is_an_ending_though_the_env_runs_on(kind):
    buffer = filled(s3.AVOID, kind, [1.0, -0.1, -5.0], [9.0] * 3, 9.0, gae_lambda=1)
    assert returns(buffer)[:2] == pytest.approx([0.1 - 0.09, -0.1])


def test_a_time_limit_bootstraps_inside_the_backup(kind):
    timed_out = {"timeouts": [True, False], "timeout_values": [-1.0, 0.0]}
    assert returns(filled(s3.AVOID, kind, [0.5, 1.0], [0.0, 7.0], 7.0, ends=[0], **timed_out))[0] == pytest.approx(
        -0.85
    )
    assert returns(filled(s3.AVOID, kind, [0.5, 1.0], [0.0, 7.0], 7.0, ends=[0]))[0] == pytest.approx(0.5)


def test_calibration_charges_failures_caps_bootstraps_and_scales_minibatches(kind):
    calibration = ValueUnits(scale=10, failure_cost=0.3, ceiling=0.2)
    buffer = filled(s3.AVOID, kind, [-0.1, 1.0], [0.0, 0.0], 0.9, ends=[0], calibration=calibration)
    assert returns(buffer) == pytest.approx([-0.4, 0.28])
    assert sorted(next(buffer.get()).returns.tolist()) == pytest.approx([-0.04, 0.028])


def test_minibatches_hold_each_usable_step_once(kind):
    buffer = filled(s3.AVOID, kind, [1.0] * 6, [0.0] * 6, 0.0, usable=[True, False, True, True, False, True])
    assert sorted(torch.cat([batch.observations for batch in buffer.get(3)]).flatten().tolist()) == [0, 2, 3, 5]


def test_a_missing_target_margin_is_refused(kind):
    with pytest.raises(s3.ContractError, match="needs l_x"):
        filled(s3.REACH_AVOID, kind, [1.0], [0.0], 0.0)
