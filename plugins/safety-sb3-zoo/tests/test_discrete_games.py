import numpy as np
import pytest
import torch

import safety_sb3 as s3


@pytest.fixture(scope="module")
def game():
    env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 64, discrete=True, disturbance=0.5)
    return s3.SafetyDQN2P("MlpPolicy", env, seed=0).learn(100_000), env


def test_the_safe_set_is_the_games_and_not_that_of_one_player(game):
    model, env = game
    system, three, grid = env.system, np.array([-1, 0, 1]), s3.Grid([-1.1, -2.4], [1.1, 2.4], 81)
    states = system.start(np.random.default_rng(0).random((2000, 2)))

    def wrong(push):
        step = lambda x, u, d: system.step(x, u[:, 0], d[:, 0])  # noqa: E731
        truth = s3.solve_grid(grid, step, system.g, three, disturbances=push * three).value(states)
        return np.mean((model.value(states) >= 0) != (truth >= 0))

    assert wrong(0.5) < 0.06 < wrong(0.0)


def test_the_value_is_the_best_rows_worst_entry(game):
    model, states = game[0], np.random.default_rng(0).uniform(-1, 1, (50, 2))
    worst = np.array([model.q_value(states, control) for control in range(3)])
    np.testing.assert_allclose(model.value(states), worst.max(0), atol=1e-6)
    np.testing.assert_array_equal(model.predict(states, deterministic=True)[0], worst.argmax(0))
    # Near a wall, the worst push is towards it.
    np.testing.assert_array_equal(model.predict_disturbance([[0.5, 0.6], [-0.5, -0.6]]), [2, 0])


def test_its_filter_is_certified_against_the_learned_disturbance(game):
    env = s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 1000, discrete=True, disturbance=0.5)
    certificate = s3.certify(s3.ValueFilter(game[0], 0.1), env, 0.05, seed=0, nominal="random")
    assert certificate.coverage > 0.2


@pytest.mark.parametrize("players", [1, 2])
@pytest.mark.parametrize(
    ("name", "settings", "lowered"),
    [("ReachAvoid", {}, [0.05, 0, 0.008]), ("ReachAvoid", {"failure_penalty": 0}, [0] * 3), ("Safety", {}, [0] * 3)],
)
def test_with_a_target_a_control_loses_a_share_of_its_gap_to_the_best(name, settings, lowered, players):
    env = s3.make_tensor_env("safety_sb3/Dubins-v0", 64, discrete=True, disturbance=0.1 * (players - 1))
    model = s3.get_learner(f"{name}DQN{players}P")("MlpPolicy", env, learning_starts=10**6, **settings).learn(640)
    # Each row's worst entry is in its first column, which is all that one player has.
    table = torch.tensor([[0.1, 0.9, 0.9], [0.4, 0.5, 0.6], [0.39, 0.7, 0.7]])[:, : 3 ** (players - 1)]
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1].weight.data.zero_()
    model.q_net_target.q_net[-1].bias.data.fill_(0.4)
    batches = []
    for outputs in (0 * table, table):
        model.q_net.q_net[-1].bias.data.copy_(outputs.flatten())
        np.random.seed(0)
        batches.append(model.sample_targets(model.replay_buffer, 100))
    expected = torch.tensor(lowered, dtype=torch.float32)[batches[0].actions[:, 0].long() // table.shape[1]]
    torch.testing.assert_close((batches[0].rewards - batches[1].rewards)[:, 0], expected)
