"""The test that stops early, against coins of a known bias."""

import math

import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3.verify.thresholds import Goal, proof_in_sequence


def episodes_taken(rate, rng, epsilon=0.05, risk=0.1):
    def play(n, _threshold):
        for _ in range(0, n, 4):
            yield np.zeros(4), rng.random((4, 1)) < rate

    try:
        return proof_in_sequence(0.0, play, Goal(epsilon, risk, 4000)).n_certified
    except s3.CertificationError:
        return None


def test_a_rate_at_epsilon_is_certified_no_more_often_than_the_risk():
    rng = np.random.default_rng(0)
    # 10% of 1,000 are allowed, and chance adds up to three deviations.
    assert 20 < sum(episodes_taken(0.05, rng) is not None for _ in range(1000)) < 128


@pytest.mark.parametrize("rate", [0, 0.002])
def test_a_good_filter_takes_less_than_twice_the_floor(rate):
    rng, floor = np.random.default_rng(0), math.log(1000) / 0.01
    assert floor < np.median([episodes_taken(rate, rng, 0.01, 0.001) or np.inf for _ in range(21)]) < 2 * floor
