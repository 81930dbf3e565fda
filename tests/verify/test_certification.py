import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.verify.binomial import trials_needed, upper_bound
from tests.known import Lottery, known, perfect_cart
from tests.toys import CART, Duel, Script, Tensorized, batch, quick, reference

X = torch.linspace(0, 1, 20_001)


def lottery(risk):
    env = Lottery(risk)
    return known(env, value=lambda obs: obs[:, 0], control=lambda obs: -torch.ones_like(obs)), env


def throttle(obs):
    return np.ones((len(obs), 1))


def test_the_bound_is_the_exact_binomial_one():
    assert trials_needed(1e-3, 1e-16) == 36_823
    for k, n in [(0, 10), (3, 50), (40, 5000)]:
        assert stats.binom.cdf(k, n, upper_bound(k, n, 0.01)) == pytest.approx(0.01)
    assert upper_bound(4, 4, 0.1) == upper_bound(0, 0, 0.1) == 1


RISKS = {
    "falls with the value": lambda x, _: 0.4 * (1 - x) ** 2,
    "just too high everywhere": lambda x, _: torch.full_like(x, 0.052),
    "high again at the top": lambda x, _: 0.02 + 0.3 * (x < 0.3) + 0.2 * (x > 0.9),
}


@pytest.mark.parametrize(
    ("name", "nominal"),
    [*((name, None) for name in RISKS), ("falls with the value", throttle), ("just too high everywhere", throttle)],
)
def test_wrong_certificates_are_as_rare_as_promised(name, nominal):
    (model, env), wrong, coverages = lottery(RISKS[name]), 0, []
    for seed in range(500):
        try:
            certificate = s3.certify(model, env, 0.05, 0.9, seed, nominal=nominal)
        except s3.CertificationError:
            continue
        assert certificate.failure_bound <= 0.05
        wrong += RISKS[name](X[certificate.threshold <= X], None).mean() > certificate.failure_bound
        coverages.append(certificate.coverage)
    assert stats.binomtest(int(wrong), 500, 0.1, alternative="greater").pvalue > 0.001
    if name == "falls with the value":
        # The rate above 1 - c is 0.4 c² / 3, which is 5% at c = 0.61. Refusing everything would pass the test above.
        assert len(coverages) > 480
        assert np.median(coverages) > (0.5 if nominal is None else 0.35)


def test_a_larger_sample_proves_a_lower_threshold():
    model, env = lottery(RISKS["falls with the value"])
    certificate = s3.certify(model, env, 0.05, 0.9, 0, n_episodes=200_000)
    assert certificate.threshold == pytest.approx(1 - 0.375**0.5, abs=0.012)
    assert certificate.coverage == pytest.approx(1 - certificate.threshold, abs=0.005)
    assert (certificate.n_episodes, certificate.n_selection, certificate.horizon) == (200_000, 50_000, 1)
    assert certificate == s3.certify(model, env, 0.05, 0.9, 0, n_episodes=200_000)


def test_the_closed_loop_is_certified_where_a_higher_threshold_is_worse():
    # The filter passes the proposal where x + 0.5 is at or above the threshold, and its fallback always fails.
    env = Lottery(lambda x, action: ((action < 0) | (x < 0.2)).float())
    model = known(
        env, q=lambda obs, a: obs[:, 0] - 0.25 * (a[:, 0] + 1) * (obs[:, 0] > 0.6), control=lambda o: 0 * o - 1
    )
    # Above 0.6 the proposal is valued x - 0.5, so that thresholds above 0.1 hand some of those starts to the fallback.
    with pytest.raises(s3.CertificationError, match="would not help"):
        s3.certify(model, env, 0.01, 0.99, 0, nominal=throttle)
    certificate = s3.certify(model, env, 0.17, 0.99, 0, nominal=throttle, n_episodes=40_000)
    t = certificate.threshold
    assert (max(0.2 - t, 0) + max(t - 0.1, 0)) / (1 - t) <= 0.17
    assert t < 0.2


@pytest.mark.parametrize(("with_q", "latch"), [(True, False), (False, False), (False, True)])
def test_a_reckless_driver_is_safe_from_certified_starts(with_q, latch):
    model, env = perfect_cart(with_q), s3.make_tensor_env(CART, 1000)
    certificate = s3.certify(model, env, 0.02, 0.9, 0, nominal=throttle, latch=latch, horizon=70)
    assert (certificate.nominal, certificate.latch, certificate.failure) == ("throttle", latch, "g < 0")
    # A filter that judges the state needs room for one bad step.
    assert certificate.threshold < 0.03 if with_q else 0.03 < certificate.threshold < 0.3
    shield = s3.ValueFilter(model, certificate=certificate)
    episodes = s3.record_trajectories(throttle, env, 1000, 1, shield=shield, max_ep_steps=70)
    inside = [episode.failed for episode in episodes if model.value(episode.observations[0]) >= certificate.threshold]
    assert len(inside) > 350
    assert np.mean(inside) <= 0.02


def test_a_filter_threshold_can_lie_far_below_every_start():
    model = perfect_cart(with_q=True)
    env = s3.with_starts(s3.make_tensor_env(CART, 500), [[0.0, 0.0]])
    certificate = s3.certify(model, env, 0.05, 0.9, 0, nominal=throttle, horizon=60)
    assert certificate.threshold < 0.05
    assert certificate.coverage == 1


def test_it_says_what_would_suffice():
    model, env = lottery(lambda x, _: torch.full_like(x, 0.035))
    with pytest.raises(s3.CertificationError, match="needs 688 certified starts"):
        s3.certify(model, env, 0.01, 0.999, n_episodes=687)
    with pytest.raises(s3.CertificationError, match="too small") as error:
        s3.certify(model, env, 0.05, 0.9999, 0, n_episodes=500)
    enough = int(str(error.value).split("n_episodes=")[1].split()[0])
    assert s3.certify(model, env, 0.05, 0.9999, 0, n_episodes=4 * enough).coverage > 0.9
    with pytest.raises(s3.CertificationError, match=r"would not help.*epsilon=0\.0[45]"):
        s3.certify(model, env, 0.005, 0.9, 0)


def scripted(kind, *episodes, prefix="Safety"):
    env = batch(kind, [Script(*episodes) for _ in range(4)])
    return known(env, value=lambda obs: torch.ones(len(obs)), prefix=prefix), env


SMALL = {"epsilon": 0.2, "confidence": 0.9, "n_episodes": 16}


def test_the_horizon_is_the_time_limit_that_the_env_shows(kind):
    model, env = scripted(kind, [1, 1, 1])
    assert s3.certify(model, env, **SMALL).horizon == 3
    with pytest.raises(s3.ContractError, match="Pass horizon=3"):
        s3.certify(model, env, horizon=4, **SMALL)
    model, env = scripted(kind, [1, 1, -1])
    with pytest.raises(s3.ContractError, match="no time limit"):
        s3.certify(model, env, **SMALL)
    assert s3.certify(model, env, horizon=2, **SMALL).n_failures == 0
    with pytest.raises(s3.CertificationError):
        s3.certify(model, env, horizon=3, **SMALL)


def test_the_declared_limit_is_counted_in_the_steps_that_the_model_takes():
    def env():
        return s3.with_starts(gym.make(CART, max_episode_steps=12), [[0.0, 0.0]])

    model = perfect_cart(with_q=False)
    assert s3.certify(model, env(), **SMALL).horizon == 12
    assert s3.certify(model, s3.repeat_actions(env(), 4), **SMALL).horizon == 3


def test_not_arriving_fails_the_learned_controller_and_not_the_closed_loop(kind):
    model, env = scripted(kind, [(1, -1), (1, -1)], prefix="ReachAvoid")
    with pytest.raises(s3.CertificationError):
        s3.certify(model, env, **SMALL)
    assert s3.certify(model, env, nominal=throttle, **SMALL).failure == "g < 0"
    model, env = scripted(kind, [(1, 1), (-1, -1)], prefix="ReachAvoid")
    assert "target" in s3.certify(model, env, horizon=2, **SMALL).failure
    with pytest.raises(s3.CertificationError):
        s3.certify(model, env, horizon=2, nominal=throttle, **SMALL)


def test_the_adversary_plays_and_is_named(duo):
    env = s3.with_starts(reference(duo, "tensor", 16, CART, disturbance=20.0), [[0.0, 0.0]])
    model = quick("Safety", duo, env).learn(256)
    assert s3.certify(model, env, horizon=10, adversary="none", **SMALL).adversary == "none"
    assert s3.certify(model, env, horizon=2, adversary="learned", **SMALL).adversary == "learned"
    assert s3.certify(model, env, horizon=2, **SMALL).adversary.endswith("the strongest of 5 that were tried")
    for nominal in (None, throttle):
        with pytest.raises(s3.CertificationError):
            s3.certify(model, env, horizon=10, adversary=[20.0], nominal=nominal, **SMALL)


def test_a_nominal_controller_sees_the_envs_units_once():
    def env():
        return s3.TensorVecNormalize(s3.with_starts(s3.make_tensor_env(CART, 8), [[0.5, 0.0], [0.7, 0.0]]))

    model, seen = quick("Safety", "PPO", env()).learn(128), []

    def nominal(obs):
        seen.append(obs[:, 0])
        return 0 * obs[:, :1]

    for arena in (env(), env().venv):
        s3.certify(model, arena, 0.5, 0.5, horizon=1, nominal=nominal, n_episodes=16)
    np.testing.assert_allclose(np.unique(np.round(seen, 1)), [0.5, 0.7])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": 0}, "between 0 and 1"),
        ({"confidence": 99.9}, "between 0 and 1"),
        ({"horizon": 0}, "whole number"),
        ({"latch": True}, "nominal="),
        ({"adversary": "worst"}, "one adversary"),
        ({"nominal": 3}, "not a controller"),
        ({"nominal": lambda obs: 1.0}, "a row for each"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.certify(*lottery(RISKS["falls with the value"]), **settings)


def test_a_cumulative_model_is_refused():
    env = Tensorized([Script([1])])
    with pytest.raises(s3.ContractError, match="sum of rewards"):
        s3.certify(quick("Cumulative", "PPO", env), env)


def test_a_model_that_has_made_no_update_is_not_certified():
    env = s3.make_tensor_env(CART, 16)
    for nominal in (None, throttle):
        with pytest.raises(s3.CertificationError, match="made no update"):
            s3.certify(quick("Safety", "PPO", env), env, horizon=1, nominal=nominal, **SMALL)


def test_episodes_that_the_env_ends_early_are_owned_up_to():
    env = batch("numpy", [Duel(lambda x, u, d: 1.0) for _ in range(4)])
    model, settings = quick("Safety", "PPO2P", env).learn(64), SMALL | {"horizon": 5, "adversary": "learned"}
    with pytest.raises(s3.ContractError, match="early_end="):
        s3.certify(model, env, **settings)
    certificate = s3.certify(model, env, seed=0, early_end="safe", **settings)
    assert f"{certificate.n_certified} were ended early" in str(certificate)


def test_an_adversary_that_did_not_play_is_not_named(duo):
    model = quick("Safety", duo, reference(duo, "tensor", env_id=CART)).learn(64)
    calm = s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0]])
    assert s3.certify(model, calm, horizon=1, **SMALL).adversary == "none"
    assert s3.record_trajectories(model, calm, 1, max_ep_steps=1)[0].actions.shape == (1, 1)


def test_a_stock_nominal_model_gets_its_wrappers_statistics(monkeypatch):
    env = VecNormalize(reference("PPO", "numpy", env_id=CART))
    env.obs_rms.mean, env.obs_rms.var = np.array([0.5, 1.0]), np.array([1.0, 4.0])
    nominal, seen = PPO("MlpPolicy", env, device="cpu"), []
    monkeypatch.setattr(nominal, "predict", lambda obs, deterministic: (seen.append(obs) or 0 * obs[:, :1], None))
    arena = s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0]])
    s3.certify(perfect_cart(with_q=True), arena, horizon=1, nominal=nominal, **SMALL)
    np.testing.assert_allclose(seen[0], np.full((16, 2), -0.5), atol=1e-6)
