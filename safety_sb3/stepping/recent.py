"""What training play has shown lately, for the log."""

from collections import deque

import numpy as np

from safety_sb3.modes import Mode
from safety_sb3.stepping.episodes import EPISODE, Tally
from safety_sb3.stepping.ports import Step


class RecentEpisodes:
    """The last `window` episodes of training, or all that ended in the last step if those are more."""

    def __init__(self, n_envs: int, mode: Mode, window: int) -> None:
        self._tally, self._window = Tally(n_envs, mode), window
        self._ended: deque[np.ndarray] = deque()
        self._count = 0

    def add(self, step: Step) -> None:
        """Count a step."""
        self._tally.add(step)
        if len(envs := step.dones.nonzero()[0]):
            self._ended.append(self._tally.judged(self._tally.running.take(envs)))
            self._count += len(envs)
            while self._count - len(self._ended[0]) >= max(self._window, 1):
                self._count -= len(self._ended.popleft())
            self._tally.restart(envs)

    @property
    def newest(self) -> np.ndarray:
        """The episodes that ended most recently, in one step."""
        return self._ended[-1]

    def summary(self) -> dict[str, float]:
        """The figures to log; none before the first episode has ended."""
        if not self._ended:
            return {}
        # Joined as bytes: NumPy would compare the records' types in Python, pair by pair.
        joined = np.frombuffer(bytearray().join(part.tobytes() for part in self._ended), EPISODE)
        episodes = joined[-max(self._window, len(self._ended[-1])) :]
        return {
            "safe_rate": float(episodes["safe"].mean()),
            "success_rate": float(episodes["won"].mean()),
            "lowest_margin": float(episodes["lowest"].min()),
            "ep_len_mean": float(episodes["length"].mean()),
            "ep_rew_mean": float(episodes["total"].mean()),
        }
