"""A simulator that raises, diverges or hangs in this process."""

import re
import signal
import threading
import time
import traceback
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import safety_sb3 as s3
from safety_sb3.protection.choosing import SMOOTH, Candidate
from safety_sb3.protection.deadlines import Deadline
from safety_sb3.protection.drives import Drive
from safety_sb3.shield.provenance import describe_env
from safety_sb3.stepping.episodes import run_episodes
from tests.protection.carts import LIMITS, Cart, SolverError, broken_at, opened, steps_of
from tests.protection.test_protect import Parking, eager

QUICK = {"epsilon": 0.3, "confidence": 0.9, "effort": 0.03, "seed": 0, "budget": 20_000}


def limited(**settings):
    return s3.with_margins(Cart(**settings), g=LIMITS)


def calm(obs):
    """Safe on its own, so that little depends on what is learned."""
    return np.clip(-obs[:, :1] - 2 * obs[:, 1:], -1, 1)


def coast(port, n):
    return run_episodes(port, lambda obs: torch.zeros(port.n_envs, 1), None, n, 10)


def test_sound_copies_step_as_in_a_dummy_vec_env():
    (dummy := DummyVecEnv([limited] * 8)).seed(100)
    dummy.reset()
    with opened(Cart) as (port, losses):
        for step in steps_of(port, 70):
            obs, g, dones, infos = dummy.step(np.full((8, 1), 0.1, np.float32))
            np.testing.assert_array_equal(np.c_[step.obs, step.g, step.dones], np.c_[obs, g, dones])
            assert step.timeouts.tolist() == [info["TimeLimit.truncated"] for info in infos]
            np.testing.assert_array_equal(step.next_obs[0], infos[0].get("terminal_observation", obs[0]))
        assert describe_env(port.env) == describe_env(dummy)
    assert losses.notes() == []


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize(("fault", "cause"), [("raise", "no solution"), ("nan", "NaN"), ("hang", "hung")])
def test_a_copy_that_breaks_loses_one_episode_and_is_made_anew(fault, cause, at, caplog):
    made = []

    def make():
        made.append(Cart(fault, [102], at=at))
        return made[-1]

    with opened(Cart) as (port, _):
        sound = steps_of(port, 5)[-1].obs
    with opened(make, deadline=0.5) as (port, losses):
        steps_of(port, 2, seed=0)
        steps = steps_of(port, 5)
        assert [env.is_closed for env in made] == [i == 2 for i in range(9)]
        assert (steps[-1].obs == sound).all(1).tolist() == [i != 2 for i in range(8)]
        assert torch.equal(steps_of(port, 5)[-1].obs, steps[-1].obs)
    assert broken_at(steps) == [(max(at, 1), 2)]
    assert re.search(f"lost 2 episodes .* first cause: .*{cause}", losses.notes()[0])
    assert [record.exc_info[1] for record in caplog.records] == [losses.first]
    assert all(env.is_closed for env in made)


@pytest.mark.parametrize(
    ("env", "lost"),
    [
        (lambda: limited(seeds=[100]), [0]),
        (lambda: DummyVecEnv([partial(limited, seeds=[102])] * 4), [2]),
        (lambda: VecMonitor(DummyVecEnv([partial(limited, seeds=[102])] * 4)), [0, 1, 2, 3]),
    ],
)
def test_what_the_user_built_is_reset(env, lost):
    with opened(env(), None) as (port, losses):
        assert broken_at(steps_of(port, 8)) == [(3, i) for i in lost]
    assert f"lost {len(lost)} episode" in losses.notes()[0]


@pytest.mark.parametrize(("fault", "at", "lost"), [("raise", 0, [0, 1, 2, 3]), ("nan", 0, [2]), ("nan", 3, [2])])
def test_a_wrapped_vec_env_that_breaks_in_its_reset_or_in_one_row(fault, at, lost):
    with opened(VecMonitor(DummyVecEnv([partial(limited, fault=fault, seeds=[102], at=at)] * 4)), None) as (port, _):
        port.env.seed(100)
        episodes = coast(port, 4)
        assert sorted(episodes["env"][~episodes["safe"]]) == lost
        assert coast(port, 4)["safe"].all()


@pytest.mark.parametrize(("fault", "lost"), [("raise", [0, 1, 2, 3]), ("hang", [0, 1, 2, 3]), ("nan", [1])])
def test_a_tensor_env(fault, lost):
    class Flaky(Parking):
        def step_tensor(self, actions):
            if self.n_steps == 12 and not hasattr(self, "has_failed"):
                self.has_failed = True
                if fault == "raise":
                    raise SolverError
                time.sleep(3600 * (fault == "hang"))
                self.state[1] = torch.nan
            return super().step_tensor(actions)

    env = s3.with_margins(Flaky(4), g={"wall": lambda obs: 1 - obs[:, 0]}, terminate=False)
    with opened(env, None, deadline=0.5) as (port, losses):
        episodes = coast(port, 12)
        assert describe_env(port.env) == describe_env(env)
    assert (len(episodes), sorted(episodes["env"][~episodes["safe"]])) == (12, lost)
    assert f"lost {len(lost)} episode" in losses.notes()[0]


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (partial(Cart, rate=1, at=1), "no step of the env has worked"),
        (Cart(rate=1, at=1), "no step of the env has worked"),
        (partial(Cart, rate=1, at=0), "resets in a row"),
        (partial(Cart, rate=0.8), "of the last"),
    ],
)
def test_a_simulator_that_is_simply_broken_stops_the_run_with_its_own_error(env, reason):
    with pytest.raises(SolverError, match=reason) as caught:
        s3.protect(env, eager, LIMITS, **QUICK)
    assert traceback.extract_tb(caught.tb)[-1].name == "observe"


@pytest.mark.parametrize(("limit", "error"), [(lambda obs: obs[7], IndexError), (lambda obs: np.nan, s3.ContractError)])
def test_so_does_a_broken_limit(limit, error):
    with pytest.raises(error, match="no step of the env has worked"):
        s3.protect(Cart, eager, {"wall": limit}, **QUICK)


@pytest.mark.parametrize("error", [s3.ContractError("wrong"), KeyboardInterrupt()])
def test_some_errors_are_never_a_lost_episode(error):
    with pytest.raises(type(error)), opened(partial(Cart, error, [102])) as (port, _):
        steps_of(port, 5)


def test_a_fifth_of_the_episodes_may_be_lost_though_no_other_ever_ends():
    with opened(partial(Cart, rate=0.2)) as (port, _):
        assert np.mean([coast(port, 8)["safe"] for _ in range(60)]) == pytest.approx(0.8, abs=0.06)


def test_the_deadline_follows_what_was_measured_and_leaves_nothing_behind():
    before = signal.getsignal(signal.SIGURG), threading.active_count()
    with (deadline := Deadline(0.1)).enforced():
        deadline.call("first step", time.sleep, 0.4)
    assert before == (signal.getsignal(signal.SIGURG), threading.active_count())
    (deadline := Deadline()).record("step", 0.001)
    assert (deadline.seconds("step"), deadline.seconds("first step")) == (10, 600)
    deadline.record("step", 2)
    assert deadline.seconds("step") == 40


def test_lost_episodes_are_failures_that_raise_no_threshold():
    def candidate(n_lost):
        lost, ones = np.arange(100) < n_lost, np.ones(100)
        lowest = np.where(lost, np.inf, 0.045)[:, None]
        drive = Drive(ones, lost, lost, ones, ~lost, lowest, ones, ones, {}, [])
        return Candidate(0.05, 0.7, drive, np.ones(1), 0.01, SMOOTH)

    assert (candidate(5).failure_rate, candidate(5).summary(()).failure_rate) == (0.05, 0.05)
    assert (candidate(5).needed, candidate(5).is_safe) == (candidate(0).needed, True)


def test_protect_goes_on_and_stores_no_broken_step(tmp_path):
    shield = s3.protect(partial(Cart, rate=0.08, at=10), calm, LIMITS, folder=tmp_path, **QUICK | {"budget": None})
    assert re.search(r"lost \d+ episodes .* The first cause: SolverError: no solution", str(shield.report))
    assert shield.report.chosen.failure_rate > 0.02
    assert shield.report.task_return > 0
    obs, _, next_obs, margins, *_ = torch.load(tmp_path / "stage.pt")["steps"]
    torch.testing.assert_close(margins[:, 0], 1 - next_obs[:, 0])
    torch.testing.assert_close(next_obs[:, 0], obs[:, 0] + 0.1 * next_obs[:, 1])


def test_the_error_says_when_lost_episodes_prevent_the_certificate():
    with pytest.raises(s3.CertificationError, match=r"Lost episodes prevent a certificate.*no solution") as caught:
        s3.protect(partial(Cart, rate=0.2, at=10), calm, LIMITS, **QUICK | {"epsilon": 0.1})
    assert isinstance(caught.value.__cause__, SolverError)
    assert "did not certify" not in str(caught.value.report)


def test_an_error_of_the_driver_stops_the_run_and_carries_the_work(tmp_path):
    def driver(obs):
        if (tmp_path / "stage.pt").exists() and torch.load(tmp_path / "stage.pt")["n_done"] > 1:
            raise SolverError
        return eager(obs)

    with pytest.raises(SolverError) as caught:
        s3.protect(Cart, driver, LIMITS, folder=tmp_path, **QUICK)
    assert not caught.value.shield.is_certified
    assert "lost" not in str(caught.value.report)
