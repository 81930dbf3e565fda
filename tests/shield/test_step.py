"""The one step of every filter: its causes, its state, and its twin in onnxruntime."""

import dataclasses
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from tests.known import Wall
from tests.toys import CART, Noise, batch, quick, reference

NAN = [np.nan]


def test_each_cause_is_named_and_counted():
    shield = s3.ValueFilter(Wall(), 0.1, latch=True)
    obs, proposals = [[0.2], [0.8], [-4.0], NAN, [0.2]], [[0.5], [0.5], [0.5], [0.5], NAN]
    decision, state = shield.step(shield.initial_state(5), obs, proposals)
    assert decision.cause.tolist() == ["", "value", "range", "bad input", "bad input"]
    assert decision.action[:, 0].tolist() == [0.5, -1, -1, 0, -1]
    assert decision.intervened.tolist() == [False, True, True, True, True]
    np.testing.assert_allclose(decision.value, [1 - 0.2 - 0.25, 1 - 0.8 - 0.25, np.nan, np.nan, np.nan], atol=1e-6)
    assert shield.step(state, [[0.2]] * 5, [[0.5]] * 5)[0].cause.tolist() == ["", *["latch"] * 4]
    state = shield.restarted(state, [0, 0, 1, 1, 0])
    assert shield.step(state, [[0.2]] * 5, [[0.5]] * 5)[0].cause.tolist() == ["", "latch", "", "", "latch"]
    with pytest.warns(UserWarning, match="not finite"):
        shield(obs, proposals)
    shield([[0.2]] * 5, [[0.5]] * 5)
    assert shield.counts.by_cause() == {"value": 1, "range": 1, "bad input": 2, "latch": 4, "outside": 0}
    assert shield.intervention_rate == 0.8


@pytest.mark.parametrize("as_batch", [np.array, torch.tensor])
def test_a_step_changes_nothing_and_calling_is_stepping(as_batch):
    model = quick("Safety", "SAC", s3.make_tensor_env(CART, 8), history=2, policy_kwargs={"net_arch": [8]}).learn(64)
    rows = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 40, 3)).astype(np.float32)
    rows[2, :3, 0] = np.nan
    shield = s3.ValueFilter(model, np.quantile(model.q_value(rows[0, :, :2], rows[0, :, 2:]), 0.3), latch=True)
    state, decisions = shield.initial_state(40), []
    for row in rows:
        given = state, as_batch(row[:, :2]), as_batch(row[:, 2:])
        kept, first = deepcopy(given), shield.step(*given)
        torch.testing.assert_close((given, first), (kept, shield.step(*given)), rtol=0, atol=0, equal_nan=True)
        decisions.append(first[0])
        state = first[1]
    assert shield.n_decisions == 0
    assert {"", "value", "latch", "bad input"} == {*decisions[0].cause, *decisions[2].cause}
    with pytest.warns(UserWarning, match="not finite"):
        called = [shield(row[:, :2], row[:, 2:]) for row in rows]
    np.testing.assert_equal(called, [(np.asarray(one.action), np.asarray(one.intervened)) for one in decisions])


@pytest.mark.filterwarnings("ignore:An observation or the fallback is not finite")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [-1] * 5),
        ({"hold_steps": 1}, [-1]),
        ({"emergency_action": [0.25]}, [0.25] * 8),
        ({"emergency_action": [0.25], "hold_steps": 2}, [-1] * 2 + [0.25] * 6),
    ],
)
def test_the_brake_is_held_through_frames_that_are_not_finite(settings, expected):
    shield = s3.ValueFilter(Wall(), 0.1, **settings)
    # One good frame starts the count anew.
    for _ in range(2):
        assert shield([0.9], [1])[0] == -1
        assert [shield(NAN, [1])[0].item() for _ in expected] == expected
    if "emergency_action" not in settings:
        with pytest.raises(s3.ContractError, match=f"for {len(expected) + 1} steps in a row"):
            shield(NAN, [1])


def test_the_pure_step_goes_on_holding_and_a_new_episode_holds_nothing():
    shield = s3.ValueFilter(Wall(), 0.1)
    state = shield.step(shield.initial_state(), [0.0], [0.75])[1]
    for _ in range(9):
        decision, state = shield.step(state, NAN, [1])
    assert (decision.action.item(), state.n_blind.item()) == (0.75, 9)
    assert shield.step(shield.restarted(state, [True]), NAN, [1])[0].action == 0


def test_it_covers_the_starts_that_were_certified():
    model, env = Wall(), Wall.env()
    certificate = s3.certify(s3.ValueFilter(model, 0.3), env, 0.2, 0.9, 0, nominal="random", n_episodes=64)
    shield, starts = s3.ValueFilter(model, certificate=certificate), [[0.0], [0.69], [0.71], [-4.0], NAN]
    assert shield.covers(starts).tolist() == [True, True, False, False, False]
    assert shield.covers([0.5]).shape == ()
    assert not s3.ValueFilter(model, 0.3).covers(starts).any()
    fewer = s3.ValueFilter(model, certificate=dataclasses.replace(certificate, start_level=0.5))
    assert fewer.covers([[0.49], [0.51]]).tolist() == [True, False]


@pytest.fixture
def runs(monkeypatch):
    """The session of each call to onnxruntime."""
    calls, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda self, *args: calls.append(self) or run(self, *args))
    return calls


def learner(name):
    small = {"policy_kwargs": {"net_arch": [8]}}
    if name == "dict":
        space = spaces.Dict({"x": spaces.Box(-1, 1, (2,)), "gear": spaces.Discrete(3)})
        env = batch("tensor", [Noise(space, spaces.MultiDiscrete([2, 3])) for _ in range(4)])
        return quick("Safety", "A2C", env, "MultiInputPolicy", **small).learn(128), env
    family, _, extra = name.partition(" ")
    env = reference(family, "tensor", 4, CART)
    if extra == "named":
        env = s3.with_margins(env, {"left": lambda obs: 1 + obs[..., 0], "right": lambda obs: 1 - obs[..., 0]})
    trained_on = s3.TensorVecNormalize(env) if extra == "wrapped" else env
    return quick("Safety", family, trained_on, history=2 * (extra == "history"), **small).learn(128), env


@pytest.mark.parametrize("name", ["PPO named", "SAC named", "DQN", "PPO2P wrapped", "SAC2P history", "dict"])
def test_onnxruntime_takes_the_step_that_torch_takes(name, runs):
    model, env = learner(name)
    space, cls = model.policy.action_space, s3.BarrierFilter if hasattr(model, "q_value") else s3.ValueFilter
    space.seed(0)
    start = model.as_controller().value(env.reset()) if not model.history else model.value(env.reset())
    shield, causes = cls(model, float(start.mean()), latch=True), set()
    state = shield.initial_state(4)
    for t in range(12):
        obs, proposals = deepcopy(env.reset()), np.array([space.sample() for _ in range(4)], np.float32)
        (obs["x"] if name == "dict" else obs)[0] += {4: np.nan, 6: 1e4}.get(t, 0)
        found, (wanted, after) = shield.step(state, obs, proposals), shield.step(state, obs, torch.tensor(proposals))
        np.testing.assert_array_equal(found[0].cause, wanted.cause)
        np.testing.assert_allclose(found[0].value, wanted.value, atol=1e-5)
        np.testing.assert_allclose(found[0].action, wanted.action, atol=2e-3)
        torch.testing.assert_close(found[1], after, atol=2e-3, rtol=0)
        state, causes = shield.restarted(after, [t % 2] * 4), causes | {*wanted.cause}
    assert causes == {"", "value", "range", "bad input", "latch"}
    assert (len(runs), len({*runs})) == (12, 1)


def test_after_a_change_torch_takes_over_and_nothing_compiles_again(runs):
    model, obs, proposal = learner("SAC")[0], np.float32([0.1, 0.2]), np.float32([0.5])
    shield = s3.ValueFilter(model, -9)
    assert not shield(obs, proposal)[1]
    shield.threshold = 9
    assert shield(obs, proposal)[1]
    shield.threshold = -9
    model.policy.load_from_vector(model.policy.parameters_to_vector() * 1.1)
    for rows in (obs, np.stack([obs] * 3)):
        decision = shield.step(s3.FilterState(), rows, 0 * rows[..., :1] + proposal)[0]
        np.testing.assert_allclose(decision.value, model.q_value(rows, proposal), atol=1e-6)
    assert len(runs) == 1


def test_actions_that_do_not_count_from_zero_are_refused():
    class Brake(s3.Controller):
        control = value = staticmethod(lambda obs: -torch.ones(len(obs)))

    with pytest.raises(s3.ContractError, match="does not count from 0"):
        Brake(spaces.Box(-1, 1, (1,)), spaces.Discrete(3, start=-1))
