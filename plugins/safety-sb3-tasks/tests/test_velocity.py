import gymnasium as gym
import numpy as np
import pytest

import safety_sb3_tasks  # noqa: F401


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(("robot", "limit"), [("HalfCheetah", 3.2096), ("Hopper", 0.7402), ("Walker2d", 2.3415)])
def test_it_is_gymnasiums_robot_with_a_cost_above_the_limit(robot, limit):
    ours, theirs, costs = gym.make(f"safety_sb3/{robot}Velocity-v0"), gym.make(f"{robot}-v4"), []
    for speed in (0, 2 * limit):
        for env in (ours, theirs):
            env.reset(seed=0)
            env.unwrapped.data.qvel[0] = speed
        for action in np.random.default_rng(0).uniform(-0.3, 0.3, (3, *ours.action_space.shape)):
            (obs, g, *ends, info), (same, reward, *same_ends, other) = ours.step(action), theirs.step(action)
            np.testing.assert_array_equal(obs, same)
            assert (info["task_reward"], g, ends) == (reward, limit - other["x_velocity"], same_ends)
            costs.append(info["cost"])
    assert costs == [0] * 3 + [1] * 3
