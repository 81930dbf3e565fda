"""`refine` keeps to its steps, as the env itself counts them."""

import re

import numpy as np
import pytest

import safety_sb3 as s3
from safety_sb3.refinement import budget, players, procedure
from tests.toys import CART, quick, reference


def counted(algorithm, n, length):
    env = reference(algorithm, "tensor", n, CART, max_episode_steps=length)
    step, env.taken = env.step_tensor, 0

    def counting(actions):
        env.taken += n
        return step(actions)

    env.step_tensor = counting
    return env


def learner(algorithm):
    return quick("Safety", algorithm, reference(algorithm, "tensor", 4, CART))


@pytest.fixture(autouse=True)
def _always_kept(monkeypatch):
    monkeypatch.setattr(procedure, "_NOISE", np.inf)


@pytest.mark.parametrize(
    ("algorithm", "n", "length", "nominal"),
    [("PPO", 512, 200, None), ("PPO", 1, 20, "random"), ("PPO2P", 64, 20, None)],
)
def test_it_refuses_at_once_with_a_number_that_does(algorithm, n, length, nominal):
    model, env = learner(algorithm), counted(algorithm, n, length)
    with pytest.raises(s3.ContractError, match="fewer copies") as refusal:
        s3.refine(model, env, nominal, steps=3 * n * length)
    assert (env.taken, model.refinement) == (0, None)
    steps = int(re.search(r"steps=([\d_]+)", str(refusal.value))[1])
    s3.refine(model, env, nominal, steps=steps, effort=0.01)
    assert steps / 2 < env.taken == model.refinement.steps <= steps


def test_the_attackers_steps_count(monkeypatch):
    made, new_attacker = [], players.new_attacker
    monkeypatch.setattr(players, "new_attacker", lambda *args, **kw: made.append(new_attacker(*args, **kw)) or made[-1])
    # Each new adversary seems the weaker.
    monkeypatch.setattr(players.Players, "_gain", lambda *_: (1.0, 0.0))
    model, env = learner("PPO2P"), counted("PPO2P", 64, 20)
    s3.refine(model, env, steps=80_000, effort=0.01)
    assert [attacker.num_timesteps > 0 for attacker in made] == [True, True]
    assert 70_000 < env.taken == model.refinement.steps <= 80_000


def test_the_default_is_a_limit_too():
    with pytest.raises(s3.ContractError, match=r"14,000,000 env steps.*steps=36_864_000"):
        s3.refine(learner("PPO"), counted("PPO", 4096, 1000))
    assert budget.Budget.for_problem(12, 1024, None, 1, None, time_scale=5).steps == 14_000_000


@pytest.mark.parametrize(("steps", "match"), [(700, "episodes of 20 steps"), (200, "unknown length")])
def test_a_time_limit_that_is_not_declared_is_found_within_the_steps(steps, match, monkeypatch):
    monkeypatch.setattr(procedure, "declared_time_limit", lambda _: None)
    env = counted("PPO", 32, 20)
    with pytest.raises(s3.ContractError, match=match):
        s3.refine(learner("PPO"), env, steps=steps)
    assert env.taken <= steps
