import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.stepping import episodes
from tests.toys import CAR, CART, Script, batch, quick, reference


@pytest.fixture(scope="module")
def model():
    return quick("Safety", "A2C", Script([1.0]))


def test_every_learner_on_every_kind_of_env(prefix, algorithm):
    model = quick(prefix, algorithm, reference(algorithm, "tensor"))
    keywords = {"discrete": algorithm == "DQN", "max_episode_steps": 10}
    envs = [reference(algorithm, kind, max_episode_steps=10) for kind in ("numpy", "tensor")]
    for env in (*envs, envs[1].as_numpy(), gym.make(CAR, **keywords), gym.make_vec(CAR, 3, **keywords)):
        report = s3.evaluate(model, env, 10, seed=0, deterministic=False)
        assert report.n_episodes == 10
        assert report.success_interval[0] <= report.success_rate <= report.success_interval[1]
        assert report == s3.evaluate(model, env, 10, seed=0, deterministic=False)


def test_short_episodes_are_not_favoured(model, kind):
    report = s3.evaluate(model, batch(kind, [Script([-1.0]), Script([0.5] * 30)]), 20)
    assert (report.safe_rate, report.mean_length, report.lowest_margin) == (0.5, 15.5, -1)


@pytest.mark.parametrize(("n", "safe"), [(1, 0), (2, 1), (7, 2)])
def test_exactly_n_episodes_count(model, kind, n, safe):
    report = s3.evaluate(model, batch(kind, [Script([-1.0]), Script([0.5] * 3), Script([-1.0])]), n)
    assert report.safe_rate == safe / n


def test_intervals_are_clopper_pearson(model):
    report = s3.evaluate(model, Script([-1.0], [1.0], [1.0], [1.0]), 40, confidence=0.9)
    assert report.safe_interval == pytest.approx(tuple(binomtest(30, 40).proportion_ci(0.9)))
    assert s3.evaluate(model, Script([1.0]), 10).safe_interval == pytest.approx((0.025**0.1, 1))
    assert "75.0%" in str(report)


@pytest.mark.parametrize(
    ("steps", "safe", "success"),
    [
        ([(1.0, -1.0), (0.0, 0.0)], 1, 1),
        ([(1.0, -1.0), (1.0, -1.0)], 1, 0),
        ([(1.0, 1.0), (-1.0, -1.0)], 0, 1),
        ([(1.0, -1.0), (-1.0, 1.0)], 0, 0),
        ([(-1.0, -1.0), (1.0, 1.0)], 0, 0),
    ],
)
def test_reach_avoid_success_is_arriving_before_any_failure(model, kind, steps, safe, success):
    report = s3.evaluate(model, batch(kind, [Script(steps), Script(steps)]), 5, mode=s3.REACH_AVOID)
    assert (report.safe_rate, report.success_rate) == (safe, success)


def test_false_safe_rate_is_over_the_certified_starts(kind):
    model = quick("Safety", "A2C", Script([1.0]))
    # Of each four episodes the last is not certified, and the last two fail.
    model.network_value = lambda obs: torch.where(obs[:, 0] % 4 == 3, -1.0, 0.0)
    report = s3.evaluate(model, batch(kind, [Script([1.0] * 2, [1.0], [1.0, -1.0], [-1.0])]), 12)
    assert (report.n_certified, report.false_safe_rate) == (9, pytest.approx(1 / 3))


def test_a_cumulative_model_certifies_nothing_and_plays_past_negative_rewards():
    report = s3.evaluate(
        quick("Cumulative", "A2C", Script([1.0])), VecNormalize(batch("numpy", [Script([-1.0, 5.0])])), 3
    )
    assert (report.n_certified, report.false_safe_interval, report.mean_return) == (0, (0, 1), 4)


def test_max_ep_steps_cuts_episodes_and_starts_new_ones(model, kind):
    envs = [Script([1.0] * 3 + [-1.0]), Script([1.0, -1.0])]
    report = s3.evaluate(model, batch(kind, envs), 10, max_ep_steps=2)
    assert (report.safe_rate, report.mean_length) == (0.5, 2)


def test_an_endless_episode_is_reported(model, monkeypatch):
    monkeypatch.setattr(episodes, "ENDLESS", 20)
    with pytest.raises(s3.ContractError, match="max_ep_steps"):
        s3.evaluate(model, Script([1.0] * 50), 1)


def test_a_seed_leaves_the_global_generators_alone(model):
    before = torch.get_rng_state(), np.random.get_state()[1]
    assert s3.evaluate(model, CART, 5, seed=3, deterministic=False) != s3.evaluate(model, CART, 5, seed=4)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_array_equal(np.random.get_state()[1], before[1])


def test_training_starts_afresh_after_its_env_was_evaluated_on():
    env = Script([1.0] * 9)
    model = quick("Safety", "SAC", env).learn(4)
    s3.evaluate(model, env, 1)
    replay = model.learn(4, reset_num_timesteps=False).replay_buffer
    assert (replay.next_observations[:8, 0] - replay.observations[:8, 0]).tolist() == [[0, 1]] * 8


def test_refusals(model):
    with pytest.raises(s3.ContractError, match="Build the env as"):
        s3.evaluate(model, CAR)
    with pytest.raises(s3.ContractError, match="n_episodes >= 1"):
        s3.evaluate(model, CART, 0)
    with pytest.raises(s3.ContractError, match="l_x"):
        s3.evaluate(model, CART, mode=s3.REACH_AVOID)


def test_a_model_on_its_own_normalised_env_still_standardises():
    def carts():
        return s3.make_tensor_env("safety_sb3/DoubleIntegrator-v0", 16, wall=20.0, max_episode_steps=20)

    model = s3.SafetySAC1P("MlpPolicy", own := s3.TensorVecNormalize(carts()), seed=0).learn(2000)
    shield = s3.ValueFilter(model, 1e3)
    for player, settings in ((model, {}), (shield, {"nominal": model})):
        borrowed, bare = (s3.evaluate(player, env, 16, seed=1, **settings) for env in (own, carts()))
        assert borrowed.mean_return == pytest.approx(bare.mean_return, rel=1e-6)
    borrowed, bare = (s3.certify(model, env, 0.5, 0.5, seed=0, n_episodes=32) for env in (own, carts()))
    assert (borrowed.threshold, borrowed.weights_sha256) == (bare.threshold, bare.weights_sha256)
