"""What training play has shown lately, for the log."""

import numpy as np

from safety_sb3.modes import Mode
from safety_sb3.stepping.episodes import EPISODE, Tally
from safety_sb3.stepping.ports import Step


class RecentEpisodes:
    """The last `window` episodes of training, or all that ended in the last step if those are more."""

    newest: np.ndarray
    """The episodes that ended most recently, in one step."""

    def __init__(self, n_envs: int, mode: Mode, window: int) -> None:
        self._tally, self._window = Tally(n_envs, mode), window
        # As bytes: to join records, NumPy would compare their types in Python.
        self._ended = bytearray()

    def add(self, step: Step) -> None:
        """Count a step."""
        self._tally.add(step)
        if len(envs := step.dones.nonzero()[0]):
            self.newest = self._tally.judged(self._tally.running.take(envs))
            self._ended += self.newest.tobytes()
            del self._ended[: -max(self._window, len(envs)) * EPISODE.itemsize]
            self._tally.restart(envs)

    def summary(self) -> dict[str, float]:
        """The figures to log; none before the first episode has ended."""
        if not self._ended:
            return {}
        episodes = np.frombuffer(bytes(self._ended), EPISODE)
        return {
            "safe_rate": float(episodes["safe"].mean()),
            "success_rate": float(episodes["won"].mean()),
            "lowest_margin": float(episodes["lowest"].min()),
            "ep_len_mean": float(episodes["length"].mean()),
            "ep_rew_mean": float(episodes["total"].mean()),
        }
