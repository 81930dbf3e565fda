"""Mistakes that new users make around `protect`."""

import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3.stepping.episodes import blame_nearest_limit
from tests.protection.carts import LIMITS, Cart
from tests.protection.test_protect import eager

BRIEFLY = {"epsilon": 0.3, "confidence": 0.9, "effort": 0.01, "horizon": 3, "budget": 12_000, "seed": 0}


class Lax(s3.Controller):
    def __init__(self):
        super().__init__(Cart.observation_space, Cart.action_space)

    def control(self, obs):
        return 0 * obs[:, :1]

    def value(self, obs):
        return 9 - obs[:, 0]


def test_the_env_without_its_limits_is_refused_since_its_score_is_no_margin():
    shield = s3.protect(Cart, eager, LIMITS, **BRIEFLY)
    for tool in (s3.evaluate, s3.certify):
        with pytest.raises(s3.ContractError, match=r"limits \('front', 'back'\).*with_margins"):
            tool(shield, Cart(), nominal=eager)
    assert s3.evaluate(shield, s3.with_margins(Cart(), LIMITS), 2, nominal=eager).n_episodes == 2


def test_a_driver_for_one_observation_is_told_that_it_got_a_batch():
    with pytest.raises(TypeError) as caught:
        s3.protect(Cart, lambda obs: [float(obs[0])], LIMITS, **BRIEFLY)
    assert "batch of 8 observations" in caught.value.__notes__[0]


def test_an_env_behind_a_filter_is_refused_since_its_score_is_no_margin():
    def env():
        return s3.with_filter(s3.with_margins(Cart(), LIMITS["front"]), s3.ValueFilter(Lax(), 0.0))

    with pytest.raises(s3.ContractError, match="reward='margin'"):
        s3.protect(env, eager, early_end="safe", **BRIEFLY)


def test_a_crash_at_a_margin_of_zero_is_taught_as_a_failure():
    blame_nearest_limit(margins := np.zeros((2, 1)), np.array([True, False]))
    assert (margins[:, 0] < 0).tolist() == [True, False]
