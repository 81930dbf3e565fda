"""Copies of an env in processes. Each has its own, so that one which dies or hangs takes no other episode with it."""

import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from safety_sb3.protection.deadlines import TICK, Deadline

_BOOT = (
    "import sys; handle, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from safety_sb3.protection.nursery import main; main(int(handle))"
)
_TO_CLOSE = 10.0
"""The seconds that an env which raised has to close."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Processes:
    """A `Host` of `n` copies, of which at most `workers` have a core. `like` is one more, in this process."""

    def __init__(self, make: Callable[[], gym.Env], like: gym.Env, n: int, workers: int, deadline: Deadline) -> None:
        self.n, self.envs, self._workers, self._deadline = n, [like], workers, deadline
        self._children, self._warm = dict[int, tuple[int, Connection]](), set[tuple[int, str]]()
        # The user's script may have registered the id, and no other process runs that script.
        specs = [spec for spec in gym.registry.values() if spec.id == getattr(like.unwrapped.spec, "id", None)]
        self._parcel: bytes | None = pickle.dumps(CloudpickleWrapper((make, specs)))
        self._line, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C reaches only this process, which then closes the others.
            self._nursery = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _pipe(self, i: int) -> Connection:
        if self._parcel is not None:
            self._line.send(self._parcel)
            self._parcel = None
        if i not in self._children:
            ours, theirs = Pipe()
            with theirs:
                self._line.send(None)
                send_handle(self._line, theirs.fileno(), self._nursery.pid)
            self._children[i] = self._line.recv(), ours
        return self._children[i][1]

    def run(self, job: str, given: dict[int, Any]) -> dict[int, Any]:
        waiting, running, results = [*given][::-1], dict[Any, tuple[int, str, float]](), {}
        # With no core to spare for this process, cores would idle until it had handed them their next copy. So all
        # start together, and the system gives them turns, which makes each call last longer.
        turns = math.ceil(len(given) / self._workers) if self._workers >= (os.cpu_count() or math.inf) else 1
        while waiting or running:
            while waiting and len(running) < turns * self._workers:
                pipe = self._pipe(i := waiting.pop())
                # If it has died since its last answer, reading shows that.
                with suppress(OSError):
                    pipe.send((job, given[i]))
                running[pipe] = i, job if (i, job) in self._warm else f"first {job}", time.monotonic()
            # Before the wait, so that what was done while this process was suspended is not late.
            now = time.monotonic()
            ready = wait([*running], TICK)
            for pipe, (i, kind, start) in [*running.items()]:
                if pipe in ready:
                    results[i] = self._answer(i)
                elif now - start > turns * self._deadline.seconds(kind):
                    self._kill(i)
                    results[i] = self._deadline.missed(kind, turns)
                else:
                    continue
                del running[pipe]
                if not isinstance(results[i], Exception):
                    self._deadline.record(kind, (time.monotonic() - start) / turns)
                    self._warm.add((i, job))
        return results

    def _answer(self, i: int) -> Any:
        try:
            answer = self._children[i][1].recv()
        except (EOFError, OSError):
            code = self._kill(i)
            how = f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
            return ChildProcessError(f"The simulator's process died with {how}.")
        if not isinstance(answer, CloudpickleWrapper):
            return answer
        if not isinstance(answer.var, Exception):
            raise answer.var
        self._kill(i, may_close=True)
        return answer.var

    def _kill(self, i: int, may_close: bool = False) -> int:
        """Returns the exit code."""
        pid, pipe = self._children.pop(i)
        self._warm -= {(i, "step"), (i, "reset")}
        with pipe, suppress(OSError):
            if may_close:
                pipe.send(("close", None))
                pipe.poll(_TO_CLOSE)
        self._line.send(pid)
        return self._line.recv()

    def close(self) -> None:
        """Each env is closed as its pipe ends. The nursery kills what is left."""
        for _, pipe in self._children.values():
            pipe.close()
        with self._line:
            self._nursery.terminate()
            self._nursery.wait()
