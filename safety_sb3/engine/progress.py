"""What training play has shown lately, for the log."""

import numpy as np

from safety_sb3.engine.episodes import EPISODE, Tally
from safety_sb3.engine.ports import Step
from safety_sb3.modes import Mode


class RecentEpisodes:
    """The last `window` episodes of training, or all that ended in the last step if those are more."""

    def __init__(self, n_envs: int, mode: Mode, window: int) -> None:
        self._tally, self._window = Tally(n_envs, mode), window
        self._episodes = np.zeros(0, EPISODE)

    def add(self, step: Step) -> None:
        """Count a step."""
        self._tally.add(step)
        if step.dones.any():
            ended = self._tally.verdicts(step.dones)
            self._episodes = np.concatenate([self._episodes, ended])[-max(self._window, len(ended)) :]
            self._tally.restart(step.dones)

    def summary(self) -> dict[str, float]:
        """The figures to log; none before the first episode has ended."""
        episodes = self._episodes
        if len(episodes) == 0:
            return {}
        return {
            "safe_rate": float(episodes["safe"].mean()),
            "success_rate": float(episodes["won"].mean()),
            "lowest_margin": float(episodes["lowest"].min()),
            "ep_len_mean": float(episodes["length"].mean()),
            "ep_rew_mean": float(episodes["total"].mean()),
        }
