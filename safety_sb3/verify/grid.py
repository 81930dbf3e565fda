"""A regular grid over a box of states, and interpolation on it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from safety_sb3.errors import ContractError


class Grid:
    """Evenly spaced nodes in a box. A state outside it takes the value of the nearest face.

    Args:
        low: The lower corner. Let the box reach a little into the failure set.
        high: The upper corner.
        shape: The number of nodes on each axis, or one number for all.
        periodic: The axes that wrap around, such as angles. On those, `high` is the same place as `low`.
    """

    def __init__(self, low: Any, high: Any, shape: int | Sequence[int], periodic: Sequence[int] = ()) -> None:
        self.low, self.high = np.array(low, float, ndmin=1), np.array(high, float, ndmin=1)
        counts = np.full(len(self.low), shape) if np.ndim(shape) == 0 else np.array(shape)
        is_box = self.low.ndim == 1 and self.low.shape == self.high.shape == counts.shape
        if not (is_box and np.isfinite([self.low, self.high]).all() and (self.low < self.high).all()):
            raise ContractError(
                f"Pass finite corners with low < high and a count for each axis, not {low}, {high}, {shape}."
            )
        if (counts < 2).any() or (counts % 1).any() or not set(periodic) <= set(range(len(counts))):
            raise ContractError(
                f"shape={shape} or periodic={periodic} is not usable. Pass 2 or more nodes for each axis, and count "
                "periodic axes from 0."
            )
        self.shape, self.periodic = tuple(map(int, counts)), tuple(periodic)
        self.size = math.prod(self.shape)

    @property
    def axes(self) -> list[np.ndarray]:
        """The nodes' coordinates on each axis."""
        spans = zip(self.low, self.high, self.shape, strict=True)
        return [np.linspace(*span, endpoint=i not in self.periodic) for i, span in enumerate(spans)]

    @property
    def nodes(self) -> np.ndarray:
        """Every node as a row, in the order of a flattened array of `shape`."""
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(self.size, -1)


def interpolation(grid: Grid, states: np.ndarray) -> sparse.csr_array:
    """The matrix that takes values at the nodes to their multilinear interpolation at `states`."""
    n, index = len(states), np.int32 if max(grid.size, len(states) << len(grid.shape)) < 2**31 else np.int64
    columns, weights = np.zeros((1, n), index), np.ones((1, n), np.float32)
    for i, (axis, count) in enumerate(zip(grid.axes, grid.shape, strict=True)):
        place = (states[:, i] - axis[0]) / (axis[1] - axis[0])
        place = place % count if i in grid.periodic else place.clip(0, count - 1)
        below = place.astype(index)
        share, sides = (place - below).astype(np.float32), np.stack([below, below + 1]) % count
        columns = (columns[:, None] * count + sides).reshape(-1, n)
        weights = (weights[:, None] * np.stack([1 - share, share])).reshape(-1, n)
    starts = np.arange(0, columns.size + 1, len(columns), dtype=index)
    return sparse.csr_array((weights.T.ravel(), columns.T.ravel(), starts), shape=(n, grid.size))
