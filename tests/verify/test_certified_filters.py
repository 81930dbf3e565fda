"""Certificates of filters: what they record, and the claims that they refuse to make."""

import dataclasses
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from scipy import stats
from stable_baselines3.common.vec_env import DummyVecEnv

import safety_sb3 as s3
from safety_sb3.shield.provenance import identify_env
from tests.known import Lottery, known, perfect_cart
from tests.toys import CART, quick

SYSTEM = s3.envs.DoubleIntegrator()
SMALL = {"epsilon": 0.2, "confidence": 0.9, "seed": 0, "n_episodes": 64, "horizon": 3}
X = (np.arange(4000, dtype=np.float32)[:, None] + 0.5) / 4000


def throttle(obs):
    return np.ones((len(obs), 1))


def calm(n=16, **kwargs):
    return s3.with_starts(s3.make_tensor_env(CART, n, **kwargs), spaces.Box(-0.1, 0.1, (2,)))


def cart_step(obs, action):
    after = SYSTEM.step(obs, action[:, 0])
    return after, SYSTEM.g(after)


KINDS = {
    "barrier": lambda model, **kwargs: s3.BarrierFilter(model, **kwargs),
    "rollout": lambda model, **kwargs: s3.RolloutFilter(model, lambda x, a: (x, x[:, 0] - 0.1 * a[:, 0]), 1, **kwargs),
    "given threshold": lambda model, **kwargs: s3.BarrierFilter(model, **kwargs or {"threshold": 0.5}),
}
RISKS = {
    "falls": lambda x, a: 0.25 * (1 - x) ** 2 * (1 + 0.5 * a),
    "just too high": lambda x, a: torch.full_like(x, 0.052),
}


@pytest.mark.parametrize("risk", RISKS)
@pytest.mark.parametrize(("name", "nominal"), [*((name, throttle) for name in KINDS), ("barrier", "hostile")])
def test_wrong_certificates_of_each_kind_are_as_rare_as_promised(name, nominal, risk):
    # What a hostile driver does is random, so there the truth is known only if the action does not matter.
    chance = RISKS[risk] if nominal is throttle else lambda x, a: RISKS[risk](x, 0 * a)
    env, wrong, n_made = Lottery(chance), 0, 0
    model = known(env, q=lambda x, a: x[:, 0] - 0.05 * (a[:, 0] + 1), control=lambda x: -torch.ones_like(x))
    for seed in range(120):
        try:
            certificate = s3.certify(KINDS[name](model), env, 0.05, 0.9, seed, nominal=nominal)
        except s3.CertificationError:
            continue
        starts = X[certificate.threshold <= X[:, 0]]
        actions = KINDS[name](model, threshold=certificate.threshold)(starts, throttle(starts))[0]
        wrong += chance(torch.tensor(starts[:, 0]), torch.tensor(actions[:, 0])).mean() > certificate.failure_bound
        n_made += 1
    assert stats.binomtest(int(wrong), 120, 0.1, alternative="greater").pvalue > 0.001
    assert n_made > 110 or risk == "just too high"


def test_the_filter_is_rebuilt_from_its_certificate_and_no_other_is(tmp_path):
    model = perfect_cart(with_q=True)
    proved = s3.BarrierFilter(model, kappa=0.6, latch=True, emergency_action=[-0.5])
    s3.certify(proved, calm(), nominal=throttle, **SMALL).save(tmp_path / "c.json")
    certificate = s3.Certificate.load(tmp_path / "c.json", model)
    shield = s3.BarrierFilter(model, certificate=certificate)
    assert (shield.kappa, shield.latch, shield.threshold, shield.is_certified) == (0.6, True, certificate.threshold, 1)
    assert (proved.threshold, proved.certificate, proved.n_decisions) == (None, None, 0)
    with pytest.raises(s3.ContractError, match=r"'kappa': 0\.6"):
        s3.BarrierFilter(model, kappa=0.8, certificate=certificate)
    with pytest.raises(s3.ContractError, match="covers no ValueFilter"):
        s3.ValueFilter(model, certificate=certificate)
    shield.kappa = 0.1
    with pytest.raises(s3.ContractError, match="kappa"):
        shield([0, 0], [0])


def test_a_rollout_filter_is_certified_with_its_horizon_and_dynamics():
    model = perfect_cart(with_q=False)
    certificate = s3.certify(s3.RolloutFilter(model, cart_step, 4), calm(), nominal=throttle, **SMALL)
    assert s3.RolloutFilter(model, cart_step, certificate=certificate).horizon == 4
    with pytest.raises(s3.ContractError, match="dynamics"):
        s3.RolloutFilter(model, lambda obs, _: (obs, obs[:, 0]), certificate=certificate)


def test_the_drivers_share_and_late_failures_are_counted():
    env = s3.with_starts(s3.make_tensor_env(CART, 64), [[0.0, 0.0]])
    shield, settings = s3.ValueFilter(perfect_cart(with_q=True), 0.01), SMALL | {"horizon": 60}
    certificate = s3.certify(shield, env, nominal=throttle, **settings)
    (episode,) = s3.record_trajectories(throttle, env, 1, shield=shield, max_ep_steps=60)
    assert 0.3 < certificate.driver_share == pytest.approx(1 - episode.intervened.mean())
    assert "no failure came in the second half" in str(certificate)
    # Nothing is filtered, and one start in 16 reaches the wall, at step 29 of 40.
    env = s3.with_starts(s3.make_tensor_env(CART, 64), [[0.0, 0.0], *[[-0.9, -0.2]] * 15])
    settings |= {"horizon": 40, "n_episodes": 640}
    certificate = s3.certify(s3.ValueFilter(shield.model, -9), env, nominal=throttle, **settings)
    assert certificate.n_late_failures == certificate.n_failures > 0
    assert "still arriving" in str(certificate)


def test_a_hostile_driver_finds_the_boast_that_a_calm_one_does_not():
    def q(obs, actions):
        return SYSTEM.true_value(SYSTEM.step(obs, actions[:, 0])) + 0.3

    model = known(calm(), q=q, control=lambda obs: (-obs[:, 1:] / 0.05).clamp(-1, 1))
    calmly, hostile = (
        s3.certify(s3.BarrierFilter(model), calm(256), 0.05, 0.9, 0, nominal=nominal, horizon=80, n_episodes=256)
        for nominal in (lambda obs: -obs[:, :1] - obs[:, 1:], "hostile")
    )
    assert calmly.threshold < 0.1
    assert 0.28 < hostile.threshold < 0.45
    assert hostile.nominal == "hostile"


class Clock:
    """A driver whose memory is the steps since its last reset."""

    def __init__(self):
        self.steps, self.longest = np.zeros(16), 0

    def reset(self, indices):
        self.steps[indices] = 0

    def __call__(self, obs):
        self.steps += 1
        self.longest = max(self.longest, self.steps.max())
        return 0 * obs[:, :1]


def test_a_drivers_memory_is_cleared_with_each_episode():
    shield = s3.BarrierFilter(perfect_cart(with_q=True), 0)
    s3.certify(shield, calm(), nominal=(clock := Clock()), **SMALL)
    assert clock.longest == 3
    s3.evaluate(shield, calm(max_episode_steps=5), 64, nominal=(clock := Clock()))
    assert clock.longest == 5


def test_a_driver_with_memory_and_no_reset_is_refused():
    class Forgetful(Clock):
        reset = None

        def __call__(self, obs):
            return super().__call__(obs) + 0.1 * self.steps[:, None]

    with pytest.raises(s3.ContractError, match="carried from one episode into the next"):
        s3.evaluate(Forgetful(), calm(max_episode_steps=5), 16)


def test_a_recurrent_model_keeps_its_state_within_an_episode_only():
    driver = RecurrentPPO("MlpLstmPolicy", gym.make(CART), policy_kwargs={"lstm_hidden_size": 4}, seed=0, device="cpu")
    env = s3.with_starts(s3.make_tensor_env(CART, 1, max_episode_steps=4), [[0.3, 0.2]])
    for episode in s3.record_trajectories(driver, env, 2):
        state = None
        for obs, taken in zip(episode.observations, episode.actions, strict=False):
            action, state = driver.predict(obs, state, deterministic=True)
            np.testing.assert_allclose(taken, action, rtol=1e-4)


def test_a_driver_that_gives_only_nan_is_refused():
    with pytest.raises(s3.ContractError, match="NaN"):
        s3.certify(perfect_cart(with_q=True), calm(), nominal=lambda obs: np.nan * obs[:, :1], **SMALL)


class Stubborn(gym.Wrapper):
    """It ignores the seed that it is given, and draws its start from `next_seed()`."""

    def __init__(self, next_seed):
        super().__init__(gym.make(CART))
        self.next_seed = next_seed

    def reset(self, **_):
        return self.env.reset(seed=self.next_seed())


def test_envs_that_return_to_a_start_of_their_own_are_refused():
    env = DummyVecEnv([lambda i=i: Stubborn(lambda: i) for i in range(16)])
    with pytest.raises(s3.ContractError, match="repeats starts of its own"):
        s3.certify(perfect_cart(with_q=True), env, **SMALL)
    with pytest.warns(UserWarning, match="no intervals"):
        s3.evaluate(perfect_cart(with_q=True), env, 160, max_ep_steps=2)


def test_of_envs_that_share_a_seed_only_one_is_counted():
    counters = [iter(range(10**6)) for _ in range(8)]
    env = DummyVecEnv([lambda counter=counter: Stubborn(counter.__next__) for counter in counters])
    with pytest.warns(UserWarning, match="Only the first copy"):
        certificate = s3.certify(perfect_cart(with_q=True), env, **SMALL)
    assert next(counters[0]) >= certificate.n_episodes + certificate.n_selection
    with pytest.raises(s3.ContractError, match="seed of its own"):
        s3.certify(perfect_cart(with_q=True), env, 1e-4)


def test_a_certificate_of_the_controller_does_not_vouch_for_a_filter():
    model = perfect_cart(with_q=True)
    with pytest.raises(s3.ContractError, match="made without nominal"):
        s3.ValueFilter(model, certificate=s3.certify(model, calm(), **SMALL))
    with pytest.raises(s3.ContractError, match="nominal="):
        s3.certify(s3.BarrierFilter(model), calm(), **SMALL)


def test_a_certified_filter_on_another_env_is_refused():
    model, box = perfect_cart(with_q=True), spaces.Box(-0.1, 0.1, (2,))
    shield = s3.BarrierFilter(model, certificate=s3.certify(s3.BarrierFilter(model), calm(), nominal=throttle, **SMALL))
    with warnings.catch_warnings(action="error"):
        s3.with_filter(calm(3), shield)
        s3.with_filter(s3.with_starts(CART, box), shield)
    for other in (calm(wall=0.5), s3.make_tensor_env(CART, 2), s3.with_starts(CART, spaces.Box(-0.1, 0.2, (2,)))):
        with pytest.raises(s3.ContractError, match="says nothing of this env"):
            s3.with_filter(other, shield)


def test_margins_that_differ_only_in_an_operator_read_differently():
    margins = [lambda s: 1 + s[..., 0], lambda s: 1 - s[..., 0], lambda s: 1 - (-s[..., 0]), lambda s: 1 + s[..., 0]]
    *names, again = (identify_env(s3.with_margins(s3.make_tensor_env(CART, 1), g)) for g in margins)
    assert len(set(names)) == 3
    assert again == names[0]


def test_starts_and_confidences_that_differ_read_differently():
    model = perfect_cart(with_q=True)
    first, second = (
        s3.certify(model, s3.with_starts(s3.make_tensor_env(CART, 16), spaces.Box(-edge, edge, (2,))), **SMALL)
        for edge in (0.1, 0.2)
    )
    assert ("0.2" in first.starts, "0.2" in second.starts) == (False, True)
    assert "With 99.99999% confidence" in str(dataclasses.replace(first, confidence=1 - 1e-7))
    assert "100" not in str(dataclasses.replace(first, coverage=0.99999)).split("coverage")[1][:20]


@pytest.mark.parametrize("change", ["activation", "bounds", "load_from_vector"])
def test_all_that_decides_an_action_is_in_the_fingerprint(change):
    model = quick("Safety", "SAC", calm()).learn(64)
    certificate = s3.certify(s3.BarrierFilter(model), calm(), nominal=throttle, **SMALL)
    if change == "load_from_vector":
        model.policy.load_from_vector(model.policy.parameters_to_vector() * 1.01)
        with pytest.raises(s3.ContractError, match="other weights"):
            s3.BarrierFilter(model, certificate=certificate)
        return
    env = gym.wrappers.RescaleAction(gym.make(CART), np.float32(-2), np.float32(2)) if change == "bounds" else calm()
    other = quick("Safety", "SAC", env, policy_kwargs={} if change == "bounds" else {"activation_fn": torch.nn.ELU})
    other.policy.load_state_dict(model.policy.state_dict())
    with pytest.raises(s3.ContractError, match="other activations, action bounds"):
        certificate.check(other)


def test_progress_is_shown_when_asked_for(capsys):
    s3.certify(perfect_cart(with_q=True), calm(), progress_bar=True, **SMALL)
    assert "starts" in capsys.readouterr().err


def test_evaluate_counts_what_a_recording_shows():
    shield, env = s3.ValueFilter(perfect_cart(with_q=True), 0.05), calm(8, max_episode_steps=60)
    report = s3.evaluate(shield, env, 8, 0, nominal=throttle)
    episodes = s3.record_trajectories(throttle, env, 8, 0, shield=shield)
    flags, actions = np.array([one.intervened for one in episodes]), np.array([one.actions for one in episodes])
    assert report.intervention_rate == pytest.approx(flags.mean())
    assert report.switch_rate == pytest.approx(np.diff(flags).sum() / flags.size)
    assert report.action_change == pytest.approx(np.abs(np.diff(actions, axis=1)).mean())
    assert (report.safe_rate, s3.evaluate(throttle, env, 8).safe_rate) == (1, 0)
    margin, control = s3.plot_episode(episodes[0], shield).axes
    np.testing.assert_allclose(margin.lines[0].get_ydata(), episodes[0].g)
    proposed, taken, shaded = (patch.get_data().values for patch in control.patches)
    np.testing.assert_array_equal([proposed, taken, shaded], [np.ones(60), actions[0, :, 0], flags[0]])
