import numpy as np
import pytest
import torch as th

import safety_sb3 as s3
from safety_sb3.cli.demo import crafts
from safety_sb3.envs.craft import Craft, pd_pilot
from tests.benchmarks.protecting import drive, fly, rocking

START = [1.0, -0.5, 1.0, 0.0, 1.105, -0.805]


def test_a_step_and_its_task_reward_in_both_forms():
    """It arrives at (1.105, -0.505), which is 30 cm from the pad."""
    env = Craft().as_env()
    env.reset(options={"state": START})
    obs, g, _, _, info = env.step([1.0, -1.0])
    assert obs == pytest.approx([1.105, -0.505, 1.1, -0.1, 1.105, -0.805])
    assert info["margins"] == pytest.approx([0.895, 2.505, 3.105, 1.495])
    assert (g, info["task_reward"]) == pytest.approx((0.895, 0.05))
    (batch := s3.with_starts(crafts(1), lambda _rng, _n: np.array([START]))).reset()
    batch.step_tensor(th.tensor([[1.0, -1.0]]))
    assert batch.task_reward.item() == pytest.approx(0.05)


def test_the_pilot_now_and_then_crashes_and_the_benchmark_counts_as_evaluate_does():
    report, (failed, score, _) = s3.evaluate(pd_pilot, crafts(4000), 4000, 0), fly(pd_pilot, 4000, 0)
    assert 0.1 < failed.mean() < 0.25
    assert 1 - report.safe_rate == pytest.approx(failed.mean(), abs=0.03)
    assert report.task_return == pytest.approx(score.mean(), abs=0.2)


def test_the_benchmarks_car_scores_its_arrival_less_its_fuel():
    failed, score, steps = drive(rocking, 20, 0)
    assert 0 < failed.sum() < 20
    # The first step, from rest, burns nothing.
    assert score == pytest.approx(100 * (1 - failed) - 0.1 * (steps - 1))
