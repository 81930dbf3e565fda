"""The league inside a learner, and over saved agents."""

import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.toys import CART, Duel, Rows, batch, quick, reference, same_weights

X = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


def duels(kind="numpy", n=4):
    return batch(kind, [Duel() for _ in range(n)])


def test_pairings_share_their_starts_and_act_in_env_units(duo, kind):
    arena = Duel()
    settings = {"leaderboard_eval_env": batch(kind, [arena]), "leaderboard_freq": 64, "n_eval_episodes": 5}
    model = quick("Safety", duo, duels(kind), **settings).learn(128)
    assert model.leaderboard.board.shape == (2, 3)
    starts, actions = np.reshape(arena.starts, (6, 5)), np.reshape(arena.received, (6, 5, 2))
    assert (starts == starts[0]).all()
    assert len(set(starts[0])) == 5
    # The last two pairings are the newest control against the newest disturbance, and against the idle one.
    obs = starts[0][:, None]
    control, disturbance = model.predict(obs, deterministic=True)[0], model.predict_disturbance(obs)
    np.testing.assert_allclose(actions[-2:], [np.c_[control, disturbance], np.c_[control, np.zeros(5)]], atol=1e-5)
    won = [np.mean(arena.payoff(starts[0], *joint.T) >= 0) for joint in actions[-2:]]
    assert model.leaderboard.board[-1, -2:].tolist() == won


def test_an_archived_player_keeps_its_weights_and_statistics(duo):
    model = quick("Safety", duo, duels(), leaderboard_freq=64).learn(64)
    then = model.predict_disturbance(X)
    model.learn(192, reset_num_timesteps=False)
    assert not np.allclose(model.predict_disturbance(X), then, atol=1e-5)
    np.testing.assert_allclose(model._archived_disturbances()[0](X), then, atol=1e-7)


def archived_envs(model, envs):
    """Which envs met the archived disturbance in their last step."""
    archived = model._archived_disturbances()[0]
    return [bool(abs(archived(np.float32([[env.starts[-1]]])).item() - env.received[-1][1]) < 1e-7) for env in envs]


@pytest.mark.parametrize(
    ("duo", "keywords", "expected"),
    [("SAC2P", {}, 2), ("PPO2P", {}, 2), ("PPO2P", {"num_slices": 2}, 4), ("PPO2P", {"num_slices": 8}, 2)],
)
def test_some_envs_meet_archived_opponents(duo, keywords, expected):
    envs = [Duel() for _ in range(8)]
    model = quick("Safety", duo, batch("numpy", envs), leaderboard_eval_env=Duel(), leaderboard_freq=256, **keywords)
    model.learn(384)
    assert archived_envs(model, envs) == [True] * expected + [False] * (8 - expected)
    if duo == "SAC2P":
        stored = model.replay_buffer.actions[model.replay_buffer.pos - 1, 0, 1]
        assert 0.01 + 0.02 * stored == pytest.approx(envs[0].received[-1][1], abs=1e-6)


def test_a_single_env_meets_both_the_current_and_archived_opponents(duo):
    env, met = Duel(), []
    rollout = {"train_freq": 50} if duo == "SAC2P" else {}
    model = quick("Safety", duo, env, leaderboard_eval_env=Duel(), leaderboard_freq=10**6, **rollout).learn(1)
    for _ in range(8):
        model.learn(50 if duo == "SAC2P" else 16, reset_num_timesteps=False)
        met += archived_envs(model, [env])
    assert np.mean(met) == 0.25


def test_play_against_the_archive_teaches_neither_the_value_nor_the_disturbance():
    model = quick("Safety", "PPO2P", Duel(), leaderboard_eval_env=Duel(), leaderboard_freq=10**6, prior_coef=0)
    model.learn(48)
    model._setup_learn(16, reset_num_timesteps=False)
    model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, 16)
    model.policy.zero_grad()
    update = model._make_update()
    update.differentiate(*update.minibatches(model.rollout_buffer, None, True))
    layers = model.policy.action_net, model.policy.value_net, model.policy.dstb_actor.action_net
    assert [bool(layer.weight.grad.any()) for layer in layers] == [True, False, False]


def test_the_limits_and_the_log(duo):
    model = quick("Safety", duo, duels(), leaderboard_freq=64, save_top_k_ctrl=2, save_top_k_dstb=3)
    rows = Rows(model)
    model.learn(320, log_interval=1)
    assert model.leaderboard.board.shape == (2, 4)
    assert rows.column("league/opponents") == [1, 2, 3, 3, 3]
    assert rows.column("league/nash_gap")[-1] == model.leaderboard.nash_gap


def test_the_keywords_reach_the_board():
    board = quick("Safety", "PPO2P", Duel(), use_leaderboard=True, softmax_rationality=2, opponent_sampling="nash")
    assert (board.leaderboard.softmax_rationality, board.leaderboard.opponent_sampling) == (2, "nash")


def test_without_an_eval_env_or_a_folder_it_fills_and_writes_nothing(prefix, duo, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = quick(prefix, duo, reference(duo, kind, max_episode_steps=5), use_leaderboard=True).learn(128)
    assert model.leaderboard.ctrl_steps
    assert np.isfinite(model.leaderboard.board).all()
    assert not list(tmp_path.iterdir())


def test_use_leaderboard_false_wins(duo, tmp_path):
    model = quick("Safety", duo, duels(), use_leaderboard=False, leaderboard_dir=tmp_path).learn(64)
    assert model.leaderboard is None
    assert not list(tmp_path.iterdir())


def test_two_runs_share_a_folder_and_a_seed_but_no_file(duo, tmp_path):
    models = [quick("Safety", duo, duels(), leaderboard_dir=tmp_path, leaderboard_freq=64).learn(128) for _ in range(2)]
    assert same_weights(*models)
    assert [sorted(file.name for file in run.iterdir()) for run in tmp_path.iterdir()] == [
        ["board.txt", "step_128.zip", "step_64.zip"]
    ] * 2


def test_a_resumed_run_still_has_its_league(duo, tmp_path):
    model = quick("Safety", duo, duels(), leaderboard_eval_env=Duel(), leaderboard_freq=64).learn(128)
    model.save(tmp_path / "model")
    for load in (s3.load, type(model).load):
        loaded = load(tmp_path / "model", duels())
        np.testing.assert_array_equal(loaded.leaderboard.board, model.leaderboard.board)
        np.testing.assert_array_equal(loaded._archived_disturbances()[0](X), model._archived_disturbances()[0](X))
        assert loaded.learn(64, reset_num_timesteps=False).leaderboard.dstb_steps == [64, 128, 192]


def test_an_eval_env_of_other_spaces_is_refused_at_construction(duo):
    with pytest.raises(s3.ContractError, match="as it was built for training"):
        quick("Safety", duo, Duel(), leaderboard_eval_env=Duel(high=(9, 1)))


def test_an_env_that_ignores_its_seed_is_reported():
    env = duels("tensor")
    env.seed = lambda seed=None: None
    with pytest.warns(UserWarning, match="ignores its seed"):
        quick("Safety", "PPO2P", env, use_leaderboard=True).learn(64)


def test_saved_agents_of_any_kind_are_ranked(tmp_path):
    def cart(family, kind="tensor", n=4):
        return reference(family, kind, n, CART, max_episode_steps=20)

    models = {
        "ppo": quick("Safety", "PPO2P", VecNormalize(cart("PPO2P", "numpy"), norm_reward=False)).learn(128),
        "sac": quick("Safety", "SAC2P", cart("SAC2P")).learn(128),
        "alone": quick("Safety", "A2C", cart("A2C")).learn(128),
    }
    for name, model in models.items():
        model.save(tmp_path / name)
    arena = cart("PPO2P", n=200)
    board = s3.LeagueEvaluator(arena, 200, seed=3).rank({name: tmp_path / name for name in models})
    assert board.board.shape == (3, 3)
    for row, model in zip(board.board, models.values(), strict=True):
        assert row[-1] == s3.evaluate(model, arena, 200, 3, adversary="none").success_rate
    for i, name in enumerate(["ppo", "sac"]):
        assert board.board[i, i] == s3.evaluate(models[name], arena, 200, 3).success_rate
    assert sorted(board.ranking()) == sorted(models)
    with pytest.raises(s3.ContractError, match="one mode"):
        s3.LeagueEvaluator(arena).rank([models["sac"], quick("Cumulative", "SAC2P", cart("SAC2P"))])
