"""Where Klotski's episodes start."""

from numbers import Integral
from typing import Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_tasks.puzzle import puzzle


def checked_depth(name: str, depth: object) -> int:
    """A depth at which there are unsolved states."""
    deepest = int(puzzle().depths.max())
    if isinstance(depth, bool) or not isinstance(depth, Integral) or not 1 <= int(depth) <= deepest:
        raise s3.ContractError(f"{name}={depth!r} is not usable. Pass a whole number from 1 to {deepest}.")
    return int(depth)


class Starts:
    """Unsolved states up to a depth, all equally likely.

    Args:
        max_depth: That depth; by default the greatest.
        among: Which states may be chosen; by default all.
    """

    def __init__(self, max_depth: int | None = None, among: Any = True) -> None:
        depths = puzzle().depths
        states = np.flatnonzero((depths > 0) & among)
        self._states = states[depths[states].argsort(kind="stable")]
        self._depths = depths[self._states]
        self.max_depth = min(
            int(self._depths[-1]), len(depths) if max_depth is None else checked_depth("max_depth", max_depth)
        )

    def between(self, rng: np.random.Generator, lowest: Any, highest: int, n: int) -> np.ndarray:
        """`n` states with depths from `lowest`, a number or one for each, to `highest`."""
        return self._states[rng.integers(self._depths.searchsorted(lowest), self._depths.searchsorted(highest + 1), n)]

    def draw(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """`n` starts."""
        return self.between(rng, 1, self.max_depth, n)


class MovingStarts(Starts):
    """Starts that move outwards from the goal as the episodes from the outermost ones succeed.

    Args:
        max_depth: The furthest that they go.
        patience: The time limit. An episode succeeds if it solves the puzzle, or comes half as many steps nearer.
        detour: If given, starts beyond `NEAR` steps lie on a way from the classic start to a solution that is at most
            this many steps longer than the best.
    """

    NEAR, BAND, TRIALS, PASS = 30, 6, 200, 0.5
    """The frontier is `BAND` deep, and moves when a share `PASS` of `TRIALS` episodes from it succeed."""

    def __init__(self, max_depth: int | None, patience: int, detour: int | None) -> None:
        self._puzzle = table = puzzle()
        is_on_the_way = detour is None or table.distances + table.depths <= table.depths[0] + detour
        super().__init__(max_depth, (table.depths <= self.NEAR) | is_on_the_way)
        self.patience, self.frontier, self._trials, self._successes = patience, 1, 0, 0

    def draw(self, rng: np.random.Generator, n: int) -> np.ndarray:
        # Half at the frontier, and half anywhere behind it, so that the way from there is not forgotten.
        is_moving = self.frontier < self.max_depth
        lowest = np.where(rng.random(n) < 0.5 * is_moving, self.frontier - self.BAND, 1)
        return self.between(rng, lowest, self.frontier, n)

    def report(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """Count episodes, given as their first and last states."""
        first, last = self._puzzle.depths[starts], self._puzzle.depths[ends]
        counts = first >= self.frontier - self.BAND
        self._trials += int(counts.sum())
        self._successes += int((counts & ((last == 0) | (first - last >= self.patience / 2))).sum())
        if self._trials >= self.TRIALS:
            if self._successes >= self.PASS * self._trials:
                self.frontier = min(self.frontier + 1, self.max_depth)
            self._trials = self._successes = 0
