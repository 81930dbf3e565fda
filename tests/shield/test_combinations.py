"""Several filters as one, against limits whose common answer is known."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from scipy import optimize

import safety_sb3 as s3
from tests.known import Wall
from tests.toys import quick
from tests.walls import RANGE, Braking, Planes, Side, full_throttle, track

SIDE, VIEW = s3.BarrierFilter(Side(), 0.0, 0.0), np.arange(9).reshape(3, 3)
BRIEFLY = {"epsilon": 0.1, "confidence": 0.9, "seed": 0, "n_episodes": 64, "nominal": "random"}


def each_plane(obs):
    return obs.reshape(len(obs), -1, 3)


def planes(n, k=3, lowest=0.05):
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, (n, k))
    return np.float32([np.cos(angle), np.sin(angle), rng.uniform(lowest, 1, (n, k))]).transpose(1, 2, 0).copy()


@pytest.mark.parametrize("n", [20, 100])
def test_it_takes_about_the_nearest_action_that_all_accept(n):
    things, proposals = planes(n), np.random.default_rng(1).uniform(-1, 1, (n, 2))
    actions, intervened = s3.combine([(SIDE, VIEW)])(things.reshape(n, -1), proposals)
    excess = []
    for own, proposal, action, changed in zip(things, proposals, actions, intervened, strict=True):
        normals, room = own[:, :2], own[:, 2]
        assert changed == (normals @ proposal > room).any()
        assert (normals @ action <= room + 1e-6).all()
        limits = optimize.LinearConstraint(normals, ub=room)
        best = optimize.minimize(lambda a, p=proposal: ((a - p) ** 2).sum(), [0, 0], constraints=limits).fun
        excess += [np.linalg.norm(action - proposal) - best**0.5] * int(changed)
    assert len(excess) > n / 4
    assert np.quantile(excess, 0.9) < 0.05


def test_where_none_is_accepted_it_does_the_least_harm():
    """One asks for an action below -0.4, and the other for one above 0.2."""
    shield = s3.combine([(SIDE, VIEW[:2])])
    decision, _ = shield.step(shield.initial_state(), [1, 0, -0.4, -1, 0, -0.2], [0.9, 0.3])
    assert decision.action[0] == pytest.approx(-0.1, abs=0.05)
    assert decision.value == pytest.approx(-1.3)


def test_each_part_keeps_its_threshold_and_its_kappa():
    wary, early = s3.BarrierFilter(Side(), 0.3, 0.0), s3.BarrierFilter(Side(), 0.0, 0.5)
    things, proposals = planes(200, 2), np.random.default_rng(1).uniform(-1, 1, (200, 2))
    both = s3.combine([(wary, VIEW[0]), (early, VIEW[1])])(things.reshape(200, -1), proposals)[1]
    np.testing.assert_array_equal(both, wary(things[:, 0], proposals)[1] | early(things[:, 1], proposals)[1])


def test_discrete_actions_are_all_tried():
    class Notches(Wall):
        def q(self, obs, control):
            return 1.5 - (control[:, 0] - 10 * obs[:, 0]).abs()

    (model := Notches()).action_space = spaces.Discrete(7)
    assert s3.combine([(s3.ValueFilter(model, 0.0), [[0], [1]])])([0.2, 0.4], 6)[0] == 3


def test_the_number_of_things_may_change():
    shield, wall, other = s3.combine([(SIDE, each_plane)]), [1, 0, 0.2], [0, 1, 0.5]
    for obs, wanted in (([], [1, 1]), (wall, [0.2, 1]), (wall + other, [0.2, 0.5]), (other, [1, 0.5])):
        np.testing.assert_allclose(shield(np.float32(obs), [1, 1])[0], wanted, atol=0.03)
    flagged = s3.combine([(SIDE, lambda obs: (each_plane(obs), each_plane(obs)[..., 2] < 9))])
    actions = flagged([[*wall, 0, 0, 99], wall + other, [0, 0, 99] * 2], np.ones((3, 2)))[0]
    np.testing.assert_allclose(actions, [[0.2, 1], [0.2, 0.5], [1, 1]], atol=0.03)


def test_one_broken_or_unfamiliar_thing_passes_nothing():
    obs = np.float32([[1, 0, 2] * 3] * 3)
    obs[1, 8], obs[2, 8] = np.nan, 1e3
    for view in (VIEW, each_plane):
        shield = s3.combine([(SIDE, view)])
        assert shield.step(s3.FilterState(), obs, np.zeros((3, 2)))[0].cause.tolist() == ["", "bad input", "range"]
    shield = s3.combine([(SIDE, lambda obs: each_plane(obs) * [[1], [1], [np.nan]])])
    assert shield.step(s3.FilterState(), obs[0], [0, 0])[0].cause == "bad input"


@pytest.mark.parametrize("view", [VIEW, each_plane])
def test_it_is_certified_and_saved_with_a_certificate_of_its_own(view, tmp_path):
    parts, code = [(SIDE, view)], {"views": [view]} if callable(view) else {}
    s3.combine(parts, certificate=(proof := s3.certify(s3.combine(parts), Planes(3), **BRIEFLY))).save(tmp_path / "a")
    loaded, obs = s3.load_filter(tmp_path / "a", **code), planes(40).reshape(40, -1)
    assert (loaded.certificate, proof.filter, proof.n_failures) == (proof, "Combination", 0)
    assert loaded.covers(obs).all()
    np.testing.assert_allclose(loaded(obs, obs[:, :2])[0], s3.combine(parts)(obs, obs[:, :2])[0], atol=1e-5)
    fewer = (lambda obs: each_plane(obs)[:, :2]) if callable(view) else VIEW[[0, 0, 2]]
    for others in ([(SIDE, fewer)], [(s3.BarrierFilter(Side(), 0.0, 0.5), view)]):
        with pytest.raises(s3.ContractError, match=r"[Cc]ertify this"):
            s3.combine(others, certificate=proof)
    for wrong in ({}, {"views": [fewer]}) if code else ():
        with pytest.raises(s3.ContractError, match=r"as views=|answer otherwise"):
            s3.load_filter(tmp_path / "a", **wrong)


def test_it_faces_the_adversary_of_the_use_that_is_most_at_risk():
    class Pushed(Side):
        def disturbance(self, obs):
            return obs[:, :1]

    (model := Pushed()).disturbance_space = spaces.Box(-1, 1, (1,))
    obs, whole = planes(20), s3.combine([(s3.BarrierFilter(model, 0.0), VIEW)]).controller
    nearest = obs[np.arange(20), obs[:, :, 2].argmin(1)]
    assert whole.disturbance_space == model.disturbance_space
    np.testing.assert_array_equal(whole.disturbance(torch.tensor(obs.reshape(20, 9))), nearest[:, :1])


def test_a_parts_certificate_is_not_its_own():
    proof = s3.certify(SIDE, Planes(1), **BRIEFLY)
    parts = [(s3.BarrierFilter(Side(), certificate=proof), None)]
    assert s3.combine(parts).certificate is None
    assert not s3.combine(parts).covers([1, 0, 1])
    with pytest.raises(s3.ContractError, match="covers no Combination"):
        s3.combine(parts, certificate=proof)


@pytest.mark.parametrize("view", [[0, 1], lambda obs: obs])
def test_it_has_the_parameters_of_its_parts(view):
    part, env = s3.BarrierFilter(Braking(), 0.02), track(8)
    shield = s3.combine([(part, view), (s3.ValueFilter(Braking(), 0.2), None)])
    assert shield.parameters == {"wall": RANGE}
    assert shield([[0.3, 0]] * 2, [[1], [1]], wall=[0.4, 0.9])[1].tolist() == [True, False]
    assert s3.evaluate(shield, env, 8, 0, nominal=full_throttle, max_ep_steps=30).safe_rate == 1


def test_parts_with_a_history_see_their_own():
    models = [quick("Safety", "SAC", track(4), history=n).learn(32) for n in (1, 3)]
    parts = [s3.ValueFilter(model, -9.0) for model in models]
    shield, rng = s3.combine([(parts[0], [2, 3]), (parts[1], [1, 0])]), np.random.default_rng(0)
    states = [one.initial_state(9) for one in (shield, *parts)]
    for obs in rng.uniform(-0.2, 0.2, (5, 9, 5)):
        given = zip((shield, *parts), states, (obs[:, :4], obs[:, 2:4], obs[:, [1, 0]]), strict=True)
        decisions, states = zip(*(one.step(s, x, obs[:, 4:], wall=0.6) for one, s, x in given), strict=True)
        np.testing.assert_allclose(decisions[0].value, np.minimum(decisions[1].value, decisions[2].value), atol=1e-6)
        assert np.isfinite(decisions[0].value).all()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "list of pairs"),
        ([SIDE, SIDE], "list of pairs"),
        ([(Side(), None)], "Part 0, a Side, cannot say"),
        ([(SIDE, None), (s3.BarrierFilter(Wall(), 0.1), [0])], "Part 1 has the action space"),
        ([(s3.BarrierFilter(Side()), None)], "no threshold"),
        ([(s3.ValueFilter(Side(), 0.1, release=0.5), None)], "Give combine latch= or release="),
        ([(s3.ValueFilter(Side(), 0.1, emergency_action=[0, 0]), None)], "its own emergency_action"),
        ([(SIDE, [0, 1])], r"shape \(2,\), but that filter observes 3"),
        ([(SIDE, [[0, 1, 2], [3]])], "differ in length"),
        ([(SIDE, [0.0, 1.0, 2.0])], "whole numbers"),
        ([(SIDE, [0, 1, -1])], "whole numbers"),
        ([(SIDE, None), (SIDE, VIEW)], "indices need 9"),
        ([(SIDE, each_plane), (SIDE, VIEW)], "observation_space="),
    ],
)
def test_wrong_parts_are_refused(parts, message):
    with pytest.raises(s3.ContractError, match=message):
        s3.combine(parts)


def test_wrong_observations_are_refused(tmp_path):
    for width in (6, 12):
        with pytest.raises(s3.ContractError, match=rf"shape \({width},\), and not \(9,\).*observation_space="):
            s3.combine([(SIDE, VIEW)])(np.zeros(width), [0, 0])
    with pytest.raises(s3.ContractError, match="observation_space="):
        s3.certify(s3.combine([(SIDE, VIEW)]), Planes(4), **BRIEFLY)
    assert not s3.combine([(SIDE, VIEW)], observation_space=Planes(4).observation_space)(np.ones(12), [0, 0])[1]
    with pytest.raises(s3.ContractError, match=r"view of part 0 gave the shape \(1, 4\)"):
        s3.combine([(SIDE, lambda obs: obs)])(np.zeros(4), [0, 0])
    with pytest.raises(s3.ContractError, match="Give combine indices"):
        s3.export_onnx(s3.combine([(SIDE, each_plane)]), tmp_path / "a.onnx")


def test_a_learned_one_decides_alike_in_torch_in_a_control_loop_and_as_a_graph(tmp_path):
    model = quick("Safety", "SAC", Planes(1)).learn(256)
    obs, proposals = planes(40).reshape(40, -1), np.random.default_rng(1).uniform(-1, 1, (40, 2)).astype(np.float32)
    level = np.quantile(model.value(obs.reshape(-1, 3)), 0.2)
    shield = s3.combine([(s3.BarrierFilter(model, level), VIEW)])
    wanted = shield.step(s3.FilterState(), torch.tensor(obs), torch.tensor(proposals))[0]
    assert 0 < wanted.intervened.sum() < 40
    np.testing.assert_allclose([shield(*one)[0] for one in zip(obs, proposals, strict=True)], wanted.action, atol=0.01)
    s3.export_onnx(shield, tmp_path / "a.onnx")
    actions = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": obs, "action": proposals})[0]
    np.testing.assert_allclose(actions, wanted.action, atol=0.01)


def test_a_strict_part_needs_a_threshold_above_zero():
    model = Side()
    model.mode = replace(model.mode, strict=True)
    with pytest.raises(s3.ContractError, match="threshold above 0"):
        s3.combine([(s3.ValueFilter(model, 0.0), None)])
    assert s3.combine([(s3.ValueFilter(model, 0.1), None)]).threshold == 0.1
