"""How much finer an env's steps are than those that the defaults were chosen for, read from its episodes."""

import numpy as np

from safety_sb3.stepping.episodes import USUAL_EPISODE

_USUAL_FIRST_EPISODE = 15
"""The steps that an untrained controller lasts, on the problems that the defaults were chosen for."""
_LEAST, _MOST = 3, 64
"""The defaults hold for steps up to three times as fine. The upper limit bounds the cost of a target."""
_SAMPLE = 16


class TimeScale:
    """Follows training. A long time limit alone is no fast loop, so the first, aimless episodes must be long too."""

    def __init__(self, n_envs: int, time_limit: int | None) -> None:
        # Each env gives equally many episodes, since the first to end are the short ones.
        self._owed = np.full(n_envs, -(-_SAMPLE // n_envs))
        self._n_lengths, self._lengths = int(self._owed.sum()), list[int]()
        self._longest, self._has_limit = time_limit or 0, time_limit is not None

    def add(self, envs: np.ndarray, lengths: np.ndarray, timeouts: np.ndarray) -> None:
        """Count the episodes of these lengths, which ended in the envs with these indices."""
        self._lengths += lengths[self._owed[envs] > 0].tolist()
        self._owed[envs] -= 1
        self._longest = max(self._longest, int(lengths.max()))
        self._has_limit |= bool(timeouts.any())

    @property
    def _has_sample(self) -> bool:
        return 2 * len(self._lengths) >= self._n_lengths

    @property
    def is_settled(self) -> bool:
        """Whether further episodes would not change `factor`."""
        return self._has_sample and (self._has_limit or self._by_first_episodes() <= self._longest / USUAL_EPISODE)

    def _by_first_episodes(self) -> float:
        return sorted(self._lengths)[(self._n_lengths - 1) // 2] / _USUAL_FIRST_EPISODE

    @property
    def factor(self) -> int:
        """How many steps count as one. It is 1 until enough episodes have ended."""
        factor = min(self._by_first_episodes(), self._longest / USUAL_EPISODE, _MOST) if self._has_sample else 1
        return round(factor) if factor >= _LEAST else 1
