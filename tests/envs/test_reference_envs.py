import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy.integrate import solve_ivp

import safety_sb3 as s3
from safety_sb3.envs import Air3D, DoubleIntegrator, Dubins
from tests.toys import CAR, CART, PLANES

each_env = pytest.mark.parametrize("env_id", [CART, CAR])
each_form = pytest.mark.parametrize(
    ("env_id", "discrete", "disturbance"),
    [(env_id, *form) for env_id in (CART, CAR, PLANES) for form in [(False, 0), (True, 0), (False, 0.3)]],
)


@each_form
@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_gymnasiums_checker_passes(env_id, discrete, disturbance):
    env = gym.make(env_id, discrete=discrete, disturbance=disturbance)
    check_env(env.unwrapped)
    assert isinstance(env.action_space, gym.spaces.Discrete) == discrete


@each_form
def test_both_forms_take_the_same_steps(env_id, discrete, disturbance):
    keywords = {"discrete": discrete, "disturbance": disturbance, "max_episode_steps": 12, "dt": 0.1}
    batched, single = s3.make_tensor_env(env_id, 1, **keywords), gym.make(env_id, **keywords)
    batched.seed(0)
    single.action_space.seed(0)
    batched.reset()
    done, endings = True, set()
    for _ in range(600):
        if done:
            single.reset(options={"state": batched.state[0].numpy()})
        action = single.action_space.sample()
        obs, g, terminated, truncated, info = single.step(action)
        _, batched_g, done, timeout, l_x = batched.step_tensor(torch.as_tensor(action)[None])
        np.testing.assert_allclose(batched.final_obs[0], obs, atol=1e-4)
        assert batched_g.item() == pytest.approx(g, abs=1e-4)
        assert (done.item(), timeout.item()) == (terminated or truncated, truncated and not terminated)
        assert l_x is None if env_id != CAR else l_x.item() == pytest.approx(info["l_x"], abs=1e-5)
        endings.add((done.item(), timeout.item()))
    assert len(endings) == 3


@pytest.mark.parametrize("system", [DoubleIntegrator(), DoubleIntegrator(wall=3, max_acceleration=0.5, dt=0.02)])
def test_the_closed_form_is_what_full_braking_achieves(system):
    state = system.start(np.random.default_rng(0).random((5000, 2)))
    claimed, lowest = system.true_value(state), system.g(state)
    for _ in range(400):
        state = system.step(state, (-state[:, 1] / system.dt).clip(-system.max_acceleration, system.max_acceleration))
        lowest = np.minimum(lowest, system.g(state))
    np.testing.assert_allclose(claimed, lowest, atol=system.max_acceleration * system.dt**2 / 8 + 1e-9)
    assert 0.55 < np.mean(claimed >= 0) < 0.65


def test_the_closed_form_with_a_disturbance_is_full_braking_against_a_full_push():
    system = DoubleIntegrator(disturbance=0.5)
    state = system.start(np.random.default_rng(0).random((5000, 2)))
    claimed, lowest, direction = system.true_value(state), system.g(state), np.sign(state[:, 1])
    for _ in range(100):
        state = system.step(state, -direction, 0.5 * direction)
        # Once it has stopped, the controller can hold the cart.
        lowest = np.where(state[:, 1] * direction > 0, np.minimum(lowest, system.g(state)), lowest)
    np.testing.assert_allclose(claimed, lowest, atol=1e-3)
    assert (claimed <= DoubleIntegrator().true_value(system.start(np.random.default_rng(0).random((5000, 2))))).all()


def test_air3d_follows_the_relative_equations_of_motion():
    rng, system = np.random.default_rng(0), Air3D()
    for state in system.start(rng.random((10, 3))):
        u, d = rng.uniform(-1, 1, 2)

        def rate(_t, s, u=u, d=d):
            return [5 * np.cos(s[2]) - 5 + u * s[1], 5 * np.sin(s[2]) - u * s[0], d - u]

        exact = solve_ivp(rate, (0, 0.1), state, rtol=1e-10, atol=1e-10).y[:, -1]
        np.testing.assert_allclose(system.step(state, u, d), exact, atol=1e-7)
    assert system.g(np.array([6.0, 8.0, 1.0])) == 5


def test_a_full_turn_of_the_car_is_a_circle_of_the_published_radius():
    system, state = Dubins(), np.array([0.0, -0.5 / 0.833, 0.0])
    for _ in range(100):
        state = system.step(state, np.float64(0.833))
        assert np.hypot(*state[:2]) == pytest.approx(0.5 / 0.833)
    assert state[2] == pytest.approx(100 * 0.05 * 0.833)
    assert (system.g(np.array([0.3, 0.4, 0])), system.l(np.array([0.0, 0.2, 0]))) == pytest.approx((0.5, 0.3))


@each_env
def test_starts_cover_the_state_space_and_have_not_failed(env_id):
    env = s3.make_tensor_env(env_id, 20_000)
    env.seed(0)
    env.reset()
    assert (env.system.g(env.state) >= 0).all()
    counts, _ = np.histogramdd(env.state.numpy(), bins=3)
    assert counts.min() > counts.max() / 3


def test_refusals():
    with pytest.raises(s3.ContractError, match="Did you mean 'safety_sb3/Dubins-v0'"):
        s3.make_tensor_env("Dubins-v0", 1)
    with pytest.raises(s3.ContractError, match="dt=0"):
        gym.make(CART, dt=0)
    with pytest.raises(s3.ContractError, match="The only option is 'state'"):
        gym.make(CART).reset(options={"start": [0, 0]})
