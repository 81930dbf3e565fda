"""The other side of `processes`: a fresh interpreter that forks a process for each copy of the env.

It has run nothing, so it is safe to fork, which the user's process with its threads and its GPU is not. It has imported
torch, so a copy that dies is replaced in milliseconds. Unlike multiprocessing's own, it never runs the user's script.
"""

import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from safety_sb3.protection.copies import perform
from safety_sb3.stepping.arena import derived_seed

_TO_CLOSE = 3.0
"""The seconds that the envs have to close, before their processes are killed."""


def main(handle: int) -> None:
    """Answer None and a pipe with the id of a new process, and such an id with its exit code, once it is killed."""
    line, children = Connection(handle), set[int]()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        # The line ends with the user's process, however that ends.
        with suppress(EOFError, OSError, SystemExit):
            parcel = line.recv()
            while True:
                if (doomed := line.recv()) is not None:
                    line.send(_kill(doomed))
                    children.remove(doomed)
                    continue
                with Connection(recv_handle(line)) as pipe:
                    if not (pid := os.fork()):
                        _live(line, pipe, parcel)
                children.add(pid)
                line.send(pid)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        due = time.monotonic() + _TO_CLOSE
        for pid in children:
            with suppress(ChildProcessError):
                while time.monotonic() < due and not os.waitpid(pid, os.WNOHANG)[0]:
                    time.sleep(0.01)
                _kill(pid)
    # Unloading torch would keep the user waiting for a second.
    os._exit(0)


def _kill(pid: int) -> int:
    """With the programs that its simulator has started, which are in its group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    if not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        os.kill(pid, signal.SIGKILL)
        ended = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(ended[1])


def _live(line: Connection, pipe: Connection, parcel: bytes) -> None:
    try:
        line.close()
        os.setpgid(0, 0)
        os.set_inheritable(pipe.fileno(), False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        th.set_num_threads(1)
        _seed_globals(int.from_bytes(os.urandom(4)))
        _serve(pipe, parcel)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(1)


def _seed_globals(seed: int) -> None:
    """An env may draw from them. Each copy gets a stream of its own, which is not that of its own generator."""
    np.random.seed(derived_seed(seed, 42))
    th.manual_seed(derived_seed(seed, 43))


def _serve(pipe: Connection, parcel: bytes) -> None:
    env = None
    with suppress(EOFError, OSError):
        while True:
            job, given = pipe.recv()
            if job == "close":
                break
            try:
                if env is None:
                    make, specs = pickle.loads(parcel).var
                    gym.registry.update({spec.id: spec for spec in specs if spec.id not in gym.registry})
                    env = make()
                if job == "reset" and given is not None:
                    _seed_globals(given)
                answer = pickle.dumps(perform(env, job, given))
            except (Exception, KeyboardInterrupt) as error:
                answer = _packed(error)
            pipe.send_bytes(answer)
    if env is not None:
        env.close()


def _packed(error: BaseException) -> bytes:
    """A traceback cannot be sent, so it goes as a note. Some errors cannot be rebuilt from their arguments."""
    note = f"In the env's process:\n{''.join(traceback.format_exception(error)).rstrip()}"
    with suppress(Exception):
        error.add_note(note)
        if str(pickle.loads(packed := pickle.dumps(CloudpickleWrapper(error))).var) == str(error):
            return packed
    (plain := RuntimeError(f"{type(error).__name__}: {error}")).add_note(note)
    return pickle.dumps(CloudpickleWrapper(plain))
