"""Ways in which a sample could look safer than the truth."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import safety_sb3 as s3
from tests.known import Lottery, Wall
from tests.toys import Duel, batch

PROOF = {"epsilon": 0.05, "confidence": 0.9, "seed": 0, "n_episodes": 600}


class Walk(s3.TensorVecEnv):
    """Four steps from `x`, uniform in [0, 1]. `outcome(x, step, actions)` gives `g`, and where the episode ends."""

    max_episode_steps = 4

    def __init__(self, outcome, n=100):
        super().__init__(n, spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))
        self.outcome = outcome

    def reset(self):
        self.x, self.t = torch.rand(self.num_envs), torch.zeros(self.num_envs)
        return self.x[:, None]

    def step_tensor(self, actions):
        g, ends = self.outcome(self.x, t := self.t + 1, actions[:, 0])
        dones = (ends := ends | (g < 0)) | (t == 4)
        self.x, self.t = torch.where(dones, torch.rand(self.num_envs), self.x), t * ~dones
        return self.x[:, None], g, dones, dones & ~ends, None


@pytest.mark.parametrize("nominal", [None, "random"])
def test_an_early_end_means_what_the_user_says(nominal):
    # Those that are valued below 0.3 end early.
    env = Walk(lambda x, t, _: (1 + x, (x > 0.7) & (t == 2)))
    model = Wall() if nominal is None else s3.ValueFilter(Wall(), 0)
    certify = partial(s3.certify, env=env, nominal=nominal, **PROOF)
    with pytest.raises(s3.ContractError, match=r"after 2 steps.*early_end='safe'"):
        certify(model)
    with pytest.raises(s3.ContractError, match="'safe' or 'failure'"):
        certify(model, early_end="fine")
    landed = certify(model, early_end="safe")
    assert (landed.early_end, landed.n_failures) == ("safe", 0)
    assert landed.n_ended_early / landed.n_certified == pytest.approx(0.3, abs=0.06)
    assert f"{landed.n_ended_early} were ended early" in str(landed)
    crashed = certify(Wall(), early_end="failure")
    assert (0.3 - crashed.threshold) / (1 - crashed.threshold) <= 0.05
    assert (crashed.coverage > 0.5, crashed.n_ended_early) == (True, 0)
    assert certify(model, horizon=2).n_ended_early == 0


def test_evaluate_calls_an_early_end_safe_only_if_the_user_does():
    env = Walk(lambda x, t, _: (1 + x, (x > 0.7) & (t == 2)))
    for tool in (s3.evaluate, s3.plot_reliability):
        with pytest.raises(s3.ContractError, match=r"after 2 steps.*early_end='safe'"):
            tool(Wall(), env, 500, 0)
    landed, crashed = (s3.evaluate(Wall(), env, 500, 0, early_end=meaning) for meaning in ("safe", "failure"))
    assert landed.n_ended_early == crashed.n_ended_early == pytest.approx(150, abs=30)
    assert landed.safe_rate == 1
    assert crashed.safe_rate == crashed.success_rate == pytest.approx(1 - crashed.n_ended_early / 500)
    assert "counted as failures" in str(crashed)
    proof = s3.certify(s3.ValueFilter(Wall(), 0), env, nominal="random", early_end="safe", **PROOF)
    shield = s3.ValueFilter(Wall(), certificate=proof)
    assert s3.evaluate(shield, env, 500, 0, nominal="random").safe_rate == 1
    report = s3.evaluate(shield, env, 500, 0, nominal="random", early_end="failure")
    assert report.safe_rate == report.safe_rate_alone == pytest.approx(0.7, abs=0.06)


@pytest.mark.parametrize("mode", ["safety", "reach-avoid"])
def test_an_arrival_is_no_early_end(mode):
    class Arriving(Walk):
        def step_tensor(self, actions):
            return *super().step_tensor(actions)[:4], torch.full((self.num_envs,), self.l)

    env = Arriving(lambda x, t, _: (1 + x, t == 2))
    env.l = 0.1
    assert s3.evaluate(Wall(), env, 100, 0, mode=mode).safe_rate == 1
    if mode == "reach-avoid":
        env.l = -0.1
        assert s3.evaluate(Wall(), env, 100, 0, mode=mode).safe_rate == 0


def test_refine_calls_an_early_end_won_only_if_the_user_does():
    env = Walk(lambda x, t, _: (1 + 0 * x, (x > 0.7) & (t == 2)), 512)
    refine, x = partial(s3.refine, Wall(), env, effort=0.1, steps=60_000, improve=False), torch.tensor([[0.5], [0.9]])
    with pytest.raises(s3.ContractError, match=r"after 2 steps.*early_end='safe'"):
        refine()
    assert (refine(early_end="failure").value(x) >= 0).tolist() == [True, False]
    assert (refine(early_end="safe").value(x) >= 0).tolist() == [True, True]


def gusty(step, draws, level=1.0):
    """One normal gust, which fails the episode if it is above `level`."""
    return Walk(lambda x, t, _: (torch.where(t == step, level - torch.randn(draws) + 0.01 * x, 9 + x), x < 0))


@pytest.mark.parametrize("step", [1, 3])
def test_noise_that_the_copies_share_proves_nothing(step):
    # 16% fail. Taken as independent, six rounds without a failure would prove 1%, and a third of the seeds have that.
    for seed in range(6):
        with pytest.raises(s3.ContractError, match="share their"):
            s3.certify(Wall(), gusty(step, 1), 0.01, 0.9, seed, n_episodes=2400 if step == 1 else 600)
    certificate = s3.certify(Wall(), gusty(step, 100, 2.5), **PROOF)
    assert stats.norm.sf(2.5) < certificate.failure_bound < 0.05


def test_one_round_is_never_the_whole_sample():
    (env := gusty(3, 1, 5.0)).num_envs = 1000
    with pytest.raises(s3.ContractError, match="share their luck"):
        s3.certify(Wall(), env, **PROOF)


CALLS = [0]


def global_clock(obs):
    CALLS[0] += 1
    return np.full((len(obs), 1), np.cos(CALLS[0]))


def closed_clock():
    t = 0

    def driver(obs):
        nonlocal t
        return np.full((len(obs), 1), float((t := t + 1) < 3))

    return driver


class Counter:
    n = 0

    def __call__(self, obs):
        self.n += 1
        return self.answer(obs)

    def answer(self, obs):
        return obs


class Clock(Counter):
    """Full throttle at its second call, and never again."""

    def answer(self, obs):
        return np.full((len(obs), 1), float(self.n == 2))


class Predictor(Clock):
    def predict(self, obs, deterministic):
        return self(obs), None


CLOCKS = {
    "object": Clock,
    "method": lambda: Clock().__call__,
    "model": Predictor,
    "closure": closed_clock,
    "global": lambda: global_clock,
    "partial": lambda: partial(lambda clock, obs: clock(obs), Clock()),
}


def calm():
    return Walk(lambda x, t, _: (1 + x, x < 0))


@pytest.mark.parametrize("make", CLOCKS.values(), ids=CLOCKS)
def test_a_driver_with_a_clock_and_no_reset_is_refused(make):
    shield = s3.ValueFilter(Wall(), -9)
    for use in (
        lambda: s3.certify(shield, calm(), nominal=make(), **PROOF),
        lambda: s3.evaluate(shield, calm(), 200, nominal=make()),
        lambda: s3.evaluate(make(), calm(), 200),
    ):
        with pytest.raises(s3.ContractError, match=r"reset\(indices\)"):
            use()


def test_a_driver_may_count_its_calls_or_be_random():
    def noisy(obs):
        return rng.uniform(-1, 1, obs.shape)

    shield, rng = s3.ValueFilter(Wall(), -9), np.random.default_rng(0)
    for driver in (Counter(), noisy):
        assert s3.certify(shield, calm(), nominal=driver, **PROOF).driver_share == 1


def test_a_reset_of_all_rows_at_once_gives_every_episode_its_own_time():
    class Rewound(Clock):
        def reset(self):
            self.n = 0

    # Those from above 0.8 end at once, and of the others, those from above 0.4 fail at full throttle in step 2.
    env = Walk(lambda x, t, a: (1 - 2.0 * ((x > 0.4) & (t == 2) & (a > 0)), x > 0.8))
    assert s3.evaluate(Rewound(), env, 1000, 0, early_end="safe").safe_rate == pytest.approx(0.6, abs=0.05)


def duels(payoff):
    return batch("numpy", [Duel(payoff, (-1, -1), (1, 1)) for _ in range(32)])


def test_an_adversary_with_a_clock_is_refused():
    with pytest.raises(s3.ContractError, match="depends on time into the env"):
        s3.certify(Wall(), duels(lambda x, u, d: 1), horizon=1, adversary=Clock(), **PROOF)


class Timid(Wall):
    """Its own adversary never pushes."""

    def __init__(self):
        super().__init__()
        self.disturbance_space = spaces.Box(-1, 1, (1,))

    def disturbance(self, obs):
        return 0 * obs


@pytest.mark.parametrize(("model", "harmless"), [(Wall, "none"), (Timid, "learned")])
def test_on_a_game_the_strongest_adversary_is_faced(model, harmless):
    # The full push fails the starts above 0.5, which are valued below 0.5.
    env = duels(lambda x, u, d: 1 - x - d / 2)
    assert s3.certify(model(), env, horizon=1, adversary=harmless, **PROOF).threshold < 0.1
    certificate = s3.certify(model(), env, horizon=1, **PROOF)
    assert (0.5 - certificate.threshold) / (2 - certificate.threshold) <= 0.05
    assert certificate.threshold < 0.6
    assert "the constant [1]" in certificate.adversary


def test_a_start_must_hold_against_each_of_the_strongest():
    # Each push fails 4% of the starts at any threshold, and together they fail 8%.
    env = duels(lambda x, u, d: -1 if (x * 50) % 1 < 0.04 < d - 0.9 or (x * 50) % 1 > 0.96 > 1.9 + d else 1)
    certificate = s3.certify(s3.ValueFilter(Wall(), 0), env, 0.2, 0.9, 0, horizon=1, nominal="random", n_episodes=2000)
    assert certificate.n_failures / certificate.n_certified == pytest.approx(0.08, abs=0.02)


def test_an_end_that_means_failure_counts_on_the_last_step_too():
    class Ending(Lottery):
        def step_tensor(self, actions):
            obs, g, dones, timeouts, l = super().step_tensor(actions)
            return obs, g, dones, timeouts & False, l

    env, model = Ending(lambda x, _: 0 * x), Wall()
    assert s3.certify(model, env, 0.1, 0.9, seed=0, early_end="safe").n_failures == 0
    with pytest.raises(s3.CertificationError):
        s3.certify(model, env, 0.1, 0.9, seed=0, early_end="failure")
