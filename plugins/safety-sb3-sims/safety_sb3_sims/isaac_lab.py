"""Isaac Lab 2.3, whose `reset(env_ids)` observes all copies anew, and computes no commands."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Number
from types import ModuleType
from typing import Any
from unittest import mock

import torch as th

import safety_sb3 as s3
from safety_sb3_sims.adapter import Margin, Margins, adapted
from safety_sb3_sims.managers import Managed


def from_isaac_lab(env: Any, g: Margins, l: Margin | None = None, **settings: Any) -> s3.TensorVecEnv:
    """An Isaac Lab env as a safety problem. This is written for Isaac Lab 2.3.2, and has never been run on Isaac Sim.

    Args:
        env: A `ManagerBasedRLEnv`, or what `gymnasium.make` returns for one. Direct envs are refused.
        g: The safety margin, or a dict of named ones. With `of="simulator"` each gets the unwrapped env.
        l: The target margin.
        settings: `of`, `max_episode_steps`, `action_bound` and `groups`, [as for all](../environments.md#keywords).
    """
    base = getattr(env, "unwrapped", env)
    if not all(hasattr(base, name) for name in ("observation_manager", "termination_manager", "_reset_idx")):
        raise s3.ContractError(f"from_isaac_lab got a {type(base).__name__}. Pass a task that is manager-based.")
    return adapted(partial(IsaacLab, base), g, l, **settings)


class IsaacLab(Managed):
    """A reset computes the commands, and what it does to the memories of the other copies is undone."""

    def _start(self, seed: int | None) -> Any:
        with self._computing_commands():
            return super()._start(seed)

    def _restart(self, envs: th.Tensor) -> Any:
        env = self.simulator
        with (
            _rows_kept(env, env.observation_manager, ~envs, may_share=False),
            _rows_kept(env, env.command_manager, ~envs, may_share=True),
            self._computing_commands(),
        ):
            return super()._restart(envs)

    def _computing_commands(self) -> Any:
        """Between a reset and its observation, which is where a step computes them too."""
        manager = self.simulator.observation_manager
        observe = manager.compute

        def compute(*args: Any, **kwargs: Any) -> Any:
            self.simulator.command_manager.compute(dt=0.0)
            return observe(*args, **kwargs)

        return mock.patch.object(manager, "compute", compute)


@contextmanager
def _rows_kept(env: Any, manager: Any, rows: th.Tensor, may_share: bool) -> Iterator[None]:
    """Put these rows of all that a manager holds back as they were. With `may_share`, what has no rows may change."""
    before = {name: _copy(value) for name, value in _held(env, manager)}
    yield
    for name, now in _held(env, manager) if rows.any() else ():
        old: Any = before.get(name)
        if old is not None and _is_ring(now):
            # All copies share its pointer, so their frames move along with it.
            frames, pointer, n_pushes = old
            now._buffer[:, rows] = frames.roll(now._pointer - pointer, 0)[:, rows]
            now._num_pushes[rows] = n_pushes[rows]
        elif isinstance(now, th.Tensor) and now.shape[:1] == rows.shape and getattr(old, "shape", None) == now.shape:
            if not _is_same(old[rows], now[rows]):
                now[rows] = old[rows]
        elif not (may_share or _is_same(old, now)):
            raise s3.ContractError(
                f"Isaac Lab observes all copies when it resets one, which changes observation_manager{name} for those "
                "that still run. Keep that memory in a DelayBuffer, or in tensors with a row for each copy."
            )


def _held(env: Any, manager: Any) -> Iterator[tuple[str, Any]]:
    """By their paths, the tensors, numbers and rings in a manager and its terms, but not the scene's or the env's."""
    seen, level = {id(one) for one in (env, *vars(env).values())}, [env.scene]
    # The scene's dicts, their assets, and the data of those.
    for _ in range(3):
        level = [part for one in level for _, part in _parts(one)]
        seen.update(map(id, level))

    def within(thing: Any, path: str) -> Iterator[tuple[str, Any]]:
        for key, part in _parts(thing):
            if isinstance(part, th.Tensor | Number) or _is_ring(part):
                if not isinstance(part, th.nn.Parameter):
                    yield f"{path}.{key}", part
            elif id(part) not in seen:
                seen.add(id(part))
                yield from within(part, f"{path}.{key}")

    return within(manager, "")


def _parts(thing: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(thing, list | tuple | deque):
        return enumerate(thing)
    if isinstance(thing, Mapping):
        return thing.items()
    return () if isinstance(thing, type | ModuleType) else getattr(thing, "__dict__", {}).items()


def _is_ring(thing: Any) -> bool:
    """Whether it is a `CircularBuffer` that has been written to."""
    return "_num_pushes" in getattr(thing, "__dict__", ()) and thing._buffer is not None


def _copy(value: Any) -> Any:
    if _is_ring(value):
        return value._buffer.clone(), value._pointer, value._num_pushes.clone()
    return value.clone() if isinstance(value, th.Tensor) else value


def _is_same(old: Any, now: Any) -> bool:
    if isinstance(old, th.Tensor) and isinstance(now, th.Tensor):
        return old.shape == now.shape and bool(((old == now) | (old.isnan() & now.isnan())).all())
    return type(old) is type(now) and (old is now or old == now)
