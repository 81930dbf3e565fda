"""Each finding where it must fire, and none for a model that is right."""

from dataclasses import dataclass

import pytest
import torch

import safety_sb3 as s3
from tests.cli.test_commands import data, run
from tests.known import brake, known, perfect_cart
from tests.toys import CAR, CART, Script, batch, quick


def cart(n=200, **kwargs):
    return s3.make_tensor_env(CART, n, **kwargs)


def kinds(model, env, **kwargs):
    return [finding.kind for finding in s3.diagnose(model, env, **kwargs)]


def valued(value, control=brake):
    return known(cart(1), value, control=control)


def test_a_model_that_is_right_gets_none_also_where_every_start_is_safe():
    assert kinds(perfect_cart(False), cart()) == []
    assert kinds(perfect_cart(False), s3.with_starts(cart(), [[0.0, 0.0], [0.1, 0.2]])) == []


def test_values_that_say_nothing_or_the_wrong_thing():
    assert kinds(valued(lambda obs: -1 + 0 * obs[:, 0]), cart()) == ["none safe"]
    assert kinds(valued(lambda obs: 1 + 0 * obs[:, 0]), cart()) == ["all safe", "wrong value"]
    assert kinds(valued(lambda obs: 1 + 0 * obs[:, 0]), s3.with_starts(cart(), [[0.0, 0.0]])) == ["all safe"]
    for value in (lambda obs: 1.9 - obs[:, 1].abs(), lambda obs: 0.3 - obs[:, 1].abs()):
        assert kinds(valued(value), cart()) == ["wrong value"]


def test_a_target_that_is_never_reached():
    env = s3.with_margins(s3.make_tensor_env(CAR, 50), lambda obs: 2 - obs[:, 0], lambda obs: obs[:, 0] - 50)
    assert kinds(quick("ReachAvoid", "PPO", env), env, n_episodes=10)[0] == "no arrival"


@pytest.mark.parametrize(
    ("lost", "expected"),
    [(lambda i: False, ["no failure"]), (lambda i: i < 400 or i % 4 == 0, ["still improving"]), (lambda i: i % 2, [])],
)
def test_what_training_showed_is_saved_with_the_model(lost, expected, tmp_path):
    def env():
        return batch("numpy", [Script(*([1] * 4 + [-1 if lost(i) else 1] for i in range(500))) for _ in range(8)])

    quick("Safety", "PPO", env(), n_steps=500, batch_size=4000, n_epochs=1).learn(20_000).save(tmp_path / "model")
    found = kinds(s3.load(tmp_path / "model"), env(), n_episodes=8)
    assert [kind for kind in found if kind in ("no failure", "still improving")] == expected


@dataclass(frozen=True)
class WornCart(s3.envs.DoubleIntegrator):
    """Its brakes' strength is a third entry of the state, which is not observed."""

    state_dim = 3

    def start(self, uniform):
        return torch.cat([super().start(uniform[..., :2]), 0.5 + uniform[..., 2:] / 2], -1)

    def step(self, state, control, disturbance=0.0):
        return torch.cat([super().step(state[..., :2], control * state[..., 2]), state[..., 2:]], -1)

    def observe(self, state):
        return state[..., :2]


@pytest.mark.parametrize(
    "env",
    [s3.with_delay(cart(), 2), s3.with_noise(cart(), 0.01), WornCart().as_tensor_env(200, "cpu", 100)],
    ids=["delay", "noise", "hidden"],
)
def test_an_observation_that_does_not_decide_the_outcome(env):
    (finding,) = (one for one in s3.diagnose(perfect_cart(False), env) if one.kind == "random")
    assert "history" in finding.remedy
    assert "risk" in str(finding)


def test_a_thrust_times_a_rotation_is_not_taken_for_noise():
    env = s3.make_tensor_env("safety_sb3/Quadrotor13-v0", 200)
    assert "random" not in kinds(quick("Safety", "PPO", env), env)


@pytest.mark.parametrize("history", [1, 2])
def test_a_history_explains_a_delay_that_is_no_longer(history):
    env = s3.with_delay(cart(), 2)
    assert ("random" in kinds(quick("Safety", "PPO", env, history=history), env)) == (history < 2)


def test_a_run_that_learned_nothing_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Train for more steps" in run("train double-integrator steps=64 seed=0 --out run").output
    assert data("resume run")["findings"][0]["kind"] == s3.Run("run").findings[0].kind == "none safe"
