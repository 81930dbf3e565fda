"""A slow env in several processes."""

import os
import select
import signal
import subprocess
import sys
import threading
from functools import partial
from multiprocessing.connection import wait

import numpy as np
import pytest
import torch

from safety_sb3.protection import processes
from safety_sb3.shield.provenance import describe_env
from safety_sb3.stepping.batching import declared_time_limit
from safety_sb3.stepping.task_rewards import task_rewards
from tests.protection.carts import STEPS, Cart, SolverError, broken_at, opened, steps_of

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="The processes are forked.")
FAULTS = {1002: "raise", 2002: "nan", 3002: "hang", 4002: "die"}


class Slow(Cart):
    """The seed chooses its fault. Seeds from 5000 on start from NumPy's global generator."""

    def reset(self, *, seed=None, options=None):
        self.fault = FAULTS.get(seed, "raise")
        obs, info = super().reset(seed=seed)
        return np.random.rand(2).astype(np.float32) if 5000 <= (seed or 0) < 6000 else obs, info


@pytest.fixture(scope="module")
def spread():
    sleep = 0.001
    with opened(lambda: Slow(seeds=[*FAULTS], sleep=sleep), workers=2, deadline=1.5) as both:
        yield both


def test_processes_give_what_one_process_gives(spread):
    def all_of(port):
        rows = [
            np.c_[one.obs, one.next_obs, one.margins, one.g, one.timeouts, task_rewards(port.env, one)]
            for one in steps_of(port, 40)
        ]
        return np.array(rows).tolist(), port.margin_names, declared_time_limit(port.env), describe_env(port.env)

    with opened(lambda: Slow(sleep=0.001)) as (port, _):
        assert all_of(spread[0]) == all_of(port)
    assert all_of(spread[0])[1:3] == (("front", "back"), STEPS)


def test_the_global_generators_are_seeded_and_differ_between_copies(spread):
    env = spread[0].env
    first, again = ((env.seed(5000), env.reset())[1] for _ in range(2))
    assert np.array_equal(first, again)
    assert len(np.unique(first)) == first.size


@pytest.mark.parametrize(
    ("seed", "kind"), [(1000, "SolverError"), (2000, "NotFinite"), (3000, "Timeout"), (4000, "ChildProcess")]
)
def test_a_process_that_breaks_loses_only_its_episode(spread, seed, kind):
    port, losses = spread
    with opened(Slow) as (sound, _):
        expected = steps_of(sound, 5, seed)[-1].obs
    steps = steps_of(port, 5, seed)
    assert broken_at(steps) == [(3, 2)]
    assert (steps[-1].obs == expected).all(1).tolist() == [i != 2 for i in range(8)]
    assert f"1 to {kind}" in losses.notes()[0]


def test_a_broken_simulator_raises_its_own_error_with_the_traceback_from_its_process():
    with pytest.raises(SolverError, match="in observe"), opened(partial(Cart, rate=1, sleep=0.001), workers=2) as both:
        steps_of(both[0], 40)


def test_a_fast_env_stays_here(monkeypatch):
    monkeypatch.setattr("safety_sb3.protection.envs._SLOW", 10)
    with opened(Cart, workers=2) as (port, _):
        assert len(port.env.envs) == 8


def test_so_does_one_that_cannot_be_sent():
    lock = threading.Lock()
    with pytest.warns(match="pickle"), opened(lambda: lock and Cart(sleep=0.001), workers=2) as (port, _):
        assert torch.isfinite(steps_of(port, 2)[-1].obs).all()


def test_so_does_one_that_would_be_another_env_there(monkeypatch):
    monkeypatch.setattr(Cart, "mass", 1e-3)
    with pytest.warns(match="differently"), opened(partial(Cart, sleep=0.001), workers=2) as (port, _):
        assert len(port.env.envs) == 8


SCRIPT = """
import os, time, warnings
import gymnasium as gym
from tests.protection.carts import Cart, opened, steps_of

class Own(Cart):
    def step(self, action):
        if self.age == 3:
            print("hanging", flush=True)
            time.sleep(3600)
        return super().step(action)

gym.register("Own-v0", Own, kwargs={"sleep": 0.001})
print("began", flush=True)
with opened("Own-v0", workers=2, deadline=600) as (port, _):
    assert len(port.env.envs) == 1
    steps_of(port, 5)
"""


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_script_needs_no_guard_and_leaves_no_process_behind(how, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # A shell's background job inherits that Ctrl-C is ignored.
    listen = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, env=variables, preexec_fn=listen) as run:
        try:
            assert run.stdout.readline() == b"began\n"
            assert run.stdout.readline().startswith(b"hanging")
            run.send_signal(signal.Signals[how])
            # Every process holds the pipe, so it ends when the last of them has.
            while True:
                assert select.select([run.stdout], [], [], 60)[0]
                if not run.stdout.read(100):
                    break
        finally:
            run.kill()


@pytest.mark.parametrize(("cores", "most"), [(3, 2), (None, 2), (2, 8)])
def test_more_copies_than_workers_start_together_only_if_no_more_can_have_a_core(spread, monkeypatch, cores, most):
    running = []
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(processes, "wait", lambda pipes, timeout: running.append(len(pipes)) or wait(pipes, timeout))
    assert broken_at(steps_of(spread[0], 3)) == []
    assert max(running) == most
