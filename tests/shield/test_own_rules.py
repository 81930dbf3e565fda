"""A user's code within a filter is certified as what it does."""

import numpy as np
import pytest
import torch

import safety_sb3 as s3
from tests.known import Governor, Wall

PROOF = {"epsilon": 0.05, "confidence": 0.9, "seed": 0, "n_episodes": 256}
SETTINGS = {"sag": 0.0}


def throttle(obs):
    return np.ones((len(obs), 1))


class Lenient(s3.ValueFilter):
    """Passes everything, from inside `step`."""

    def step(self, state, obs, proposal):
        decision, state = super().step(state, obs, proposal)
        return decision._replace(action=np.asarray(proposal), intervened=np.zeros_like(decision.intervened)), state


class Halved(s3.ValueFilter):
    def step(self, state, obs, proposal):
        return super().step(state, obs, (0.5 + SETTINGS["sag"]) * np.asarray(proposal))


def test_a_rule_is_what_runs_in_every_tool():
    # From x, it cuts full throttle to 2 (0.9 - x), which arrives at 0.9.
    shield, env = Governor(Wall(), 0.1), Wall.env()
    np.testing.assert_allclose(shield([[0.2], [0.7]], [[1], [1]])[0], [[1], [0.4]], atol=1e-6)
    certificate = s3.certify(shield, env, nominal=throttle, **PROOF)
    assert (certificate.filter, certificate.settings["reach"], certificate.n_failures) == ("Governor", 0.5, 0)
    assert certificate.driver_share == pytest.approx(0.4 / 0.9, abs=0.1)
    assert s3.evaluate(shield, env, 256, 0, nominal=throttle).safe_rate == 1
    start = (filtered := s3.with_filter(env, shield)).reset()
    filtered.step_tensor(torch.ones_like(start))
    torch.testing.assert_close(filtered.executed_action, (2 * (0.9 - start)).clamp(max=1))


@pytest.mark.parametrize("shield", [Lenient(Wall(), 0.1), Governor(Wall(), 0.1, reach=0.1)], ids=["step", "judge"])
def test_a_rule_that_does_not_protect_gets_no_certificate(shield):
    assert s3.evaluate(shield, Wall.env(), 256, 0, nominal=throttle).safe_rate < 0.7
    with pytest.raises(s3.CertificationError):
        s3.certify(shield, Wall.env(), nominal=throttle, **PROOF)


def test_a_running_filter_notices_that_a_global_has_changed_its_rule(monkeypatch):
    shield = Halved(Wall(), certificate=s3.certify(Halved(Wall(), 0.1), Wall.env(), nominal=throttle, **PROOF))
    assert shield([0.2], [1.0])[0] == 0.5
    monkeypatch.setitem(SETTINGS, "sag", 0.3)
    with pytest.raises(s3.ContractError, match="answer otherwise"):
        shield([0.2], [1.0])


def test_a_certificate_is_refused_for_another_rule(monkeypatch):
    plain, own, halved = (
        s3.certify(cls(Wall(), 0.1), Wall.env(), nominal=throttle, **PROOF)
        for cls in (s3.ValueFilter, Governor, Halved)
    )
    shield = Governor(Wall(), certificate=own)
    assert Halved(Wall(), certificate=halved).is_certified
    for cls, certificate in [(Lenient, plain), (s3.ValueFilter, own), (type("ValueFilter", (Lenient,), {}), plain)]:
        with pytest.raises(s3.ContractError, match="covers no"):
            cls(Wall(), certificate=certificate)
    shield.reach = 0.1
    with pytest.raises(s3.ContractError, match=r"'reach': 0\.5"):
        shield([0.0], [1])
    monkeypatch.setitem(SETTINGS, "sag", 0.2)
    monkeypatch.setattr(Governor, "judge", s3.ValueFilter.judge)
    for cls, certificate in [(Halved, halved), (Governor, own)]:
        with pytest.raises(s3.ContractError, match="answer otherwise"):
            cls(Wall(), certificate=certificate)


def test_a_rule_of_the_wrong_form_is_refused():
    with pytest.raises(s3.ContractError, match="overrides __call__"):
        type("Mine", (s3.ValueFilter,), {"__call__": lambda self, obs, proposal: (proposal, False)})
    terse = type("Terse", (s3.SafetyFilter,), {"judge": lambda self, case: case.obs[:, 0] < 0})
    with pytest.raises(s3.ContractError, match="three tensors"):
        terse(Wall(), 0)([0.0], [1])


def test_a_replacement_that_is_no_action_gives_way_to_the_fallback():
    def judge(self, case):
        return case.obs[:, 0] > 9, case.obs[:, 0], torch.tensor([[torch.nan], [7.0]])

    shield = type("Wild", (s3.SafetyFilter,), {"judge": judge})(Wall(), 0)
    assert shield([[0.0], [0.0]], [[0.5], [0.5]])[0].tolist() == [[-1], [1]]


def test_dynamics_are_known_by_what_they_do(monkeypatch):
    def dynamics(obs, action):
        after = obs + (0.5 - SETTINGS["sag"]) * action
        return after, 1 - after[:, 0]

    def rewritten(x, u):
        return u / 2 + x, -(x + u / 2 - 1).ravel()

    certificate = s3.certify(s3.RolloutFilter(Wall(), dynamics, 1, 0.1), Wall.env(), nominal=throttle, **PROOF)
    shield, same = (s3.RolloutFilter(Wall(), one, certificate=certificate) for one in (dynamics, rewritten))
    for one in (shield, same):
        assert one([[0.39], [0.41]], [[1], [1]])[1].tolist() == [False, True]
    monkeypatch.setitem(SETTINGS, "sag", 0.01)
    same.dynamics = lambda x, u: (x + u / 2, 2 - x[:, 0])
    for use in (
        lambda: shield([0.0], [1]),
        lambda: same([0.0], [1]),
        lambda: s3.RolloutFilter(Wall(), dynamics, certificate=certificate),
    ):
        with pytest.raises(s3.ContractError, match="answer otherwise"):
            use()
