"""`history=n`, against windows that are put together by hand from what the env saw."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3._observations import parts
from safety_sb3.refinement import procedure
from tests.toys import CART, Noise, Script, batch, buffer_of, quick, reference

N = 3
SKEWED = spaces.Box(2, 10, (1,))


def by_hand(observations, controls, idle, n=N):
    """The window of the last observation, after these controls."""
    seen, done = [observations[0]] * n + list(observations), [idle] * n + list(controls)
    return np.concatenate([np.ravel(row) for row in (seen[-1], *seen[-n - 1 : -1], *done[len(done) - n :])])


def scripted_window(env, episode, time, space):
    first = sum(len(env.episodes[i % len(env.episodes)]) for i in range(episode))
    ran = [env.executed] * time if env.executed is not None else env.received[first : first + time]
    if isinstance(space, spaces.Discrete):
        return by_hand([[episode, t] for t in range(time + 1)], np.eye(2)[np.ravel(ran).astype(int)], [0, 0])
    return by_hand([[episode, t] for t in range(time + 1)], [row[:1] for row in ran], [6])


@pytest.mark.parametrize("executed", [False, True])
def test_training_sees_the_last_steps_of_this_episode_alone(family, kind, executed):
    space = spaces.Discrete(2) if family == "DQN" else spaces.Box(2, 10, (1 + family.endswith("2P"),))
    ran = (np.array(1) if family == "DQN" else np.full(space.shape, 3, np.float32)) if executed else None
    # The third episode runs on after a failure, and the replay is overwritten several times.
    env = Script([1] * 6, [1, -1], [1, -1, -1, 1, 1, 1], actions=space, executed=ran)
    is_replay = family.startswith(("SAC", "DQN"))
    settings = {"buffer_size": 23, "n_steps": 2} if is_replay else {}
    model = quick("Safety", family, batch(kind, [env]), history=N, **settings).learn(64)
    if is_replay:
        chains = buffer_of(model).sample(300)
        windows = torch.cat([chains.observations, chains.next_observations]).numpy()
    else:
        windows = np.asarray(buffer_of(model).observations)[:, 0]
    assert len(np.unique(windows[:, :2], axis=0)) >= 8
    for window in windows:
        np.testing.assert_allclose(window, scripted_window(env, int(window[0]), int(window[1]), space), atol=1e-5)


def test_replay_keeps_each_step_once(kind):
    plain, remembering = (
        sum(
            column.nbytes
            for column in quick("Safety", "SAC", reference("SAC", kind), history=n).replay_buffer._columns().values()
        )
        for n in (0, 32)
    )
    assert remembering < 1.1 * plain


@pytest.fixture(scope="module")
def trained():
    return quick("Safety", "SAC2P", reference("SAC2P", "tensor", 8, CART), history=N).learn(400)


def game(kind="tensor", n=4):
    return reference("SAC2P", kind, n, CART, max_episode_steps=12)


def test_predict_carries_its_state_as_sb3_does(trained):
    rng, state = np.random.default_rng(0), None
    seen, done = [[], []], [[], []]
    for time in range(9):
        obs, starts = rng.uniform(-1, 1, (2, 2)).astype(np.float32), np.array([False, time == 5])
        seen, done = ([[] if start else one for one, start in zip(past, starts, strict=True)] for past in (seen, done))
        seen = [[*past, row] for past, row in zip(seen, obs, strict=True)]
        windows = torch.tensor(np.float32([by_hand(*own, [0]) for own in zip(seen, done, strict=True)]))
        if time != 5:
            np.testing.assert_allclose(trained.value(obs, state), trained.as_controller().value(windows).detach(), 1e-5)
        action, state = trained.predict(obs, state, starts, deterministic=True)
        np.testing.assert_allclose(action, trained.as_controller().control(windows).detach(), atol=1e-6)
        state = trained.remember(state, action := action if time % 2 else -action)
        done = [[*past, row] for past, row in zip(done, action, strict=True)]
    with pytest.raises(s3.ContractError, match="state has the shape"):
        trained.predict(obs[0], state)


def replayed(model, episode, shield=None):
    """Each step's control and disturbance, from the public calls and the episode's own observations."""
    state, rows = None, []
    for obs, proposal, ran in zip(episode.observations, episode.proposals, episode.actions, strict=False):
        disturbance = model.predict_disturbance(obs, state=state)
        control, state = model.predict(obs, state, deterministic=True)
        state = model.remember(state, ran[:1])
        rows.append([*control, *disturbance, *(control if shield is None else shield(obs, proposal)[0])])
    return np.array(rows)


def mid_level(model):
    return float(np.median(model.value(game(n=200).reset())))


def test_an_arena_plays_what_predict_and_the_filter_do(trained, kind):
    # Not a barrier filter, whose search magnifies the rounding between a batch and one row.
    shield = s3.ValueFilter(trained, mid_level(trained))
    episodes = s3.record_trajectories("random", game(kind), 12, 0, shield=shield)
    assert 0.1 < np.mean(np.concatenate([episode.intervened for episode in episodes])) < 1
    for episode in episodes:
        shield.reset()
        np.testing.assert_allclose(replayed(trained, episode, shield)[:, [2, 1]], episode.actions, atol=1e-4)
    assert s3.plot_episode(episodes[0], shield).axes


def test_a_driver_and_an_adversary_remember_what_ran_behind_another_models_filter(trained):
    other = quick("Safety", "SAC2P", game(), history=1).learn(200)
    shield = s3.ValueFilter(other, mid_level(other))
    for episode in s3.record_trajectories(trained, game(), 8, 0, shield=shield, adversary=trained):
        rows = replayed(trained, episode)
        np.testing.assert_allclose(rows[:, :2], np.column_stack([episode.proposals, episode.actions[:, 1]]), atol=1e-5)
    assert 0 < shield.intervention_rate < 1


def test_sb3s_evaluation_agrees(trained):
    env = s3.FixedDisturbance(game("numpy", 1), trained)
    env.seed(3)
    returns, _ = evaluate_policy(trained, env, 5, return_episode_rewards=True, warn=False)
    assert s3.evaluate(trained, game("numpy", 1), 5, 3).mean_return == pytest.approx(np.mean(returns), abs=1e-4)


@pytest.mark.parametrize("latch", [False, True])
def test_the_graph_and_the_wrapper_remember_as_the_filter_does(trained, kind, latch, tmp_path):
    shield = s3.BarrierFilter(trained, mid_level(trained), latch=latch)
    if kind == "tensor":
        env = s3.with_filter(game(n=3), shield).as_numpy()
        s3.export_onnx(shield, tmp_path / "shield.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "shield.onnx")
        feed = {"state": np.zeros((3, session.get_inputs()[-1].shape[1]), np.float32)}
        feed |= {"latched": np.zeros(3, bool)} if latch else {}
    else:
        env = batch(kind, [s3.with_filter(gym.make(CART, disturbance=0.3, max_episode_steps=9), shield) for _ in "abc"])
    env.seed(0)
    obs = env.reset()
    for actions in np.random.default_rng(0).uniform(-0.3, 0.3, (30, 3, 2)).astype(np.float32):
        expected, _ = shield(obs, actions[:, :1])
        if kind == "tensor":
            action, _, intervened, state = session.run(None, feed | {"obs": obs, "action": actions[:, :1]})
            np.testing.assert_allclose(action, expected, atol=5e-3)
        obs, _, dones, infos = env.step(actions)
        np.testing.assert_allclose([info["executed_action"][:1] for info in infos], expected, atol=5e-3)
        shield.reset(dones)
        if kind == "tensor":
            feed = {"state": state * ~dones[:, None]} | ({"latched": intervened & ~dones} if latch else {})


def test_one_broken_reading_blinds_one_step(trained):
    shield = s3.ValueFilter(trained, -10)
    for first in ([0.1, 0.1], [np.nan, 0]):
        shield.reset()
        with pytest.warns(UserWarning, match="not finite"):
            assert [bool(shield(obs, [0.1])[1]) for obs in (first, [np.nan, 0], [0.1, 0.1])][1:] == [True, False]


def test_it_is_saved_refined_certified_and_attacked(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)
    trained.save(tmp_path / "model")
    obs = np.float32([[0.2, 0.3]])
    state = trained.predict(-obs)[1]
    for model in (type(trained).load(tmp_path / "model", game(n=8)), s3.load(tmp_path / "model", game(n=8))):
        assert model.value(obs, state) == trained.value(obs, state) != trained.value(obs)
        model.learn(64)
    s3.refine(model, game(n=128), trained, effort=0.01).save(tmp_path / "refined")
    assert s3.load(tmp_path / "refined").q_value(obs, [0.5], state) == model.q_value(obs, [0.5], state)
    attack = s3.best_response_attack(model, game(), 64, 8, n_steps=16, batch_size=16)
    assert attack.adversary(obs).shape == (1, 1)
    settings = {"nominal": "hostile", "adversary": attack.adversary, "horizon": 2}
    assert s3.certify(s3.BarrierFilter(model), game(n=256), 0.5, 0.9, 0, **settings).n_certified > 0


def test_the_league_plays_models_with_any_history(trained, duo):
    model = quick("Safety", duo, game(), history=1, leaderboard_freq=64, n_eval_episodes=4).learn(200)
    assert len(model.leaderboard.dstb_steps) > 1
    assert s3.evaluate(model, game(), 4, 0, adversary="worst").n_episodes == 4
    agents = {"one": model, "three": trained, "none": quick("Safety", duo, game())}
    assert len(s3.LeagueEvaluator(game(), 4).rank(agents).ctrl_steps) == 3


def test_a_dict_and_discrete_actions_are_exported(tmp_path):
    space = spaces.Dict({"x": spaces.Box(0, 5, (2, 2)), "gear": spaces.Discrete(3)})
    model = quick("Safety", "DQN", Noise(space, spaces.Discrete(3)), "MultiInputPolicy", history=2).learn(64)
    s3.export_onnx(model, tmp_path / "model.onnx")
    session, state = onnxruntime.InferenceSession(tmp_path / "model.onnx"), (np.zeros((1, 17), np.float32),)
    for _ in range(4):
        obs = {key: np.array([part]) for key, part in parts(space.sample()).items()}
        action, value, after = session.run(
            None, {f"obs.{key}": part for key, part in obs.items()} | {"state": state[0]}
        )
        np.testing.assert_allclose(value, model.value(obs, state), atol=1e-4)
        own, state = model.predict(obs, state, deterministic=True)
        np.testing.assert_array_equal(np.hstack([action, after[0]]), np.hstack([own, state[0][0]]))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (CART, {"history": -1}, "whole number"),
        (CART, {"history": 257}, "limit of 256"),
        (CART, {"history": 8, "buffer_size": 9}, "too few"),
        (VecNormalize(reference("SAC", "numpy"), norm_reward=False), {"history": 2}, "normalize_obs"),
        (Noise(spaces.Discrete(3), SKEWED), {"history": 2}, "FlattenObservation"),
    ],
)
def test_what_cannot_remember_is_refused(env, settings, message):
    with pytest.raises(s3.ContractError, match=message):
        quick("Safety", "SAC", env, **settings)


def test_a_filter_that_simulates_single_observations_is_refused(trained):
    with pytest.raises(s3.ContractError, match="BarrierFilter"):
        s3.RolloutFilter(trained, lambda obs, action: (obs, obs[:, 0]))
