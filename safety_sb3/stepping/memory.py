"""What a model with `history` remembers, as pure functions of tensors, so that an exported graph does the same.

A *state* is a row for each env: a flag that the episode has begun, the last observations, and the last controls, oldest
first. A row of zeros begins an episode. A *window* is what the networks see: the observation together with that past.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from safety_sb3._arrays import upload
from safety_sb3._observations import Obs, flat, parts
from safety_sb3.errors import ContractError

PAST = "(history)"
"""The key of the past in the window of a Dict observation. A Box's window is one flat row."""
LONGEST = 256
_WIDEST = 2**20


class Memory:
    """The last `length` observations of `space`, but for the keys in `hidden`, and as many controls."""

    def __init__(self, space: spaces.Space, control: Any, length: int, hidden: Sequence[str] = ()) -> None:
        kept = {key: part for key, part in parts(space).items() if key not in hidden}
        if not isinstance(space, spaces.Box | spaces.Dict) or any(map(is_image_space, kept.values())):
            raise ContractError(
                f"history takes a Box or a Dict without images, not {space}. Stack images with Gymnasium's "
                "FrameStackObservation, and turn categories into a Box with its FlattenObservation."
            )
        self.space, self.length, self._keys = space, length, list(kept)
        self._n_choices = int(control.n) if isinstance(control, spaces.Discrete) else 0
        self._control_width = int(np.prod(control.shape))
        seen = np.hstack([_bounds(part) for part in kept.values()])
        done = np.tile([[0.0], [1.0]], self._n_choices) if self._n_choices else _bounds(control)
        self._widths = seen.shape[1], done.shape[1]
        self.size = 1 + length * sum(self._widths)
        if self.size > _WIDEST:
            raise ContractError(
                f"history={length} holds {self.size:,} numbers, past the limit of {_WIDEST:,}. Lower it."
            )
        self._idle = (done.mean(0) * isinstance(control, spaces.Box)).tolist()
        past = np.hstack([np.tile(seen, length), np.tile(done, length)])
        self.window_space: spaces.Space
        if isinstance(space, spaces.Dict):
            self.window_space = spaces.Dict([*space.spaces.items(), (PAST, spaces.Box(*past.astype(np.float32)))])
        else:
            self.window_space = spaces.Box(*np.hstack([seen, past]).astype(np.float32))

    def rows(self, obs: Obs) -> th.Tensor:
        """What is remembered of observations, as flat rows."""
        return th.cat([flat(parts(obs)[key]) for key in self._keys], 1)

    def encoded(self, actions: th.Tensor) -> th.Tensor:
        """What is remembered of flat actions: the control, one-hot if it is Discrete. No robot sees a disturbance."""
        controls = actions[..., : self._control_width].float()
        if not self._n_choices:
            return controls
        return (controls == th.arange(float(self._n_choices), device=actions.device)).float()

    def idle(self, device: th.device) -> th.Tensor:
        """What stands for a control before the episode: the middle of a Box, and otherwise zeros."""
        return upload(self._idle, device, th.float32)

    def window(self, obs: Obs, state: th.Tensor | None = None) -> Obs:
        """The observations with their past. Without a state, their episodes begin."""
        rows = self.rows(obs)
        past = th.cat([rows] * self.length + [self.idle(rows.device).expand(rows.shape[0], -1)] * self.length, 1)
        return self.joined(obs, past if state is None else th.where(state[:, :1] != 0, state[:, 1:], past))

    def joined(self, obs: Obs, past: th.Tensor) -> Obs:
        """The window of observations and a past, which is a state without its flag."""
        return {**obs, PAST: past} if isinstance(obs, dict) else th.cat([flat(obs), past], 1)

    def past(self, window: Obs) -> th.Tensor:
        """The inverse of `joined`."""
        return window[PAST] if isinstance(window, dict) else window[:, self._widths[0] :]

    def after(self, window: Obs, actions: th.Tensor) -> th.Tensor:
        """The state once these flat actions have run."""
        (width, action_width), past = self._widths, self.past(window)
        rows, split = self.rows(newest(self.space, window)), self.length * width
        # One broken reading must not blind the next steps too, so the reading before it takes its place.
        rows = th.where(rows.isfinite().all(1, keepdim=True), rows, past[:, split - width : split])
        later = [past[:, width:split], rows, past[:, split + action_width :], self.encoded(actions)]
        state = th.cat([th.ones_like(rows[:, :1]), *later], 1)
        return th.where(state.isfinite().all(1, keepdim=True), state, 0)

    def amended(self, state: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The state with these flat actions in place of its last ones."""
        return th.cat([state[:, : -self._widths[1]], self.encoded(actions)], 1)

    def narrowed(self, window: Obs) -> Obs:
        """This memory's window, out of that of one which is at least as long."""
        past = self.past(window)
        if (length := past.shape[1] // sum(self._widths)) == self.length:
            return window
        halves = past.split([length * width for width in self._widths], 1)
        kept = [half[:, -self.length * width :] for half, width in zip(halves, self._widths, strict=True)]
        return self.joined(newest(self.space, window), th.cat(kept, 1))

    @property
    def layout(self) -> tuple[list[str], tuple[int, int]]:
        """The keys that it remembers, and the widths of one observation and of one control."""
        return self._keys, self._widths

    def holds(self, other: "Memory") -> bool:
        """Whether the other's window can be `narrowed` out of this one's."""
        return self.length >= other.length and self.layout == other.layout


def _bounds(space: Any) -> np.ndarray:
    """Two rows: the lowest and the highest of each entry."""
    if isinstance(space, spaces.Box):
        bounds = np.array([space.low.ravel(), space.high.ravel()], float)
        return np.where(np.abs(bounds) > np.finfo(np.float32).max, np.copysign(np.inf, bounds), bounds)
    counts = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    return np.outer([0.0, 1.0], np.ravel(space.n if counts is None else counts) - 1)


def newest(space: spaces.Space, window: Obs) -> Obs:
    """The observations of `space` in a window of any length. Plain observations are returned as they are."""
    if isinstance(window, dict):
        return {key: part for key, part in window.items() if key != PAST}
    if not isinstance(space, spaces.Box) or window.shape[1:] == space.shape:
        return window
    return window.reshape(window.shape[0], -1)[:, : int(np.prod(space.shape))].reshape(-1, *space.shape)


def forgotten(state: th.Tensor, envs: Any) -> th.Tensor:
    """The state with new episodes where a flag is set."""
    return th.where(upload(envs, state.device).reshape(-1, 1) != 0, 0, state)


def seen_with(memory: Memory | None, space: spaces.Space, window: Obs) -> Obs:
    """What a player with this memory, or none, takes of a window."""
    return newest(space, window) if memory is None else memory.narrowed(window)


def longest(*memories: Memory | None) -> Memory | None:
    """The memory whose window serves all these players."""
    given = [memory for memory in memories if memory is not None]
    chosen = max(given, key=lambda memory: memory.length, default=None)
    if chosen is not None and not all(map(chosen.holds, given)):
        raise ContractError(
            "These models remember different observations or controls, so they cannot play together. Use models with "
            "the same spaces and the same critic_only."
        )
    return chosen
