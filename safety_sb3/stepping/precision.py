"""Refuses an observation that moves in its last digits, such as a position on a map. All networks take float32."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, from_user, parts
from safety_sb3.errors import ContractError

_FEWEST_LEVELS = 1000
"""The float32 numbers that an entry's range must hold. With fewer, the normaliser's floor flattens it too."""
_LARGE, _HUGE = 10, 1e6
"""Smaller entries are nearly constant in ordinary envs: quaternions, heights at rest, gravity. Past the second, an
entry is too coarse even if the env itself has rounded it."""
_ENOUGH_MOVES, _ENOUGH_STEPS, _MOST_STEPS = 32, 200, 1000


def _spacing(size: np.ndarray) -> np.ndarray:
    return np.ldexp(1.0, np.frexp(size)[1] - 24)


class Digits:
    """Watches the large entries of one Box until they have varied enough. In most envs there are none.

    An entry is too coarse if it keeps to a range that float32 cannot resolve, and is meant to matter there. That shows
    in a Box that is as narrow, or in moving like a state, unlike noise, while the margin changes.
    """

    def __init__(self, key: str, box: spaces.Box, first: Obs) -> None:
        self.key, self._width = key, spaces.flatdim(box)
        rows, (low, high) = self._rows(first), np.array([box.low, box.high], float).reshape(2, -1)
        is_narrow = high - low < _FEWEST_LEVELS * _spacing(np.abs(rows).min(0))
        self.entries = np.flatnonzero((is_narrow & (high > low)) | (np.abs(rows).min(0) >= _LARGE))
        self._is_narrow, self._origin = (is_narrow & (high > low))[self.entries], rows[0, self.entries]
        # For each entry: the lowest and the highest offset, the sums of offsets, of their squares and of the squared
        # moves, and the largest rounding error.
        self._table, self._last = np.zeros((6, len(self.entries))), rows[:, self.entries]
        self._n_rows = self._n_moves = self._n_steps = 0
        self._g, self._has_restarted = (np.inf, -np.inf), False

    def _rows(self, obs: Obs, entries: Any = slice(None)) -> np.ndarray:
        part = parts(obs)[self.key]
        part = part if isinstance(part, th.Tensor) else np.asarray(part)
        return np.asarray(from_user(part.reshape(-1, self._width)[:, entries]), float)

    @np.errstate(all="ignore")
    def see(self, obs: Obs, g: Any = None, dones: Any = None) -> None:
        """Take in what the env returned from a step, or without `g` from a reset."""
        rows = self._rows(obs, self.entries)
        offsets, (low, high, total, squares, moves, lost) = rows - self._origin, self._table
        low[:], high[:] = np.minimum(low, offsets.min(0)), np.maximum(high, offsets.max(0))
        lost[:] = np.maximum(lost, np.abs(rows - rows.astype(np.float32)).max(0))
        total += offsets.sum(0)
        squares += np.square(offsets).sum(0)
        self._has_restarted |= self._n_steps > 0 if g is None else bool(dones.any())
        if g is not None:
            moves += np.square(rows - self._last)[~dones].sum(0)
            self._n_moves, self._n_steps = self._n_moves + int((~dones).sum()), self._n_steps + 1
            self._g = min(self._g[0], g.min()), max(self._g[1], g.max())
        self._n_rows, spacing = self._n_rows + len(rows), _spacing(self._origin)
        is_coarse = (high - low < _FEWEST_LEVELS * spacing) & (self._n_steps < _MOST_STEPS)
        # Less than this is the drift of a constant.
        is_wrong = is_coarse & (high - low >= np.minimum(spacing, 1e-3)) & (self._is_narrow | self._is_a_state())
        for i in np.flatnonzero(is_wrong):
            name = f"observation[{self.key!r}]" if self.key else "the observation"
            raise ContractError(
                f"Entry {self.entries[i]} of {name} lies near {self._origin[i]:.9g} and has varied by only "
                f"{high[i] - low[i]:.3g}. Networks, filters and exports compute in float32, whose precision there is "
                f"{spacing[i]:.3g}, so safe and unsafe states would look alike. Subtract a nearby origin from it in "
                "the env, in float64, and do the same on the robot."
            )
        self.entries, self._is_narrow = self.entries[is_coarse], self._is_narrow[is_coarse]
        self._origin, self._table, self._last = self._origin[is_coarse], self._table[:, is_coarse], rows[:, is_coarse]

    def _is_a_state(self) -> Any:
        has_played = self._n_steps >= _ENOUGH_STEPS or (self._has_restarted and self._n_moves >= _ENOUGH_MOVES)
        if not (has_played and self._g[1] - self._g[0] > 0.1 * max(map(abs, self._g))):
            return False
        total, squares, moves, lost = self._table[2:]
        # For white noise the ratio is 2.
        is_smooth = moves / self._n_moves < 0.5 * (squares / self._n_rows - np.square(total / self._n_rows))
        return is_smooth & ((lost > 0) | (np.abs(self._origin) >= _HUGE))


def digits_of(space: spaces.Space, first: Obs) -> list[Digits]:
    """A watch on each Box of floats."""
    boxes = {key: box for key, box in parts(space).items() if isinstance(box, spaces.Box) and box.dtype.kind == "f"}
    return [Digits(key, box, first) for key, box in boxes.items()]
