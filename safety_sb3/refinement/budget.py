"""How much work `refine` does, and the bar that shows it."""

from collections.abc import Iterator
from dataclasses import dataclass

from tqdm.auto import tqdm

_FULL_SIZE = 12
"""Observations of this many entries get the most steps. Smaller ones need fewer, and larger ones cost more each."""
_MOST_STEPS = 14_000_000
"""With their gradient steps, these take about three minutes of one core on a batched env."""
_STEPS_PER_ENV, _FEWEST_STEPS = 40_000, 300_000
"""Few copies of an env are the sign of a slow simulator, so the default also depends on their number."""


@dataclass(frozen=True)
class Budget:
    """The env steps in all, and a factor on each count of gradient steps."""

    steps: int
    scale: float
    bar: tqdm

    @classmethod
    def for_problem(
        cls,
        n_states: int,
        n_envs: int,
        steps: int | None,
        effort: float,
        bar: tqdm,
        time_scale: int = 1,
        risk: float | None = None,
    ) -> "Budget":
        """The default budget times `effort`. `steps`, if given, replaces the env steps."""
        # A quantile is fitted to the few outcomes beyond it.
        rarity = 1 if risk is None else min(1 / (4 * risk * (1 - risk)), 3.5)
        # Beyond the full size every step costs more, so there are fewer, and the time stays about the same.
        size = min(max(n_states, 2) / _FULL_SIZE * rarity, 1, (_FULL_SIZE / n_states) ** 0.42)
        usual = min(_MOST_STEPS * size, max(_STEPS_PER_ENV * n_envs, _FEWEST_STEPS))
        # What counts is the number of episodes, and a fast loop takes more steps for each.
        return cls(steps or max(1, round(usual * effort * time_scale)), size * effort, bar)

    def updates(self, full: float) -> int:
        """The gradient steps for a job that gets `full` of them on a large problem."""
        return max(20, round(full * self.scale))

    def begin(self, job: str, total: int) -> None:
        """Show a new job on the bar."""
        self.bar.set_description(job, refresh=False)
        self.bar.reset(total)

    def counted(self, job: str, total: int) -> Iterator[int]:
        """`range(total)`, shown on the bar."""
        self.begin(job, total)
        for index in range(total):
            yield index
            self.bar.update()
