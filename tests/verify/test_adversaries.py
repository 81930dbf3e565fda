"""Playing a controller against chosen disturbances."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from tests.toys import Duel, Noise, batch, quick, reference


def gusts(kind="numpy", n=1):
    """Lost where the disturbance, within [-0.01, 0.03], exceeds x / 100."""
    return batch(kind, [Duel(lambda x, u, d: x - 100 * d) for _ in range(n)])


@pytest.mark.parametrize(
    ("adversary", "expected"),
    [("none", 0.5), (None, 0.5), ("random", 0.25), ([-0.005], 0.75), (lambda obs: obs / 100 - 1e-5, 1), ([7.0], 0)],
)
def test_scripted_adversaries(duo, kind, adversary, expected):
    report = s3.evaluate(quick("Safety", duo, Duel()), gusts(kind, 20), 600, seed=0, adversary=adversary)
    assert report.success_rate == pytest.approx(expected, abs=0.07)


def test_learned_is_the_default_and_another_model_can_stand_in(duo):
    model, other = (quick("Safety", duo, Duel(), seed=seed).learn(64) for seed in (0, 1))
    for adversary, source in (("auto", model), ("learned", model), (other, other)):
        env = Duel()
        s3.evaluate(model, env, 5, adversary=adversary)
        expected = source.predict_disturbance(np.array(env.starts)[:, None])
        np.testing.assert_allclose(np.array(env.received)[:, 1:], expected, atol=1e-7)


def test_a_model_as_adversary_sees_observations_as_it_did_in_training(duo):
    wrapper = VecNormalize(gusts(n=2), norm_reward=False)
    wrapped, bare = quick("Safety", duo, wrapper).learn(64), quick("Safety", duo, Duel()).learn(64)
    for model, other, seen in ((bare, wrapped, wrapper.normalize_obs), (wrapped, bare, lambda obs: obs)):
        env = Duel()
        s3.evaluate(model, env, 5, adversary=other)
        expected = other.predict_disturbance(seen(np.array(env.starts)[:, None]))
        np.testing.assert_allclose(np.array(env.received)[:, 1:], expected, atol=1e-7)


def test_a_function_as_adversary_sees_the_envs_units(kind):
    normalize = s3.TensorVecNormalize if kind == "tensor" else lambda env: VecNormalize(env, norm_reward=False)
    model, env = quick("Safety", "SAC2P", normalize(gusts(kind, 2))).learn(64), Duel()
    s3.evaluate(model, batch(kind, [env]), 5, adversary=lambda obs: obs / 100)
    np.testing.assert_allclose(np.array(env.received)[:, 1], np.array(env.starts) / 100, rtol=1e-5)


def test_worst_is_the_lowest_over_the_archive():
    def env(n):
        return batch("numpy", [Duel(lambda x, u, d: x + 1 - 100 * d) for _ in range(n)])

    model = quick("Safety", "PPO2P", env(4), leaderboard_freq=64).learn(192)
    for member, push in zip(model.leaderboard.dstbs, [-0.5, 0.5, 0.0], strict=True):
        member.agent["actor.action_net.weight"].zero_()
        member.agent["actor.action_net.bias"].fill_(push)
    archive = [lambda obs, act=act: act(obs).numpy() for act in model._archived_disturbances()]
    rates = [s3.evaluate(model, env(20), 400, 0, adversary=a).success_rate for a in ["worst", *archive]]
    # The disturbances are 0, 0.02 and 0.01, and x is uniform from -1 to 1.
    assert rates == pytest.approx([0, 1, 0, 0.5], abs=0.1)


@pytest.mark.parametrize(
    ("family", "adversary", "message"),
    [
        ("PPO2P", "worst", "use_leaderboard=True"),
        ("PPO", "learned", "two-player model"),
        ("PPO2P", "evil", "no disturbance"),
        ("PPO2P", lambda obs: np.zeros((4, 2)), r"shape \(4, 2\)"),
        ("PPO2P", lambda obs: np.full((4, 1), np.nan), "nan"),
    ],
)
def test_an_adversary_that_is_not_there(family, adversary, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.evaluate(
            quick("Safety", family, reference(family, "tensor")),
            reference("PPO2P", "tensor"),
            4,
            0,
            adversary=adversary,
        )


@pytest.mark.parametrize("controller", ["one player", "two players", "function"])
def test_the_attack_finds_the_known_best_response(controller):
    # Only a disturbance on the side that x is on does harm, and it is enough where |x| > 0.5.
    def game(n):
        return batch("numpy", [Duel(lambda x, u, d: 0.5 - x * d, (2, -1), (10, 1)) for _ in range(n)])

    victim = {
        "one player": quick("Safety", "SAC", Noise(spaces.Box(-1, 1, (1,)), spaces.Box(2, 10, (1,)))),
        "two players": quick("Safety", "PPO2P", game(1)),
        "function": lambda obs: np.full((len(obs), 1), 3.0),
    }[controller]
    before = None if controller == "function" else victim.policy.parameters_to_vector()
    result = s3.best_response_attack(victim, game(16), 8000, 800, n_steps=32, batch_size=128)
    assert result.success_rate == pytest.approx(0.5, abs=0.07)
    assert np.sign(result.adversary([[-0.9], [0.9]])).tolist() == [[-1], [1]]
    assert before is None or (victim.policy.parameters_to_vector() == before).all()


def test_sb3s_evaluation_runs_on_a_fixed_disturbance(duo, kind):
    envs = [Duel(lambda x, u, d: 100 * d)]
    model = quick("Safety", duo, Duel())
    callback = EvalCallback(s3.FixedDisturbance(batch(kind, envs), [0.02], 1), eval_freq=8, verbose=0, warn=False)
    model.learn(16, callback)
    assert callback.last_mean_reward == pytest.approx(2)
    evaluate_policy(model, s3.FixedDisturbance(batch(kind, envs), model), 1, warn=False)
    assert envs[0].received[-1][1] == pytest.approx(model.predict_disturbance(envs[0].starts[-1:]).item())


def test_a_one_player_learner_trains_against_a_fixed_disturbance(kind):
    game = Duel()
    model = quick("Safety", "SAC", s3.FixedDisturbance(batch(kind, [game]), lambda obs: 0.01 * obs, 1)).learn(32)
    (controls, disturbances), starts = np.array(game.received).T, np.array(game.starts)
    np.testing.assert_allclose(disturbances, 0.01 * starts, rtol=1e-5)
    # It learns from its own part of the action, and from the margin that both parts caused.
    np.testing.assert_allclose(6 + 4 * model.replay_buffer.actions[:32].ravel(), controls, rtol=1e-5)
    np.testing.assert_allclose(model.replay_buffer.rewards[:32].ravel(), controls - 6, atol=1e-5)


@pytest.mark.parametrize("tool", [s3.evaluate, s3.record_trajectories])
def test_an_adversary_with_a_clock_is_refused_against_a_function_too(tool):
    calls = [0]

    def early_gust(obs):
        calls[0] += 1
        return np.full((len(obs), 1), 0.03 * (calls[0] < 3))

    with pytest.raises(s3.ContractError, match="depends on time"):
        tool(np.zeros_like, gusts(), 200, adversary=early_gust)
