import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.envs.craft import Craft, pd_pilot
from tests.toys import CAR, CART, Noise, Script, Tensorized, batch, quick, reference


def normalized(env):
    return s3.TensorVecNormalize(env) if isinstance(env, s3.TensorVecEnv) else VecNormalize(env, norm_reward=False)


def test_as_numpy_is_a_vec_env_with_sb3s_conventions():
    episodes = [(0.5, -0.25), (0.75, 0.5)], [(-1.0, 0.0)]
    ours, stock = Tensorized([Script(*episodes)], overwrite=True).as_numpy(), batch("numpy", [Script(*episodes)])
    np.testing.assert_equal(ours.reset(), stock.reset())
    found, expected = ([env.step(np.zeros((1, 1))) for _ in range(5)] for env in (ours, stock))
    np.testing.assert_equal(found, expected)


def test_as_numpy_keeps_the_tasks_reward():
    envs = [Craft().as_tensor_env(8, "cpu", 9), Craft().as_tensor_env(8, "cpu", 9).as_numpy()]
    tensor, view = (s3.evaluate(pd_pilot, env, 8, seed=0).task_return for env in envs)
    assert view == pytest.approx(tensor)
    assert tensor is not None


def test_sb3s_evaluate_policy_runs_on_it():
    env = Tensorized([Script([1.0, 2.0])])
    assert evaluate_policy(quick("Safety", "PPO", env), env.as_numpy(), warn=False) == (3, 0)


def test_normalize_matches_numpy_and_leaves_the_margins():
    plain, wrapped = s3.make_tensor_env(CAR, 8), s3.TensorVecNormalize(s3.make_tensor_env(CAR, 8))
    plain.seed(0)
    wrapped.seed(0)
    seen, _ = [plain.reset()], wrapped.reset()
    for _ in range(30):
        (obs, *rest), (standardised, *same) = (env.step_tensor(torch.zeros(8, 1)) for env in (plain, wrapped))
        seen.append(obs)
        assert all(map(torch.equal, rest, same))
    mean, std = np.mean(torch.cat(seen).numpy(), axis=0), np.std(torch.cat(seen).numpy(), axis=0)
    np.testing.assert_allclose(standardised, (obs.numpy() - mean) / std, atol=1e-5)
    np.testing.assert_allclose(wrapped.final_obs, (plain.final_obs.numpy() - mean) / std, atol=1e-5)
    assert wrapped.system == plain.system


def test_normalize_saves_and_loads(tmp_path):
    space = spaces.Dict(position=spaces.Box(5, 9, (2,)), gear=spaces.Discrete(3))

    def env(n):
        return Tensorized([Noise(space, spaces.Discrete(2)) for _ in range(n)])

    wrapped = s3.TensorVecNormalize(env(4), clip_obs=1.5)
    assert wrapped.reset()["gear"].dtype == torch.int64
    wrapped.save(tmp_path / "statistics.pt")
    loaded = s3.TensorVecNormalize.load(tmp_path / "statistics.pt", env(2))
    obs = env(9).reset()
    assert torch.equal(loaded.normalize_obs(obs)["position"], wrapped.normalize_obs(obs)["position"])
    assert (loaded.obs_rms["position"].count, loaded.clip_obs) == (4, 1.5)
    with pytest.raises(s3.ContractError, match="holds statistics of shape"):
        s3.TensorVecNormalize.load(tmp_path / "statistics.pt", s3.make_tensor_env(CART, 2))


def test_replay_behind_a_wrapper_keeps_raw_observations_and_samples_standardised_ones(kind):
    env = normalized(batch(kind, [Script([1.0] * 3), Script([1.0] * 4)]))
    model = quick("Safety", "SAC", env).learn(40)
    assert not model.normalize_obs
    np.testing.assert_allclose(model.replay_buffer.observations[2:4, 0], [[0, 2], [1, 0]])
    np.testing.assert_allclose(model.replay_buffer.next_observations[2:4, 0], [[0, 3], [1, 1]], atol=1e-4)
    assert model.replay_buffer.sample(2000, env).observations.mean(0).abs().max() < 0.2


def test_a_wrappers_statistics_are_saved_and_applied_exactly_once(kind, algorithm, tmp_path):
    def env(kind):
        return batch(kind, [Script([1.0] * 3, actions=reference(algorithm, "tensor").action_space)])

    training = normalized(env(kind))
    quick("Safety", algorithm, training).learn(48).save(tmp_path / "model")
    expected = np.asarray(training.normalize_obs(np.zeros((1, 2), np.float32)))
    assert np.abs(expected).min() > 0.5
    for model in (s3.load(tmp_path / "model"), s3.get_learner(f"Safety{algorithm}1P").load(tmp_path / "model")):
        seen, value = [], model.network_value
        model.network_value = lambda obs, seen=seen, value=value: seen.append(obs) or value(obs)
        for other in ("numpy", "tensor"):
            fresh = normalized(env(other))
            for evaluated in (env(other), fresh):
                s3.evaluate(model, evaluated, 1)
                np.testing.assert_allclose(seen.pop(), expected, atol=1e-5)
            assert fresh.training
            assert fresh.obs_rms.count < 1
    used = normalized(env(kind))
    used.reset()
    for given in (env(kind), used):
        np.testing.assert_allclose(
            s3.load(tmp_path / "model", given).get_vec_normalize_env().obs_rms.mean, training.obs_rms.mean
        )


def test_a_model_trained_without_a_wrapper_is_not_shown_one(kind):
    model, seen = quick("Safety", "A2C", Script([1.0] * 3)), []
    model.policy._predict = lambda obs, deterministic: seen.append(obs.tolist()) or torch.zeros(1, 1)
    s3.evaluate(model, normalized(batch(kind, [Script([1.0] * 3)])), 1)
    assert seen == [[[0, 0]], [[0, 1]], [[0, 2]]]


def test_a_model_trained_without_a_wrapper_refuses_to_go_on_behind_one(kind, tmp_path):
    model = quick("Safety", "A2C", reference("A2C", kind)).learn(32)
    model.save(tmp_path / "model")
    for go_on in (model.set_env, lambda env: s3.load(tmp_path / "model", env)):
        with pytest.raises(s3.ContractError, match="without it"):
            go_on(normalized(reference("A2C", kind)))
    assert model.get_vec_normalize_env() is None


def test_replay_behind_a_wrapper_keeps_images_channels_first(kind):
    red = np.zeros((36, 36, 3), np.uint8) + np.uint8([255, 0, 0])
    space = spaces.Dict(camera=spaces.Box(0, 255, red.shape, np.uint8), speed=spaces.Box(0, 1, (1,)))
    env = batch(
        kind, [TransformObservation(Noise(space, spaces.Discrete(2)), lambda obs: obs | {"camera": red}, space)]
    )
    env = normalized(env) if kind == "tensor" else VecNormalize(env, norm_reward=False, norm_obs_keys=["speed"])
    runs = quick("Safety", "DQN", env, "MultiInputPolicy").learn(12).replay_buffer.sample(50)
    for obs in (runs.observations, runs.next_observations):
        assert obs["camera"].float().mean((0, 2, 3)).tolist() == [255, 0, 0]


def test_the_numpy_view_of_a_normalised_env_trains(algorithm):
    env = s3.TensorVecNormalize(reference(algorithm, "tensor"))
    assert quick("Safety", algorithm, env.as_numpy()).learn(64).get_vec_normalize_env() is env
