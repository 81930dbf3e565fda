"""What refine fits, against closed forms and graph search."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3.envs import DoubleIntegrator
from safety_sb3.refinement import procedure
from tests.known import Formula, Lottery, brake, known
from tests.toys import Graph, batch, quick, random_graph, winning_states


@dataclass(frozen=True)
class NamedCart(DoubleIntegrator):
    """The margin to the right wall is in millimetres."""

    margin_names = ("left", "right")

    def margins(self, state):
        return self.namespace(state).stack([self.wall + state[..., 0], 1000 * (self.wall - state[..., 0])], -1)

    def g(self, state):
        return self.namespace(state).amin(self.margins(state), -1)


def cart_env(system, n=2048):
    return system.as_tensor_env(n, "cpu", 50)


def starts(system, n=2000):
    return np.float32(system.start(np.random.default_rng(0).random((n, 2))))


def wins(system, model, states, push=0.0):
    alive = np.ones(len(states), bool)
    for _ in range(100):
        control = model.predict(states, deterministic=True)[0][:, 0]
        states = np.float32(system.step(states, control, push * np.sign(states[:, 1])))
        alive &= system.g(states) >= 0
    return alive


@pytest.fixture(scope="module")
def cart():
    system = NamedCart(wall=50.0, max_acceleration=200.0)
    return system, s3.refine(quick("Safety", "PPO", cart_env(system, 4)), cart_env(system), effort=0.25)


def test_an_untrained_learner_gets_the_true_safe_set_and_a_controller_for_it(cart):
    system, model = cart
    states = starts(system)
    truth, claims, won = system.true_value(states) >= 0, model.value(states) >= 0, wins(system, model, states)
    assert won[truth].mean() > 0.98
    assert np.mean(claims != truth) < 0.025
    assert np.mean(~won[claims]) < 0.015
    report = model.refinement
    assert report.is_kept
    assert report.has_new_controller
    assert report.after.success == pytest.approx(truth.mean(), abs=0.04)
    assert report.before.success < 0.2
    assert "new controller" in str(report)


def test_each_margin_has_a_value_in_its_own_units(cart):
    _, model = cart
    # Each cart comes to rest 5 from a wall.
    towards_right, towards_left = model.margin_values(np.float32([[20, 100], [-20, -100]]))
    assert model.margin_names == ("left", "right")
    assert towards_right[1] == pytest.approx(5000, abs=2500)
    assert towards_right[0] > 15
    assert towards_left[0] == pytest.approx(5, abs=2.5)
    assert towards_left[1] > 15_000


def test_q_tells_the_actions_apart_over_the_whole_box(cart):
    system, model = cart
    states = starts(system, 20_000)
    after = [system.true_value(system.step(states, control)) for control in (-200.0, 200.0)]
    states = states[(np.minimum(*after) < 0) & (np.maximum(*after) > 0)]
    controls = np.random.default_rng(1).uniform(-200, 200, (len(states), 1))
    truth = system.true_value(system.step(states, controls[:, 0])) >= 0
    assert 0.3 < truth.mean() < 0.7
    assert np.mean((model.q_value(states, controls) >= 0) == truth) > 0.85


def test_the_value_is_that_of_the_controller_and_not_the_best_one():
    system, weak = DoubleIntegrator(max_acceleration=4.0), DoubleIntegrator(max_acceleration=2.0)
    model = known(cart_env(system, 1), lambda obs: 1 + 0 * obs[:, 0], control=lambda obs: 2 * brake(obs / 2))
    states = starts(system)
    controls = model.predict(states, deterministic=True)[0]
    s3.refine(model, cart_env(system), effort=0.2, improve=False)
    assert not model.refinement.has_new_controller
    assert model.margin_names == ()
    np.testing.assert_array_equal(model.predict(states, deterministic=True)[0], controls)
    assert np.mean((model.value(states) >= 0) != (weak.true_value(states) >= 0)) < 0.025


def test_on_a_game_the_value_is_against_a_new_adversary():
    system = DoubleIntegrator(max_acceleration=4.0, disturbance=2.0)
    model = s3.refine(quick("Safety", "SAC2P", cart_env(system, 4)), cart_env(system), effort=0.25)
    states = starts(system)
    truth = system.true_value(states) >= 0
    assert np.mean((model.value(states) >= 0) != truth) < 0.04
    assert wins(system, model, states, push=2.0)[truth].mean() > 0.96
    near = states[(abs(system.true_value(states)) < 0.1) & (abs(states[:, 0]) < 0.7)]
    assert np.mean(model.predict_disturbance(near)[:, 0] * np.sign(near[:, 1])) > 1.8


@dataclass(frozen=True)
class Docking(DoubleIntegrator):
    """The cart must pass the middle of its track."""

    def l(self, state):  # noqa: E743
        return 0.2 - abs(state[..., 0])


def test_reach_avoid():
    system = Docking(max_acceleration=4.0)
    model = s3.refine(quick("ReachAvoid", "SAC", cart_env(system, 4)), cart_env(system), effort=0.4)
    states = starts(system)
    states = states[system.l(states) < 0]
    # A cart that heads for the middle arrives before it can crash. One that heads away must be able to stop.
    truth = (states.prod(1) < 0) | (system.true_value(states) >= 0)
    assert np.mean((model.value(states) >= 0) != truth) < 0.04


class Numbered(Graph):
    """Observes its state as a category in a dict."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.observations = [{"state": i} for i in range(len(self.g))]
        self.observation_space = spaces.Dict({"state": spaces.Discrete(len(self.g))})


def test_discrete_states_and_actions_against_graph_search(monkeypatch):
    edges, g, l = random_graph(np.random.default_rng(11), 12)
    env = batch("numpy", [Numbered(edges, g, l, actions=spaces.Discrete(2)) for _ in range(32)])
    model = quick("ReachAvoid", "DQN", env, "MultiInputPolicy")
    obs, alive = {"state": np.arange(12)}, g >= 0
    # The controller takes the edge to the higher margin, which is often but not always right.
    worth = torch.tensor(np.minimum(g, l)[edges], dtype=torch.float32)
    model.q_net.q_net = Formula(lambda one_hot: one_hot @ worth)
    taken = edges[np.arange(12), worth.argmax(1)]
    truth = winning_states(np.stack([taken, taken], 1), g, l)
    assert 0 < truth[alive].mean() < 1
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    s3.refine(model, env, "random", effort=0.15, steps=20_000)
    np.testing.assert_array_equal((model.value(obs) >= 0)[alive], truth[alive])
    for action, after in enumerate(edges.T):
        expected = alive[after] & (truth[after] | (l[after] >= 0))
        np.testing.assert_array_equal((model.q_value(obs, action) >= 0)[alive], expected[alive])


@pytest.mark.parametrize(("risk", "edge"), [(0.3, 0.3), (None, 0.05)])
def test_in_a_random_env_the_zero_level_is_where_the_risk_is_reached(risk, edge):
    env = Lottery(lambda x, action: x, 8192)
    model = known(env, lambda obs: 1 + 0 * obs[:, 0])
    s3.refine(model, env, risk=risk, effort=0.15, steps=600_000, improve=False)
    x = torch.linspace(0, 1, 501)[:, None]
    assert np.mean(model.value(x) >= 0) == pytest.approx(edge, abs=0.045)


@dataclass(frozen=True)
class RestingCart(DoubleIntegrator):
    """Starts at rest in the middle, so that its own controller never shows it the safe set's edge."""

    def start(self, uniform):
        return 0.01 * (uniform - 0.5)


def test_with_a_driver_the_value_holds_where_filtered_driving_goes():
    system = RestingCart(max_acceleration=4.0)
    model = known(cart_env(system, 1), lambda obs: 1 + 0 * obs[:, 0], control=lambda obs: 4 * brake(obs / 4))

    def reckless(obs):
        return np.full((len(obs), 1), 4.0)

    s3.refine(model, cart_env(system), reckless, effort=0.35, improve=False)
    shield, states = s3.ValueFilter(model, 0.05), starts(system, 50)
    for _ in range(80):
        states = np.float32(system.step(states, shield(states, reckless(states))[0][:, 0]))
        assert (system.g(states) >= 0).all()
    assert states[:, 0].min() > 0.7
