import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.roads import Roads

SETTINGS = {"gamma": 1.0, "gamma_anneal": False, "failure_penalty": 0, "seed": 0, "batch_size": 64}


def learned(**settings):
    model = s3.SafetyIQN1P("MlpPolicy", Roads(32), policy_kwargs={"net_arch": [32, 32]}, **SETTINGS | settings)
    return model.learn(24_000), model.predict(Roads.OBSERVATIONS, deterministic=True)[0]


def test_the_quantiles_are_calibrated():
    model, roads = learned(dueling=True)
    np.testing.assert_array_equal(roads, 1)
    for level in (0.1, 0.5, 0.9):
        assert Roads.below(model.value(Roads.OBSERVATIONS[0], quantile=level), roads) == pytest.approx(level, abs=0.1)


def test_acting_on_a_low_quantile_takes_the_road_that_never_fails():
    model, roads = learned(act_on_quantile=0.02)
    assert Roads.below(0, roads) == 0
    # Its outcomes lie close together, so a loss that pulls the tails in would show.
    assert Roads.below(model.value(Roads.OBSERVATIONS[0], quantile=0.05), roads) < 0.08


def test_a_certificate_does_not_pass_to_a_controller_that_acts_on_another_level():
    env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 64, discrete=True)
    model, other = (
        s3.SafetyIQN1P("MlpPolicy", env, seed=0, learning_starts=64, act_on_quantile=level) for level in (None, 0.1)
    )
    other.set_parameters(model.learn(640).get_parameters())
    certificate = s3.certify(s3.ValueFilter(model, -9), env, 0.5, seed=0, nominal="random", horizon=1)
    assert s3.ValueFilter(model, certificate=certificate).threshold == -9
    with pytest.raises(s3.ContractError, match="certificate"):
        s3.ValueFilter(other, certificate=certificate)


def test_a_level_outside_0_to_1_is_refused():
    with pytest.raises(s3.ContractError, match="act_on_quantile=5"):
        s3.SafetyIQN1P("MlpPolicy", Roads(2), act_on_quantile=5)


def test_the_default_dtype_changes_nothing():
    def median():
        env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 32, discrete=True)
        model = s3.SafetyIQN1P("MlpPolicy", env, learning_starts=64, seed=0).learn(256)
        assert model._n_updates
        return model.value([0.2, 0.3], quantile=0.5)

    usual = median()
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_allclose(median(), usual, atol=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)
