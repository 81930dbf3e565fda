"""Mistakes that new users make around `protect`."""

import pytest

import safety_sb3 as s3
from tests.protection.carts import LIMITS, Cart
from tests.protection.test_protect import eager

BRIEFLY = {"epsilon": 0.3, "confidence": 0.9, "effort": 0.01, "horizon": 3, "budget": 12_000, "seed": 0}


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
