"""Copies of a Gymnasium env as one batch, in which a copy that breaks loses only its own episode."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from safety_sb3._observations import map_parts
from safety_sb3.errors import NO_MARGIN, ContractError
from safety_sb3.protection.deadlines import Deadline
from safety_sb3.protection.losses import MOST_RESETS, Losses, NotFiniteError, is_finite
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import margin_names_of
from safety_sb3.stepping.margins import as_number
from safety_sb3.stepping.ports import BROKEN
from safety_sb3.tensor_env import copied

_CHECKED = "margins", "executed_action"
_READ = *_CHECKED, "task_reward", "l_x", NO_MARGIN
"""Of an info. The rest may be large, or unable to leave its process."""


class Stepped(NamedTuple):
    """A step of one copy. It shares no memory with the env."""

    obs: Any
    g: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def perform(env: gym.Env, job: str, given: Any) -> Any:
    """A `"step"` with an action, or a `"reset"` with a seed or None, which gives the observation."""
    if job == "reset":
        obs, _ = env.reset(seed=given)
        result = checked = copied(obs)
    else:
        obs, reward, terminated, truncated, info = env.step(given)
        g, read = as_number("The reward", reward), {key: copied(info[key]) for key in _READ if key in info}
        checked = obs, g, *(read[key] for key in _CHECKED if key in read)
        result = Stepped(copied(obs), g, bool(terminated), bool(truncated), read)
    if not is_finite(checked):
        raise NotFiniteError
    return result


class Host(Protocol):
    """Where the copies live."""

    n: int
    envs: list[gym.Env]
    """Those in this process, at least one, which say what all of them are like."""

    def run(self, job: str, given: dict[int, Any]) -> dict[int, Any]:
        """What `perform` returns or raises in each of these copies. One that raised is made anew, if it can be."""


class Here:
    """The host for copies in this process. With `make`, it owns them."""

    def __init__(self, envs: list[gym.Env], make: Callable[[], gym.Env] | None, deadline: Deadline) -> None:
        self.envs, self.n, self._make, self._deadline = envs, len(envs), make, deadline
        self._closed, self._warm = set[int](), set[tuple[int, str]]()

    def grow(self, n: int) -> None:
        """Make further copies, up to `n`."""
        while self._make is not None and self.n < n:
            env = self._deadline.call("making", self._make)
            if any(env.unwrapped is other.unwrapped for other in self.envs):
                raise ContractError("The function returns the same env at every call. Let it make a new one.")
            self.envs.append(env)
            self.n += 1

    def run(self, job: str, given: dict[int, Any]) -> dict[int, Any]:
        results = {}
        for i, one in given.items():
            try:
                if i in self._closed and self._make is not None:
                    self.envs[i] = self._deadline.call("making", self._make)
                    self._closed.remove(i)
                kind = job if (i, job) in self._warm else f"first {job}"
                results[i] = self._deadline.call(kind, perform, self.envs[i], job, one)
                self._warm.add((i, job))
            except Exception as error:
                results[i] = error
                self._close(i)
        return results

    def _close(self, i: int) -> None:
        if self._make is None or i in self._closed:
            return
        self._closed.add(i)
        self._warm -= {(i, "step"), (i, "reset")}
        # An env that hung may hang again, so closing does not get the time of a call that is unknown.
        self._deadline.record("close", 0.0)
        try:
            self._deadline.call("close", self.envs[i].close)
        except Exception:
            logging.getLogger("safety_sb3").warning("A copy of the env could not be closed.", exc_info=True)

    def close(self) -> None:
        """Close the copies that it owns."""
        for i in range(self.n):
            self._close(i)


class Copies(VecEnv):
    """It seeds and resets as a `DummyVecEnv` does. A lost episode ends with the margin `BROKEN`.

    One that is lost in its reset has no start. It is shown another, and ends at its first step.
    """

    def __init__(self, host: Host, losses: Losses) -> None:
        self._host, self._losses, self.envs = host, losses, host.envs
        super().__init__(host.n, self.envs[0].observation_space, self.envs[0].action_space)
        self._n_margins, self._doomed = len(margin_names_of(self)), set[int]()
        self._streams: list[int | None] = [None] * host.n
        losses.watch(host.n, 1)

    def reset(self) -> Any:
        self._losses.was_reset()
        self._doomed.clear()
        seeds = dict(enumerate(self._seeds))
        self._streams = [old if new is None else new for old, new in zip(self._streams, self._seeds, strict=True)]
        self._reset_seeds()
        return self._stacked(self._starts(seeds))

    def _next_seed(self, i: int) -> int | None:
        """For a copy that is made anew, which would otherwise draw what no seed decides."""
        if (seed := self._streams[i]) is not None:
            self._streams[i] = derived_seed(seed, 41)
        return self._streams[i]

    def _starts(self, seeds: dict[int, int | None]) -> dict[int, Any]:
        starts = dict[int, Any]()
        for _ in range(MOST_RESETS):
            starts |= self._host.run("reset", seeds)
            if not (failed := [i for i in seeds if isinstance(starts[i], Exception)]):
                return starts
            for i in failed:
                self._losses.add(starts[i], i not in self._doomed)
            self._doomed.update(failed)
            seeds = {i: self._next_seed(i) for i in failed}
        self._losses.stop(f"{MOST_RESETS} resets in a row failed")

    def _stacked(self, rows: dict[int, Any]) -> Any:
        def stack(space: Any, *column: Any) -> np.ndarray:
            batch = np.empty((self.num_envs, *space.shape), space.dtype)
            for i, part in enumerate(column):
                batch[i] = part
            return batch

        return map_parts(stack, self.observation_space, *(rows[i] for i in range(self.num_envs)))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        n, seeds = self.num_envs, dict[int, int | None]()
        steps = self._host.run("step", {i: self._actions[i] for i in range(n) if i not in self._doomed})
        rows, g, (dones, lost), infos = dict[int, Any](), np.full(n, BROKEN), np.ones((2, n), bool), []
        for i in range(n):
            if isinstance(step := steps.get(i), Stepped):
                rows[i], g[i], dones[i], lost[i] = step.obs, step.g, step.terminated or step.truncated, False
                infos.append(step.info | {"TimeLimit.truncated": step.truncated and not step.terminated})
                if dones[i]:
                    infos[i]["terminal_observation"], seeds[i] = step.obs, None
                continue
            if step is not None:
                self._losses.add(step, in_step=not any(isinstance(one, Stepped) for one in steps.values()))
            infos.append({"margins": np.full(self._n_margins, BROKEN)})
            seeds[i] = None if step is None else self._next_seed(i)
        self._losses.stepped(dones, lost)
        self._doomed.clear()
        return self._stacked(rows | self._starts(seeds)), g, dones, infos

    def _some(self, indices: VecEnvIndices) -> list[gym.Env]:
        return [self.envs[i % len(self.envs)] for i in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [env.get_wrapper_attr(attr_name) for env in self._some(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [is_wrapped(env, wrapper_class) for env in self._some(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("A copy may be made anew at any step, and would forget it.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("A copy may live in another process, which only steps and resets it.")

    def close(self) -> None:
        """Whoever made the host closes it."""
