"""Guards for a batch that the user built. An error loses all its running episodes, and a NaN only that of its row."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper

from safety_sb3._observations import Obs, from_user, parts
from safety_sb3.errors import ContractError
from safety_sb3.protection.deadlines import Deadline
from safety_sb3.protection.losses import MOST_RESETS, Losses, NotFiniteError, is_finite
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import BatchedEnv, layers, margin_names_of
from safety_sb3.stepping.margins import as_column
from safety_sb3.stepping.ports import BROKEN
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorWrapper, copied


def _not_finite(n: int, *batches: Any) -> np.ndarray:
    """Which rows hold such a number."""
    rows = np.zeros(n, bool)
    for part in (part for batch in batches if not is_finite(batch) for part in parts(batch).values()):
        rows |= [not is_finite(row) for row in from_user(part).reshape(n, -1)]
    return rows


def _patched(batch: Any, rows: np.ndarray, value: Any) -> Any:
    """A copy, with these rows of another batch, or with a number in them."""
    if batch is None:
        return None
    for key, part in parts(batch := copied(batch)).items():
        part[rows] = value if isinstance(value, float) else parts(value)[key][rows]
    return batch


class _Guard:
    """A row that is `down` shows a start and the margin `BROKEN`, until the env begins a sound episode there."""

    def __init__(self, env: BatchedEnv, losses: Losses, deadline: Deadline) -> None:
        self._env, self._losses, self._deadline, self._n = env, losses, deadline, env.num_envs
        self.seed: int | None = None
        self.down, self._is_untold = np.zeros((2, self._n), bool)
        self._warm, base = set[str](), layers(env)[-1]
        self._has_pipes = isinstance(base, SubprocVecEnv) or isinstance(vars(base).get("source"), AsyncVectorEnv)
        losses.watch(self._n, self._n)

    def _call(self, job: str, n_running: int, function: Callable[..., Any], *args: Any) -> Any:
        """None if it failed."""
        try:
            result = self._deadline.call(job if job in self._warm else f"first {job}", function, *args)
        except Exception as error:
            if self._has_pipes:
                # Its process is gone, or its next answer would be to the question before.
                error.add_note("A vector env with processes cannot go on. Pass a function that makes one env instead.")
                raise
            self._losses.add(error, n_running, in_step=job == "step")
            return None
        if result is None:
            raise ContractError(f"The env's {job} returned None. Return the observations.")
        self._warm.add(job)
        return result

    def reset(self) -> Obs:
        self._losses.was_reset()
        return self._start()

    def _start(self) -> Obs:
        for n_failed in range(MOST_RESETS):
            if (obs := self._call("reset", self._n * (not n_failed), self._env.reset)) is not None:
                if (bad := _not_finite(self._n, obs)).any():
                    self._losses.add(NotFiniteError(), int(bad.sum()) * (not n_failed))
                if not bad.all():
                    self.start = copied(obs)
                    for part in parts(self.start).values() if bad.any() else ():
                        part[bad] = copied(part[int(bad.argmin())])
                    self.down = self._is_untold = bad | bool(n_failed)
                    return copied(self.start)
            if self.seed is not None:
                self.seed = derived_seed(self.seed, 41)
                self._env.seed(self.seed)
        self._losses.stop(f"{MOST_RESETS} resets in a row failed")

    def step(self, function: Callable[..., Any], actions: Any) -> Any:
        """What the env returns; None if all episodes are lost, and the next begin at `start`."""
        if (result := self._call("step", int((~self.down).sum()), function, actions)) is None:
            self._losses.stepped(np.zeros(self._n, bool), ~self.down | self._is_untold)
            self._start()
        return result

    def judge(self, obs: Obs, dones: np.ndarray, is_bad: np.ndarray) -> tuple[Obs, np.ndarray, np.ndarray]:
        """Given where a step's other numbers are not finite: its observations, its `dones`, and the broken rows."""
        has_no_obs = _not_finite(self._n, obs)
        if (new := (is_bad | has_no_obs) & ~self.down).any():
            self._losses.add(NotFiniteError(), int(new.sum()), in_step=bool((new | self.down).all()))
        broken, dones = self.down | new, dones & ~has_no_obs
        if (lost := new | self._is_untold).any() or not broken.all():
            self._losses.stepped(dones & ~broken, lost)
        self.down, self._is_untold = broken & ~dones, np.zeros(self._n, bool)
        return _patched(obs, self.down, self.start) if self.down.any() else obs, dones, broken


class GuardedVecEnv(VecEnvWrapper):
    """For an SB3 `VecEnv`."""

    def __init__(self, venv: VecEnv, losses: Losses, deadline: Deadline) -> None:
        super().__init__(venv)
        self._guard, self._n_margins = _Guard(venv, losses, deadline), len(margin_names_of(venv))

    def seed(self, seed: int | None = None) -> Any:
        self._guard.seed = seed
        return self.venv.seed(seed)

    def reset(self) -> Any:
        return self._guard.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        n, lost = self.num_envs, {"margins": np.full(self._n_margins, BROKEN)}
        if (result := self._guard.step(self.venv.step, self._actions)) is None:
            return copied(self._guard.start), np.full(n, BROKEN), np.ones(n, bool), [lost] * n
        obs, g, dones, infos = result
        read = "terminal_observation", "margins", "executed_action"
        is_bad = [not all(is_finite(info[key]) for key in read if key in info) for info in infos]
        obs, dones, broken = self._guard.judge(obs, np.array(dones, bool).reshape(n), _not_finite(n, g) | is_bad)
        infos = [lost if is_broken else info for is_broken, info in zip(broken, infos, strict=True)]
        return obs, np.where(broken, BROKEN, np.reshape(g, n)), dones, infos


class GuardedTensorEnv(TensorWrapper):
    """For a `TensorVecEnv`."""

    def __init__(self, venv: TensorVecEnv, losses: Losses, deadline: Deadline) -> None:
        super().__init__(venv)
        self._guard, self._n_margins = _Guard(venv, losses, deadline), len(margin_names_of(venv))

    def seed(self, seed: int | None = None) -> None:
        self._guard.seed = seed
        self.venv.seed(seed)

    def reset(self) -> Obs:
        return self._guard.reset()

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        env, guard, n, lost = self.venv, self._guard, self.num_envs, float(BROKEN)
        if (result := guard.step(env.step_tensor, actions)) is None:
            g = th.full((n,), lost, device=self.device)
            self.final_obs, self.executed_action, self.margins = None, None, g[:, None].repeat(1, self._n_margins)
            return copied(guard.start), g, g < 0, g > 0, None
        obs, g, dones, timeouts, l_x = result
        g = as_column("step_tensor's g", g, n, self.device)
        ended = as_column("step_tensor's dones", dones, n, self.device, is_margin=False).cpu().numpy() != 0
        margins: Any = getattr(env, "margins", None) if self._n_margins else None
        self.final_obs, self.executed_action, self.margins = env.final_obs, env.executed_action, margins
        is_bad = _not_finite(n, g, margins, env.executed_action)
        if ended.any():
            is_bad |= ended & _not_finite(n, env.final_obs)
        obs, ended, broken = guard.judge(obs, ended, is_bad)
        if broken.any():
            g, self.margins = _patched(g, broken, lost), _patched(margins, broken, lost)
            self.final_obs = _patched(env.final_obs, broken, guard.start)
            self.executed_action = _patched(env.executed_action, broken, 0.0)
            dones, timeouts = th.as_tensor(ended, device=self.device), _patched(timeouts, broken, 0.0)
        return obs, g, dones, timeouts, l_x
