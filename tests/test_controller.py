"""A user's own torch controller and value, through the whole chain. Its value is the closed form."""

import ast
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import safety_sb3 as s3
from safety_sb3.envs import DoubleIntegrator
from tests.toys import CART, Noise, quick, reference


class Brake(s3.Controller):
    """It brakes harder than the box allows, and gives its value as a column."""

    def __init__(self, reserve=0.0, **kwargs):
        super().__init__(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)), **kwargs)
        self.reserve, self.gain = reserve, torch.nn.Parameter(torch.tensor(-20.0))

    def control(self, obs):
        return self.gain * obs[:, 1]

    def value(self, obs):
        x, v = obs[:, :1], obs[:, 1:]
        return 1 - torch.maximum(x.abs(), (x + v * v.abs() / 2).abs()) - self.reserve


class BrakeWithQ(Brake):
    def q(self, obs, control):
        x, v, a = obs[:, 0], obs[:, 1], control[:, 0]
        return self.value(torch.stack([x + 0.05 * v + 0.00125 * a, v + 0.05 * a], 1))


class Pushed(Brake):
    def disturbance(self, obs):
        return obs[:, 1].sign()


def carts(kind="tensor", n=64, **kwargs):
    return reference("SAC", kind, n, CART, max_episode_steps=50, **kwargs)


def full_throttle(obs):
    return np.ones((len(obs), 1))


def test_it_is_evaluated_and_compared(kind):
    honest, boastful = (s3.evaluate(Brake(reserve), carts(kind, 16), 300, seed=0) for reserve in (0.01, -0.3))
    assert honest.false_safe_rate == 0 < 0.05 < boastful.false_safe_rate
    assert honest.n_certified == pytest.approx(300 * honest.safe_rate, abs=4)
    states = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    assert s3.compare(Brake(), DoubleIntegrator().true_value, states).agreement == 1


def test_a_certificate_finds_how_much_its_value_boasts():
    certificate = s3.certify(Brake(-0.3), carts(n=512), seed=0)
    assert certificate.threshold == pytest.approx(0.3, abs=0.03)
    assert certificate.learner == "Brake"


@pytest.mark.parametrize("make", [s3.ValueFilter, s3.BarrierFilter])
def test_it_filters(make):
    shield = make(BrakeWithQ(), 0.02)
    episodes = s3.record_trajectories(full_throttle, carts(), 64, seed=0, shield=shield)
    inside = [one for one in episodes if DoubleIntegrator().true_value(one.observations[0]) > 0.02]
    assert len(inside) > 20
    assert not any(one.failed for one in inside)
    assert 0.2 < shield.intervention_rate < 1


@pytest.mark.parametrize("cls", [Brake, BrakeWithQ])
def test_its_certified_filter_is_exported(cls, tmp_path):
    certificate = s3.certify(model := cls(), carts(n=256), 0.05, 0.99, seed=0, nominal=full_throttle)
    s3.export_onnx(s3.ValueFilter(model, certificate=certificate), tmp_path / "shield.onnx")
    feed = {"obs": np.float32([[0, 0], [0.6, 0.9]]), "action": np.float32([[0.5], [0.5]])}
    action, _, intervened = onnxruntime.InferenceSession(tmp_path / "shield.onnx").run(None, feed)
    assert (action.tolist(), intervened.tolist()) == ([[0.5], [-1]], [False, True])


@pytest.mark.parametrize("change", [lambda m: setattr(m, "reserve", -0.1), lambda m: m.gain.detach().mul_(0.5)])
def test_a_certificate_is_refused_once_it_changes(change):
    certificate = s3.certify(model := Brake(), carts(n=256), 0.05, 0.99, seed=0, nominal=full_throttle)
    shield = s3.ValueFilter(model, certificate=certificate)
    certificate.check(Brake())
    with pytest.raises(s3.ContractError, match="other weights"):
        certificate.check(BrakeWithQ())
    change(model)
    with pytest.raises(s3.ContractError, match="other weights"):
        s3.ValueFilter(model, certificate=certificate)
    decision = shield.step(shield.initial_state(), [0.2, 0.03], [np.nan])[0]
    assert decision.action == pytest.approx([-20 * 0.03])
    assert shield.step(shield.initial_state(), [0.2, 0.4], [0])[0].value == pytest.approx(1 - 0.2 - 0.4**2 / 2)
    change(shield.controller)
    with pytest.raises(s3.ContractError, match="other weights"):
        shield([0, 0], [0])


def test_refine_gives_a_new_controller_whose_value_no_longer_boasts():
    model, states = Brake(-0.6), np.random.default_rng(0).uniform(-1, 1, (500, 2))
    before, refined = model.fingerprint(), s3.refine(model, carts(n=256), effort=0.1, improve=False)
    assert (model.fingerprint(), refined.refinement.is_kept, refined.has_q) == (before, True, True)
    obs = torch.tensor(states, dtype=torch.float32)
    torch.testing.assert_close(refined.control(obs)[:, 0], (-20 * obs[:, 1]).clamp(-1, 1))
    boastful, honest = (s3.compare(one, DoubleIntegrator().true_value, states) for one in (model, refined))
    assert honest.falsely_safe.mean() < 0.01 < 0.05 < boastful.falsely_safe.mean()
    assert honest.agreement > 0.97
    certificate = s3.certify(s3.BarrierFilter(refined), carts(n=256), 0.05, 0.9, 0, nominal=full_throttle, horizon=20)
    assert s3.BarrierFilter(refined, certificate=certificate).covers([[0, 0], [0.9, 0.9]]).tolist() == [True, False]


@dataclass
class Settings:
    gain: float = 1.0


HOLDERS = {
    "dict": (lambda: {"gain": [1.0]}, lambda held: held["gain"].append(2.0)),
    "dataclass": (Settings, lambda held: setattr(held, "gain", -1.0)),
    "layers": (lambda: [torch.nn.Linear(2, 2)], lambda held: held[0].weight.data.neg_()),
    "activation": (lambda: torch.nn.LeakyReLU(0.1), lambda held: setattr(held, "negative_slope", 0.2)),
    "large array": (lambda: (np.zeros((99, 99)),), lambda held: held[0].__setitem__((50, 50), 1)),
    "learner": (lambda: quick("Safety", "SAC", carts(n=4)), lambda held: held.learn(64)),
}


@pytest.mark.parametrize(("make", "change"), HOLDERS.values(), ids=HOLDERS)
def test_the_fingerprint_covers_what_it_holds_at_any_depth(make, change):
    (model := Brake()).held = make()
    before = model.fingerprint()
    s3.evaluate(model, carts(n=4), 4)
    model.action_space.sample()
    assert model.fingerprint() == before
    change(model.held)
    assert model.fingerprint() != before


def test_a_filters_certificate_is_refused_once_the_controllers_code_answers_otherwise(monkeypatch):
    certificate = s3.certify(s3.ValueFilter(Brake(), 0.3), carts(n=256), 0.1, 0.9, seed=0, nominal="random")
    monkeypatch.setattr(Brake, "control", lambda self, obs: obs[:, 1] * self.gain)
    assert s3.ValueFilter(Brake(), certificate=certificate).is_certified
    monkeypatch.setattr(Brake, "control", lambda self, obs: 0 * obs[:, 1])
    with pytest.raises(s3.ContractError, match="answer otherwise"):
        s3.ValueFilter(Brake(), certificate=certificate)


def test_the_fingerprint_covers_class_attributes():
    cls = type("Mine", (Brake,), {"sign": 1})
    before, cls.sign = cls().fingerprint(), -1
    assert cls().fingerprint() != before


class Wary(Brake):
    def __init__(self, learner):
        super().__init__()
        self.inner = learner.as_controller()

    def value(self, obs):
        return self.inner.value(obs) - 0.1


def test_it_may_hold_a_learners_controller(tmp_path):
    model = quick("Safety", "SAC", carts(n=4), verbose=1).learn(64)
    model.save(tmp_path / "model")
    wary, obs = Wary(model), torch.eye(2)
    wary.load_state_dict(wary.state_dict())
    assert wary.fingerprint() == Wary(s3.load(tmp_path / "model")).fingerprint()
    np.testing.assert_allclose(wary.snapshot().value(obs), model.value(obs) - 0.1, atol=1e-6)


def test_images_come_channels_first_and_choices_are_clipped():
    class Looker(s3.Controller):
        def control(self, obs):
            assert (obs.shape[1:], obs.dtype) == ((3, 8, 9), torch.uint8)
            return torch.full((len(obs),), 7)

        def value(self, obs):
            return -torch.ones(len(obs))

    env = Noise(spaces.Box(0, 255, (8, 9, 3), np.uint8), spaces.Discrete(3))
    s3.evaluate(looker := Looker(env.observation_space, env.action_space), env, 2)
    assert set(map(int, env.received)) == {2}
    assert s3.ValueFilter(looker, 0)(env.observation_space.sample(), 0) == (2, True)


def test_its_disturbance_plays_and_it_enters_the_league():
    game, pushed = carts(disturbance=0.5), Pushed(disturbance_space=spaces.Box(-0.5, 0.5, (1,)))
    idle, own = (s3.evaluate(pushed, game, 256, 0, adversary=name).safe_rate for name in ("none", "auto"))
    assert own < idle - 0.05
    assert s3.evaluate(Brake(), game, 256, 0, adversary=pushed).safe_rate == own
    board = s3.LeagueEvaluator(game, 64).rank({"pushed": pushed}).board
    assert board[0, 0] < board[0, 1]


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("value", lambda obs: obs, r"Brake.value gave the shape \(4, 2\). Return a tensor with a row of 1"),
        ("value", lambda obs: obs[:, 0] > 0, "False would count as 0"),
        ("control", lambda obs: obs[:, 1].numpy(), "Brake.control gave a ndarray"),
    ],
)
def test_a_wrong_answer_is_refused(method, function, message):
    setattr(model := Brake(), method, function)
    with pytest.raises(s3.ContractError, match=message):
        s3.evaluate(model, carts(n=4), 4)


def test_a_learners_controller_takes_the_envs_units_and_its_snapshot_stays(family):
    env = VecNormalize(reference(family, "numpy"), norm_reward=False)
    model = quick("Safety", family, env).learn(64)
    live, raw = model.as_controller(), env.get_original_obs()
    frozen, obs = live.snapshot(), torch.as_tensor(raw)
    before = model.value(env.normalize_obs(raw))
    action = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    np.testing.assert_allclose(frozen.control(obs).reshape(action.shape), action, atol=1e-6)
    assert frozen.fingerprint() == live.fingerprint()
    model.learn(64, reset_num_timesteps=False)
    np.testing.assert_allclose(frozen.value(obs), before, atol=1e-6)
    np.testing.assert_allclose(live.value(obs).detach(), model.value(env.normalize_obs(raw)), atol=1e-6)
    assert frozen.fingerprint() != live.fingerprint()


def test_tools_use_no_private_attribute_of_a_learner():
    learners = [quick("Safety", name, reference(name, "tensor")).learn(32) for name in ("PPO2P", "SAC2P", "DQN")]
    private = {name for one in learners for name in dir(one) if name[0] == "_" and name[-1] != "_"}
    private -= {*dir(s3.Controller), *dir(s3.SafetyFilter)}
    root, found, tools = Path(s3.__file__).parent, [], ("self", "shield")
    for file in (
        *(p for part in ("verify", "shield", "league") for p in root.glob(f"{part}/*.py")),
        root / "two_stage.py",
    ):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) not in tools:
                found.append(f"{file.name}: {ast.unparse(node)}")
    assert found == []
