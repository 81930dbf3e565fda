import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy.integrate import solve_ivp

import safety_sb3 as s3
from safety_sb3.envs import Bicycle5D

BICYCLE = "safety_sb3/Bicycle5D-v0"


def layouts(n, **parameters):
    return Bicycle5D(**parameters).start(np.random.default_rng(0).random((n, Bicycle5D.state_dim)))


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("disturbance", [0, True])
def test_both_forms_agree_and_pass_gymnasiums_checker(disturbance):
    single, batched = (
        gym.make(BICYCLE, disturbance=disturbance),
        s3.make_tensor_env(BICYCLE, 1, disturbance=disturbance),
    )
    check_env(single.unwrapped)
    np.testing.assert_allclose(single.action_space.high, [2, 2, *[0.05, 0.05, 0.3, 0.2, 0.2] * disturbance])
    assert batched.ctrl_action_dim == (2 if disturbance else None)
    single.action_space.seed(0)
    batched.seed(0)
    batched.reset()
    for _ in range(100):
        single.reset(options={"state": batched.state[0].numpy()})
        obs, g, _, _, info = single.step(action := single.action_space.sample())
        _, other_g, _, _, l = batched.step_tensor(torch.as_tensor(action)[None])
        np.testing.assert_allclose([*batched.final_obs[0], *other_g, *l], [*obs, g, info["l_x"]], atol=1e-4)


def test_a_step_follows_the_bicycles_equations():
    state, control, push = layouts(1)[0], np.array([1.0, -1.5]), np.array([0.05, -0.02, 0.3, 0.1, -0.2])
    state[2:5] = 1.2, 0.7, 0.2

    def slope(_, s):
        return np.array([s[2] * np.cos(s[3]), s[2] * np.sin(s[3]), 1, s[2] * np.tan(s[4]) / 0.257, -1.5]) + push

    exact = solve_ivp(slope, (0, 0.05), state[:5], rtol=1e-11, atol=1e-11).y[:, -1]
    np.testing.assert_allclose(Bicycle5D().step(state, control, push), [*exact, *state[5:]], atol=2e-6)


@pytest.mark.parametrize(("control", "limits"), [((2, 2), (2, 0.35)), ((-2, -2), (0, -0.35))])
def test_speed_and_steering_stop_at_their_limits(control, limits):
    state = layouts(1)[0]
    for _ in range(30):
        state = Bicycle5D().step(state, np.array(control))
    assert (state[2], state[4]) == limits
    assert state[2] > 0 or not state[:2].any()


def test_g_is_the_distance_of_the_footprints_outline():
    states, t = layouts(200), np.linspace(-1, 1, 400)
    states[:, :2] = states[:, 5:7] * np.random.default_rng(1).random((200, 1))
    outline = np.concatenate(
        [0.21 * t + side * 0.095j for side in (-1, 1)] + [side * 0.21 + 0.095j * t for side in (-1, 1)]
    )
    points = (states[:, :2] @ [1, 1j])[:, None] + np.exp(1j * states[:, 3:4]) * outline
    obstacles = states[:, 7:].reshape(200, 3, 3)
    expected = (np.abs(points[:, None] - (obstacles[..., :2] @ [1, 1j])[..., None]).min(2) - obstacles[..., 2]).min(1)
    g = Bicycle5D().g(states)
    np.testing.assert_allclose(g[g > 0], expected[g > 0], atol=1e-3)
    assert 10 < (g < 0).sum() == (expected < 0).sum()


def test_starts_stand_clear_and_goals_are_free():
    states = layouts(5000)
    assert not states[:, [2, 4]].any()
    assert 0.5 <= Bicycle5D().g(states).min() < 0.55
    assert Bicycle5D().g(layouts(5000, clearance=0)).min() >= 0
    obstacles = states[:, 7:].reshape(-1, 3, 3)
    assert (np.linalg.norm(obstacles[..., :2] - states[:, None, 5:7], axis=2) >= obstacles[..., 2] + 0.4).all()


def test_the_observation_moves_with_the_car():
    states, points = layouts(20, start_speed=2), [0, 5, 7, 10, 13]
    moved = states.copy()
    turned = (states[:, points] + 1j * states[:, np.add(points, 1)]) * np.exp(0.8j) + (3 - 2j)
    moved[:, points], moved[:, np.add(points, 1)], moved[:, 3] = turned.real, turned.imag, states[:, 3] + 0.8
    first, second = (np.delete(Bicycle5D().observe(one), [2, 3], axis=1) for one in (states, moved))
    np.testing.assert_allclose(first, second, atol=1e-9)


def test_it_renders_where_the_car_is():
    env = gym.make(BICYCLE, render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render()
    for _ in range(10):
        env.step([2, 0])
    assert (before.shape, before.dtype) == ((480, 480, 3), np.uint8)
    assert (env.render() != before).any()
