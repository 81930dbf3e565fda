import gymnasium as gym
import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3_zoo import behind_filter


def episodes(env, n):
    """The rewards and infos of each, under random actions."""
    env.action_space.seed(0)
    for seed in range(n):
        steps, ended = [], env.reset(seed=seed) is None
        while not ended and len(steps) < 100:
            _, reward, ended, _, info = env.step(env.action_space.sample())
            steps.append(info | {"reward": reward})
        yield steps


def test_the_reward_is_gymnasiums_less_the_penalty():
    pytest.importorskip("safety_sb3_tasks")
    envs = behind_filter(gym.make("safety_sb3/Hopper-v0", spread=0), None, 7), gym.make("Hopper-v5")
    ours, theirs = (next(episodes(env, 1)) for env in envs)
    assert [step["failed"] for step in ours] == [False] * (len(ours) - 1) + [True]
    np.testing.assert_allclose(
        [step["reward"] + 7 * step["failed"] for step in ours], [step["reward"] for step in theirs]
    )


def test_the_recipes_filter_keeps_a_random_hopper_up():
    pytest.importorskip("safety_sb3_tasks")
    played = list(episodes(s3.make_env("hopper-behind-filter"), 3))
    assert [len(steps) for steps in played] == [100] * 3
    assert 0 < np.mean([step["intervened"] for steps in played for step in steps]) < 1


def test_an_env_without_a_task_reward_is_refused():
    with pytest.raises(s3.ContractError, match="with_margins"):
        next(episodes(behind_filter("safety_sb3/DoubleIntegrator-v0", None), 1))
