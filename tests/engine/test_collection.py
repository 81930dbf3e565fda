"""What the two loops store, from either kind of env."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.noise import NormalActionNoise

import safety_sb3 as s3
from tests.toys import Rows, Script, action_space, batch, buffer_of, quick, reference, same_weights

TIMES_OUT, CRASHES = [(0.9, -0.5), (0.8, 0.1), (0.7, -0.3)], [(0.5, -0.4), (-0.2, 0.6)]


def scripts(algorithm, **kwargs):
    orders = [(TIMES_OUT, CRASHES), (CRASHES, CRASHES, TIMES_OUT)]
    return [Script(*episodes, actions=action_space(algorithm), **kwargs) for episodes in orders]


def columns(buffer):
    arrays = {name: column for name, column in vars(buffer).items() if isinstance(column, np.ndarray | torch.Tensor)}
    return {name: np.asarray(column) for name, column in (arrays | buffer.signals).items()}


@pytest.mark.parametrize("overwrite", [False, True])
def test_both_paths_store_the_same_and_learn_the_same(prefix, algorithm, overwrite):
    on_numpy = quick(prefix, algorithm, batch("numpy", scripts(algorithm))).learn(64)
    on_tensors = quick(prefix, algorithm, batch("tensor", scripts(algorithm), overwrite=overwrite)).learn(64)
    assert isinstance(buffer_of(on_numpy).observations, np.ndarray)
    assert isinstance(buffer_of(on_tensors).observations, torch.Tensor)
    expected, found = columns(buffer_of(on_numpy)), columns(buffer_of(on_tensors))
    assert expected.keys() == found.keys() >= {"observations", "actions", "rewards", "timeouts"}
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)


def test_replay_holds_the_script(kind):
    envs = scripts("SAC")
    stored = columns(quick("ReachAvoid", "SAC", batch(kind, envs, overwrite=True)).learn(12).replay_buffer)
    assert stored["observations"][:5, 0].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1]]
    assert stored["next_observations"][:5, 0].tolist() == [[0, 1], [0, 2], [0, 3], [1, 1], [1, 2]]
    np.testing.assert_allclose(np.c_[stored["rewards"][:5, 0], stored["l_x"][:5, 0]], TIMES_OUT + CRASHES, atol=1e-7)
    assert stored["dones"][:5, 0].tolist() == [0, 0, 1, 0, 1]
    assert stored["timeouts"][:5, 0].tolist() == [0, 0, 1, 0, 0]
    np.testing.assert_allclose(stored["actions"][:6, 0], envs[0].received)


def test_a_rollout_bootstraps_from_the_final_observation(kind):
    model = quick("Cumulative", "A2C", batch(kind, scripts("A2C")), learning_rate=0.0, gamma=0.5).learn(16)
    assert float(model.rollout_buffer.returns[2, 0]) == pytest.approx(0.7 + 0.5 * model.value([0, 3]), abs=1e-6)
    assert float(model.rollout_buffer.rewards[2, 0]) == pytest.approx(0.7)


def test_without_final_obs_a_rollout_bootstraps_from_the_steps_own_value():
    env = batch("tensor", scripts("A2C"), gives_final_obs=False)
    model = quick("Cumulative", "A2C", env, learning_rate=0.0, gamma=0.5).learn(16)
    assert float(model.rollout_buffer.returns[2, 0]) == pytest.approx(0.7 + 0.5 * model.value([0, 2]), abs=1e-6)


@pytest.mark.parametrize("as_numpy", [False, True])
def test_without_final_obs_replay_leaves_out_timeouts_and_keeps_failures(as_numpy):
    env = batch("tensor", scripts("SAC"), gives_final_obs=False)
    model = quick("Safety", "SAC", env.as_numpy() if as_numpy else env, n_steps=1).learn(40)
    assert np.unique(model.replay_buffer.sample(500).rewards) == pytest.approx([-0.2, 0.5, 0.8, 0.9])


def test_bootstrap_on_timeout_false_makes_the_time_limit_an_ending(kind, algorithm):
    buffer = buffer_of(
        quick("Safety", algorithm, batch(kind, scripts(algorithm)), bootstrap_on_timeout=False).learn(16)
    )
    assert not buffer.timeouts.any()
    if algorithm in ("PPO", "A2C"):
        assert float(buffer.returns[2, 0]) == pytest.approx(0.7)
    else:
        assert buffer.dones[2, 0]


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_failure_penalty_lowers_only_the_failed_steps_target(penalty):
    model = quick("Safety", "A2C", Script([1.0, 1.0, 1.0, -1.0]), failure_penalty=penalty, sharpen_margins=False).learn(
        8
    )
    # The margin scale is twice the mean magnitude.
    assert model.rollout_buffer.returns[3, 0] == pytest.approx(-1 - 2 * penalty)
    assert model.rollout_buffer.rewards[3, 0] == -1


@pytest.mark.parametrize(("terminal_type", "expected"), [("all", -0.9), ("g", -0.1)])
def test_terminal_type_reaches_both_buffers(terminal_type, expected):
    settings = {"terminal_type": terminal_type, "failure_penalty": 0}
    assert quick("ReachAvoid", "A2C", Script([(-0.1, -0.9)]), **settings).learn(
        8
    ).rollout_buffer.returns == pytest.approx(expected)
    replay = quick("ReachAvoid", "SAC", Script([(-0.1, -0.9)]), **settings).learn(8).replay_buffer
    assert replay.targets(replay.sample(1), torch.zeros(1, 1), 0.9).item() == pytest.approx(expected)


def test_steps_from_a_failed_state_are_not_learned_from(kind, algorithm):
    env = Script([1.0, -1.0, -50.0, 2.0, 1.0], actions=action_space(algorithm))
    model = quick("Safety", algorithm, batch(kind, [env])).learn(8)
    assert buffer_of(model).usable[:6, 0].tolist() == [True, True, False, False, True, True]
    assert model._value_units().scale == pytest.approx(2)


def test_replay_stores_the_executed_action_and_a_rollout_the_sampled_one(kind):
    def env():
        return Script([1.0] * 3, actions=spaces.Box(2, 10, (1,)), executed=np.array([8.0], np.float32))

    assert (quick("Safety", "SAC", batch(kind, [env()])).learn(8).replay_buffer.actions[:8] == 0.5).all()
    assert (quick("Safety", "A2C", batch(kind, [env()])).learn(8).rollout_buffer.actions != 8).all()


def test_n_step_runs_do_not_cross_a_new_learn_call(kind):
    model = quick("Safety", "SAC", batch(kind, [Script([1.0] * 50)]), n_steps=5).learn(6).learn(6)
    runs = model.replay_buffer.sample(200)
    assert torch.equal(runs.observations[:, 0], runs.next_observations[:, 0])


def test_the_log_shows_the_safety_figures(kind, algorithm):
    episodes = [[(1.0, 0.5), (-0.25, -1)], [(1.0, -1)] * 2, [(1.0, 0.5)] * 2, [(1.0, -1), (0.5, -1)]]
    env = batch(kind, [Script(steps, actions=action_space(algorithm)) for steps in episodes])
    env.metrics = lambda: {"battery": torch.tensor(0.5)}
    model = quick("ReachAvoid", algorithm, env, gamma=0.9, gamma_anneal=False)
    rows = Rows(model)
    model.learn(128, log_interval=1)
    expected = {
        "rollout/safe_rate": 0.75,
        "rollout/success_rate": 0.5,
        "rollout/lowest_margin": -0.25,
        "train/gamma": 0.9,
    }
    assert expected.items() <= rows.rows[-1].items()
    assert rows.rows[-1].get("env/battery") == (0.5 if kind == "tensor" else None)
    assert any(key.endswith("loss") for key in rows.rows[-1])


def test_sb3s_callbacks_and_progress_bar(kind, algorithm, tmp_path):
    callbacks = [StopTrainingOnMaxEpisodes(4), CheckpointCallback(5, tmp_path, save_replay_buffer=True)]
    env = batch(kind, [Script([1.0] * 3, actions=action_space(algorithm)) for _ in range(2)])
    model = quick("Safety", algorithm, env).learn(1000, callbacks, progress_bar=True)
    assert model.num_timesteps == 24
    assert s3.load(tmp_path / "rl_model_20_steps.zip").num_timesteps == 20


def test_action_noise_is_added_in_the_unit_box(kind):
    envs = [Script([1.0] * 3, actions=spaces.Box(2, 10, (1,))) for _ in range(2)]
    quick("Safety", "SAC", batch(kind, envs), action_noise=NormalActionNoise(np.full(1, 2.0), np.zeros(1))).learn(40)
    assert (np.array(envs[1].received) == 10).all()


@pytest.mark.parametrize("autoreset", list(gym.vector.AutoresetMode))
def test_a_gymnasium_vector_env_teaches_the_same_as_a_vec_env(autoreset):
    vector = gym.vector.SyncVectorEnv([lambda env=env: env for env in scripts("SAC")], autoreset_mode=autoreset)
    models = [quick("ReachAvoid", "SAC", env).learn(40) for env in (vector, batch("numpy", scripts("SAC")))]
    assert same_weights(*models)


def test_set_env_moves_storage_to_the_other_kind(algorithm):
    model = quick("Safety", algorithm, reference(algorithm, "numpy"))
    model.set_env(reference(algorithm, "tensor"))
    assert isinstance(buffer_of(model.learn(64)).rewards, torch.Tensor)


def test_one_usable_step_does_not_spoil_the_weights():
    model = quick("Safety", "A2C", Script([-1.0] * 100)).learn(32)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
