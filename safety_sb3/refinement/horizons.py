"""How far to look ahead, read from when a controller's episodes are decided."""

from dataclasses import dataclass

import numpy as np

from safety_sb3.refinement.rollouts import Plan, Trial
from safety_sb3.verify.drivers import Driver

_LATE = 0.001
"""The share of episodes that may be decided after the lookahead. It is small against the 0.6% that may fail."""
_ENOUGH = 20
"""With fewer decided episodes than this, their times say nothing."""


@dataclass(frozen=True)
class Horizons:
    """Numbers of steps."""

    episode: int
    """The longest episode that was seen."""
    recovery: int
    """Within this, most episodes are decided."""
    lookahead: int
    """Within this, nearly all are. A state's label needs so many steps after it."""
    has_few_losses: bool
    """Whether the starts alone show too little of the safe set's edge."""

    @classmethod
    def of(cls, trial: Trial, has_target: bool) -> "Horizons":
        """From whole episodes that began at the env's starts."""
        times, episode = trial.decided_at[trial.decided_at > 0], trial.longest
        if len(times) < _ENOUGH:
            recovery, lookahead = min(episode / 3, 60), min(episode / 2, 200)
        else:
            # A poor controller also drifts into late failures, which say nothing of the problem.
            recovery = min(2 * np.quantile(times, 0.9), 5 * np.median(times))
            lookahead = max(np.quantile(trial.decided_at, 1 - _LATE), 0.8 * recovery)
        lookahead = min(max(lookahead, 12), episode * (0.75 if has_target else 0.5))
        recovery = min(max(recovery, 24), episode)
        return cls(episode, round(recovery), max(1, round(lookahead)), bool(trial.won.mean() > 0.95))

    def from_start(self) -> Plan:
        """Most rounds stop soon after the lookahead, since a new start teaches more than a settled state does."""
        is_whole = np.random.rand() < 0.05
        return Plan(self.episode if is_whole else min(self.episode, round(1.4 * self.lookahead)))

    def pushed(self, driver: Driver | None = None, length: int | None = None) -> Plan:
        """A round with a push, after a stretch of driving of a random length."""
        length = length or round(1.4 * self.lookahead)
        room = max(self.episode - length, self.episode // 4)
        push = min(max(1, round(self.recovery ** np.random.uniform(0.3, 1))), room)
        longest = self.recovery * (np.random.rand() < 0.3) if driver is None else 3 * length
        drive = round(np.random.rand() * min(longest, room - push))
        # A driver's own actions do not reach all that a filter may be asked about, so random pushes remain.
        return Plan(length, drive + push, push, driver, is_unfiltered=bool(np.random.rand() < 0.5 and driver))
