"""The rollout filter's plans, on a cart whose stopping distance is known."""

import numpy as np
import pytest
import torch

import safety_sb3 as s3


class Brakes(s3.Controller):
    """It values only a cart that is nearly at rest."""

    def __init__(self):
        super().__init__(*s3.envs.DoubleIntegrator().spaces(False))

    def control(self, obs):
        return (-20 * obs[:, 1:]).clamp(-1, 1)

    def value(self, obs):
        return 0.55 - obs[:, 1].abs()


class Cart:
    def __init__(self):
        self._rows = []

    def __call__(self, obs, action):
        self._rows.append(len(obs))
        after = s3.envs.DoubleIntegrator().step(obs, action[:, 0])
        return after, 1 - abs(after[:, 0])

    def used(self):
        n, self._rows = sum(self._rows), []
        return n


def throttle(obs):
    return np.clip(1.2 - obs[:, :1], -1, 1)


def looking(cart, horizon=50, **settings):
    return s3.RolloutFilter(Brakes(), cart, horizon, 0.5, clearance=0.02, **settings)


@pytest.mark.parametrize(("commit", "fewest"), [(3, 3), (4, 1), (8, 2)])
def test_a_commitment_passes_exactly_what_can_still_stop_after_its_fewest_steps(commit, fewest):
    obs = np.random.default_rng(0).uniform([-0.5, 0], [1, 1.2], (400, 2))
    # So long at full throttle, and then the stopping distance.
    t = 0.05 * fewest
    room = 0.98 - (obs[:, 0] + t * obs[:, 1] + t**2 / 2 + (obs[:, 1] + t) ** 2 / 2)
    for settings in ({}, {"stop_early": True}, {"driver": lambda obs: np.ones((len(obs), 1))}):
        intervened = looking(Cart(), commit=commit, **settings)(obs, np.ones((400, 1)))[1]
        np.testing.assert_array_equal(intervened[abs(room) > 0.005], room[abs(room) > 0.005] < 0)


def test_a_shorter_commitment_vouches_for_its_own_steps_alone():
    shield, obs, seen = looking(cart := Cart(), commit=8), np.array([[0.7, 0.5]]), []
    for _ in range(3):
        action, intervened = shield(obs, [[1.0]])
        seen.append((intervened[0], cart.used() > 0))
        obs = Cart()(obs, action)[0]
    assert seen == [(False, True), (False, False), (True, True)]


def test_steps_that_were_foreseen_are_not_simulated_again():
    shield, obs, used = looking(cart := Cart(), commit=4, driver=throttle), np.array([[0.3, -0.4]]), []
    for _ in range(9):
        action, intervened = shield(obs, throttle(obs))
        assert not intervened
        used.append(cart.used())
        obs = Cart()(obs, action)[0]
    assert used == [50, 0, 0, 0, 50, 0, 0, 0, 50]
    # A shove, another proposal and a new episode each call for a new one.
    for change in (lambda obs: (obs + 0.01, throttle(obs)), lambda obs: (obs, throttle(obs) - 0.1)):
        shield(*change(obs))
        assert cart.used() == 50
    shield.reset([True])
    shield(obs := Cart()(obs, throttle(obs) - 0.1)[0], throttle(obs))
    assert cart.used() == 50


def test_after_a_refusal_the_fallback_has_half_of_a_commitment():
    shield, seen = looking(cart := Cart(), commit=6), []
    for obs in ([0.9, 0.5], *[[0.0, 0.0]] * 3):
        seen.append((*shield(obs, [1.0]), cart.used() > 0))
    assert seen == [(-1, True, True), (0, True, False), (0, True, False), (1, False, True)]


def test_a_review_of_its_own_episode_finds_nothing_against_the_steps_that_passed():
    shield, path = looking(Cart(), commit=6, stop_early=True), [np.array([0.6, 0.0])]
    while not shield(path[-1], [1.0])[1]:
        path.append(Cart()(path[-1][None], np.ones((1, 1)))[0][0])
    assert s3.review(shield, np.array(path), np.ones((len(path), 1))).intervened.tolist() == [False] * 12 + [True]


def test_stopping_early_simulates_until_the_cart_is_at_rest():
    # After 0.2 s of throttle it needs four steps to stop, and is looked at after five.
    looking(cart := Cart(), commit=4, stop_early=True)([0.0, 0.0], [1.0])
    assert cart.used() == 4 + 5


def test_noise_does_not_widen_what_a_plan_lets_the_driver_do():
    shield = looking(cart := Cart(), commit=4, driver=lambda obs: -np.sign(obs[:, 1:] + 0.05), noise=[0, 0.01])
    for proposal, is_simulated in ((-1.0, False), (1.0, True)):
        shield.reset()
        obs = Cart()(np.zeros((1, 2)), shield([[0.0, 0.0]], [[-1.0]])[0])[0] + [0, 0.001]
        cart.used()
        shield(obs, [[proposal]])
        assert (cart.used() > 0) == is_simulated


@pytest.mark.parametrize(("proposal", "error"), [(-1.0, 0), (np.nan, 0), (-1.0, 1e-3)])
def test_it_finishes_its_plan_where_the_fallback_would_fail(proposal, error):
    def gap(obs, action):
        """Between 0.02 and 0.1, only a cart that is speeding up gets across."""
        after = Cart()(obs, action)[0]
        return after, np.where((abs(after[:, 0] - 0.06) < 0.04) & (action[:, 0] < 0.5), -1, 1 - abs(after[:, 0]))

    shield, obs = looking(gap, 26, commit=6), np.array([[0.0, 0.5]])
    state = shield.initial_state()
    for step in range(8):
        kept = state.plan.clone()
        decision, after = shield.step(state, obs, [[proposal if step else 1.0]])
        torch.testing.assert_close(state.plan, kept, equal_nan=True)
        (obs, g), state = gap(obs, decision.action), after
        obs[0, 1] += error
        assert g > 0
        assert step != 1 or (decision.intervened, decision.action) == (True, 1)


def test_a_driver_that_does_not_keep_to_the_forecast_is_still_stopped():
    rng = np.random.default_rng(1)
    shield = looking(Cart(), commit=6, driver=lambda obs: -obs[:, 1:], stop_early=True)
    obs, furthest = np.column_stack([rng.uniform(0.3, 0.8, 30), np.zeros(30)]), 0
    for _ in range(50):
        obs = Cart()(obs, shield(obs, np.where(rng.random((30, 1)) < 0.8, 1.0, -obs[:, 1:]))[0])[0]
        furthest = np.maximum(furthest, obs[:, 0])
    assert 0.9 < furthest.min() < furthest.max() < 0.981


def test_playing_the_noise_keeps_room_in_proportion_to_it():
    obs = np.column_stack([np.linspace(0.5, 0.95, 901), np.full(901, 0.5)])
    blind, some, more = (
        obs[~looking(Cart(), 20, stop_early=True, noise=noise)(obs, np.ones((901, 1)))[1], 0].max()
        for noise in (None, [0.002, 0], [0.006, 0])
    )
    assert blind == pytest.approx(0.98 - 0.02625 - 0.55**2 / 2, abs=0.002)
    # The errors of the twelve steps to the stop add up as a random walk.
    assert 0.5 < (blind - some) / (0.002 * 12**0.5) < 3
    assert blind - more == pytest.approx(3 * (blind - some), rel=0.3)


def test_it_is_certified_and_saved_with_its_settings_and_its_driver(tmp_path):
    settings, cart = {"commit": 3, "noise": 1e-3, "stop_early": True}, Cart().__call__
    env, proof = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 1024), {"epsilon": 0.9, "confidence": 0.5}
    shield = looking(cart, 8, driver=throttle, **settings)
    certificate = s3.certify(shield, env, nominal=throttle, n_episodes=1024, horizon=2, seed=0, **proof)
    s3.RolloutFilter(Brakes(), cart, driver=throttle, certificate=certificate).save(tmp_path / "cart.filter")
    loaded = s3.load_filter(tmp_path / "cart.filter", dynamics=cart, driver=throttle)
    assert (loaded.commit, loaded.noise, loaded.stop_early) == (3, [1e-3, 1e-3], True)
    for attempt, message in [
        (lambda: s3.load_filter(tmp_path / "cart.filter", dynamics=cart), "the same driver="),
        (lambda: s3.load_filter(tmp_path / "cart.filter", dynamics=cart, driver=lambda obs: obs[:, :1]), "otherwise"),
        (lambda: s3.RolloutFilter(Brakes(), cart, certificate=certificate), "driver"),
        (lambda: s3.RolloutFilter(Brakes(), cart, driver=throttle, commit=2, certificate=certificate), "commit"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            attempt()


def test_what_cannot_be_planned_is_refused():
    class Integrator:
        __call__ = reset = throttle

    for settings, message in [
        ({"commit": 51}, "at most the horizon"),
        ({"driver": throttle}, "above 1"),
        ({"commit": 2, "driver": Integrator()}, "no memory"),
        ({"commit": 2, "latch": True}, "latch"),
        ({"noise": [1, 2, 3]}, "each of the 2"),
        ({"noise": -1}, ">= 0"),
    ]:
        with pytest.raises(s3.ContractError, match=message):
            looking(Cart(), **settings)
