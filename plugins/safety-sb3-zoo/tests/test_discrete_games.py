import numpy as np
import pytest

import safety_sb3 as s3


@pytest.fixture(scope="module")
def game():
    env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 64, discrete=True, disturbance=0.5)
    return s3.SafetyDQN2P("MlpPolicy", env, seed=0).learn(150_000), env


def test_the_safe_set_is_the_games_and_not_that_of_one_player(game):
    model, env = game
    system, three, grid = env.system, np.array([-1, 0, 1]), s3.Grid([-1.1, -2.4], [1.1, 2.4], 121)
    states = system.start(np.random.default_rng(0).random((2000, 2)))

    def wrong(push):
        step = lambda x, u, d: system.step(x, u[:, 0], d[:, 0])  # noqa: E731
        truth = s3.solve_grid(grid, step, system.g, three, disturbances=push * three).value(states)
        return np.mean((model.value(states) >= 0) != (truth >= 0))

    assert wrong(0.5) < 0.06 < wrong(0.0)


def test_the_value_is_the_best_rows_worst_entry(game):
    model, states = game[0], np.random.default_rng(0).uniform(-1, 1, (50, 2))
    table = np.array([[model.q_value(states, np.full(50, u), np.full(50, d)) for d in range(3)] for u in range(3)])
    np.testing.assert_allclose(model.value(states), table.min(1).max(0), atol=1e-6)
    controls = model.predict(states, deterministic=True)[0]
    np.testing.assert_array_equal(controls, table.min(1).argmax(0))
    np.testing.assert_array_equal(model.predict_disturbance(states), table[controls, :, range(50)].argmin(1))


def test_its_filter_is_certified_against_the_learned_disturbance(game):
    model, env = game
    certificate = s3.certify(s3.ValueFilter(model), env, 0.05, confidence=0.99, seed=0, nominal="random")
    shield = s3.ValueFilter(model, certificate=certificate)
    assert certificate.coverage > 0.2
    assert s3.evaluate(shield, env, 256, 1, nominal="random").false_safe_rate < 0.1
