import numpy as np
import pytest
from gymnasium import spaces

import safety_sb3 as s3
from tests.known import perfect_cart
from tests.toys import random_graph, winning_states

RNG = np.random.default_rng(0)
CART_GRID = s3.Grid([-1.1, -2.3], [1.1, 2.3], (111, 93))


def dynamics(system):
    return lambda states, *inputs: system.step(states, *(column[:, 0] for column in inputs))


@pytest.mark.parametrize("push", [0, 0.5])
def test_the_double_integrator_matches_its_closed_form(push):
    system = s3.envs.DoubleIntegrator(disturbance=push)
    players = {"disturbances": [-push, push]} if push else {}
    solution = s3.solve_grid(CART_GRID, dynamics(system), system.g, [-1, 0, 1], horizon=100, **players)
    states = system.start(RNG.random((5000, 2)))
    assert s3.compare(solution, system.true_value, states).agreement > 0.99
    states = states[system.true_value(states) > 0.03][:200]
    fast = np.array([[0.4, 0.7], [-0.4, -0.7]])
    assert solution.control(fast).tolist() == [[-1], [1]]
    if push:
        assert solution.disturbance(fast).tolist() == [[push], [-push]]
    for _ in range(60):
        control = solution.control(states)
        states = dynamics(system)(states, control, *([solution.disturbance(states, control)] if push else []))
        assert (system.g(states) >= 0).all()


@pytest.mark.parametrize("mode", ["safety", "reach-avoid", "lipschitz-reach-avoid"])
@pytest.mark.parametrize("seed", range(5))
def test_a_graph_matches_search(mode, seed):
    edges, g, l = random_graph(np.random.default_rng(seed), 30)

    def at(table):
        return lambda states: table[states[:, 0].astype(int)]

    solution = s3.solve_grid(
        s3.Grid(0, 29, 30),
        lambda states, controls: np.take_along_axis(at(edges)(states), controls, axis=1),
        at(g),
        spaces.Discrete(2),
        l=at(l),
        mode=mode,
    )
    assert solution.converged
    np.testing.assert_array_equal(solution.values > 0, winning_states(edges, g, None if mode == "safety" else l))


def test_the_cumulative_mode_sums_and_a_failure_is_never_forgiven():
    grid, stay = s3.Grid(0, 1, 3), lambda states, _: states
    solution = s3.solve_grid(grid, stay, lambda s: s[:, 0] - 0.5, [0], mode="cumulative", gamma=0.9, tolerance=1e-7)
    np.testing.assert_allclose(solution.values, [-5, 0, 5], atol=1e-4)
    summing = s3.Mode("summing", "Summing", s3.cumulative_target)
    solution = s3.solve_grid(
        grid, lambda s, _: np.minimum(s + 0.5, 1), lambda s: 20 * s[:, 0] - 11, [0], mode=summing, horizon=3
    )
    assert solution.values.tolist() == [-1, 27, 27]


def test_a_periodic_axis_wraps_around():
    def solve(periodic):
        grid = s3.Grid(0, 2 * np.pi, 64, periodic)
        return s3.solve_grid(grid, lambda s, u: s + u, lambda s: np.abs(s[:, 0] % (2 * np.pi) - 1) - 0.5, [0.1])

    # Turning for ever, it comes round to the arc about 1, unless the grid ends first.
    assert solve([0]).value([5.0]) < 0 < solve([]).value([5.0])
    assert solve([0]).value([5.0]) == pytest.approx(solve([0]).value([5.0 - 4 * np.pi]), abs=1e-5)


def test_a_model_is_compared_on_the_nodes_that_have_not_failed(capsys):
    system = s3.envs.DoubleIntegrator()
    solution = s3.solve_grid(CART_GRID, dynamics(system), system.g, spaces.Box(-1, 1), progress_bar=True)
    assert "sweeps" in capsys.readouterr().err
    comparison = solution.compare(perfect_cart(with_q=False))
    assert (system.g(comparison.states) >= 0).all()
    assert comparison.agreement > 0.98
    assert comparison.kept(0.5) == pytest.approx(0.5**1.5, abs=0.02)
    optimist = solution.compare(lambda obs: np.ones(len(obs)), observe=lambda states: states[:, :1])
    assert optimist.falsely_safe.mean() == pytest.approx(1 - optimist.agreement)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": s3.Grid([0] * 6, [1] * 6, 50)}, r"15,625,000,000 nodes.*about [\d,.]+ GiB"),
        ({"mode": "reach-avoid"}, "Pass it as l="),
        ({"mode": "cumulative"}, "no limit"),
        ({"controls": spaces.Box(-np.inf, np.inf)}, "bounded Box"),
        ({"dynamics": lambda s, u: s[:, 0]}, "dynamics returned the shape"),
        ({"g": lambda s: s[:, 0] * np.nan}, "not finite"),
    ],
)
def test_bad_problems_are_refused(settings, message):
    problem = {"grid": s3.Grid(0, 1, 3), "dynamics": lambda s, u: s, "g": lambda s: s[:, 0], "controls": [0]}
    with pytest.raises(s3.ContractError, match=message):
        s3.solve_grid(**problem | settings)


@pytest.mark.parametrize("arguments", [(1, 0, 5), ([0, 0], [1], 5), (0, 1, 1), (0, 1, 5, [1]), (0, np.inf, 5)])
def test_bad_grids_are_refused(arguments):
    with pytest.raises(s3.ContractError, match="Pass"):
        s3.Grid(*arguments)


def test_a_slow_drift_is_not_taken_for_convergence():
    problem = s3.Grid(-1.5, 1.5, 7), lambda s, u: s + 5e-5 * u, lambda s: 1 - abs(s[:, 0]), [1]
    with pytest.raises(s3.ContractError, match=r"still change.*Pass a horizon"):
        s3.solve_grid(*problem)
    solution = s3.solve_grid(*problem, horizon=1000)
    assert not solution.converged
    assert solution.value([0.5]) == pytest.approx(0.45, abs=1e-3)


def test_the_reach_avoid_control_arrives_where_waiting_is_as_good():
    def g(states):
        return 1 - np.abs(states[:, 0])

    def l(states):  # noqa: E743
        return 0.12 - np.abs(states[:, 0] - 0.5)

    problem = s3.Grid(-1.2, 1.2, 49), lambda s, u: s + 0.05 * u, g, spaces.Box(-1, 1)
    solution, states = s3.solve_grid(*problem, l=l), np.array([[-0.9], [0.0], [0.85]])
    for _ in range(30):
        states = states + 0.05 * solution.control(states)
    assert (l(states) >= 0).all()
    lenient = s3.get_mode("reach-avoid").with_options(terminal_type="g")
    assert (s3.solve_grid(*problem, l=lambda s: l(s) - 1, mode=lenient).values < 0).all()


def test_no_state_outside_the_grid_is_called_safe():
    cart = s3.envs.DoubleIntegrator()
    grid, controls = s3.Grid([-1.1, -0.5], [1.1, 0.5], 21), [-1, 1]
    solution = s3.solve_grid(grid, dynamics(cart), cart.g, controls, horizon=40)
    assert cart.true_value(np.array([0.5, 1.5])) < 0
    assert np.isnan(solution.value([0.5, 1.5]))
    assert solution.value([0.0, 0.2]) > 0
