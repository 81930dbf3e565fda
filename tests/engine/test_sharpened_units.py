from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import safety_sb3 as s3
from safety_sb3.networks.scales import ValueUnits
from safety_sb3.storage.returns import nested_returns
from tests.toys import Script, quick, reference

MARGINS = st.floats(-50, 50, allow_subnormal=False, width=32).filter(lambda x: x == 0 or abs(x) > 1e-20)


@given(st.lists(MARGINS, min_size=2, max_size=8), st.sampled_from([1e-3, 1.0, 1e3]), st.sampled_from([0.0, 0.06, 0.3]))
def test_the_map_keeps_signs_and_order_and_has_an_inverse(values, scale, edge):
    calibration, x = ValueUnits(scale, edge=edge), scale * np.sort(np.float32(values))
    units = calibration.to_network(x)
    np.testing.assert_array_equal(np.sign(units), np.sign(x))
    assert (np.diff(units) >= 0).all()
    np.testing.assert_allclose(calibration.to_env(units), x, rtol=1e-4, atol=1e-6 * scale)
    np.testing.assert_allclose(calibration.to_network(torch.as_tensor(x)), units, rtol=1e-5)


@pytest.mark.parametrize("mode", ["safety", "reach-avoid"])
def test_undiscounted_returns_are_the_same(mode):
    mode, (g, l, v) = s3.get_mode(mode), np.random.default_rng(0).uniform(-0.2, 1, (3, 6, 50))
    steps = g, dict.fromkeys(mode.signals, l - 0.7), np.zeros(g.shape, bool), v, np.ones(g.shape)
    plain, sharpened = (nested_returns(mode, *steps, 1.0, ValueUnits(0.7, edge=edge)) for edge in (None, 0.3))
    np.testing.assert_allclose(sharpened, plain, atol=1e-5)


def test_a_narrow_win_does_not_outweigh_a_narrow_failure(prefix):
    mode = s3.get_mode(s3.get_learner(f"{prefix}PPO1P").mode)
    calibration, g = ValueUnits(1, 0.1, edge=mode.edge), np.array([[0.01, -0.01]])
    ends = nested_returns(mode, g, dict.fromkeys(mode.signals, g), np.ones((1, 2), bool), 0 * g, 0 * g, 1, calibration)
    assert calibration.to_network(ends).sum() < 1e-3


def test_it_is_on_only_where_it_changes_no_limit():
    def edge(prefix="Safety", **kwargs):
        return quick(prefix, "PPO", reference("PPO", "tensor"), **kwargs)._value_units().edge

    assert 0 < edge() == edge(gamma_anneal=False, sharpen_margins=True) < edge("ReachAvoid")
    assert edge(gamma_anneal=False) is edge(failure_penalty=0) is edge(sharpen_margins=False) is None
    assert edge("Cumulative") is edge("LipschitzReachAvoid") is None


def test_a_copy_of_a_mode_with_another_backup_loses_the_edge():
    safety = s3.get_mode("safety")
    assert replace(safety, name="wary", initial_value=0.0).edge == safety.edge
    assert replace(safety, backup=lambda g, *rest: s3.avoid_target(g - 0.2, *rest)).edge is None
    assert replace(safety, backup=s3.cumulative_target, edge=0.2).edge == 0.2


def test_epochs_draw_states_by_their_nearness_to_zero():
    model = quick("Safety", "PPO", Script([1.0] * 16), sharpen_margins=False).learn(16)
    buffer = model.rollout_buffer
    buffer.values[:, 0] = buffer.calibration.scale * np.repeat([0.0, 0.1], 8)
    near = [float((next(buffer.get()).old_values == 0).float().mean()) for _ in range(200)]
    # The weights are 1 / 0.1² and 1 / 0.2².
    assert np.mean(near) == pytest.approx(0.8, abs=0.01)
    buffer.focus_on_boundary = False
    assert sorted(next(buffer.get()).observations[:, 1].tolist()) == list(range(16))


def test_value_lambda_serves_the_returns_and_gae_lambda_the_advantages():
    settings = {"gamma": 1.0, "gamma_anneal": False, "failure_penalty": 0, "n_steps": 4, "batch_size": 4}
    model = quick("Safety", "PPO", Script([1.0, 1.0, 1.0, -1.0]), gae_lambda=0.0, value_lambda=1.0, **settings).learn(4)
    buffer = model.rollout_buffer
    np.testing.assert_allclose(buffer.returns, -1)
    np.testing.assert_allclose((buffer.advantages + buffer.values)[:3], np.minimum(buffer.values[1:], 1), atol=1e-6)
