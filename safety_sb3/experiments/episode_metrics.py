"""Figures of an episode from the numbers that its env puts into `info`."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safety_sb3.errors import did_you_mean
from safety_sb3.stepping.margins import as_number

_FOLDS: dict[str, Callable[[float, float], float]] = {
    "last": lambda _, new: new,
    "sum": operator.add,
    "mean": operator.add,
    "min": min,
    "max": max,
}


class EpisodeMetrics:
    """For each name, the last, sum, mean, min or max over the steps of an episode that have it."""

    def __init__(self, reductions: Mapping[str, str]) -> None:
        self._reductions, self._unseen = reductions, set(reductions)
        self._running: dict[tuple[int, str], tuple[float, int]] = {}
        self._ended: dict[str, list[float]] = defaultdict(list)
        self._offered: list[str] | None = None

    def add(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """Count a step of every env."""
        for name, reduction in self._reductions.items():
            for i, info in enumerate(infos):
                if (given := info.get(name)) is not None:
                    self._unseen.discard(name)
                    value = float(given) if isinstance(given, bool | np.bool_) else as_number(f"info[{name!r}]", given)
                    so_far, count = self._running.get((i, name), (value, 0))
                    self._running[i, name] = _FOLDS[reduction](so_far, value) if count else value, count + 1
                if dones[i]:
                    self._offered = list(info)
                    if (i, name) in self._running:
                        figure, count = self._running.pop((i, name))
                        self._ended[name].append(figure / count if reduction == "mean" else figure)

    def means(self) -> dict[str, float]:
        """Over the episodes that have ended since the last call."""
        while self._offered is not None and self._unseen:
            name = self._unseen.pop()
            warnings.warn(
                f"No info has had the episode metric {name!r} so far.{did_you_mean(name, self._offered)} "
                f"The keys were {self._offered}.",
                stacklevel=1,
            )
        ended, self._ended = self._ended, defaultdict(list)
        return {name: float(np.mean(figures)) for name, figures in ended.items()}
