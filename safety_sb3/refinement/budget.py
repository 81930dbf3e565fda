"""How much work `refine` does, and the bar that shows it."""

from collections.abc import Iterator
from dataclasses import dataclass

from tqdm.auto import tqdm

from safety_sb3.errors import ContractError
from safety_sb3.stepping.allowance import Allowance

_FULL_SIZE = 12
"""Observations of this many entries get the most steps. Smaller ones need fewer, and larger ones cost more each."""
_MOST_STEPS = 14_000_000
"""With their gradient steps, these take about three minutes of one core on a batched env."""
_STEPS_PER_ENV, _FEWEST_STEPS = 40_000, 300_000
"""Few copies of an env are the sign of a slow simulator, so the default also depends on their number."""
_SPARE_ROUNDS = 4
"""For the jobs that help but are not needed, where a default budget has to grow to hold its rounds."""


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
        return cls(steps or max(1, round(min(usual * time_scale, _MOST_STEPS) * effort)), size * effort, bar)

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


class Ledger(Allowance):
    """The limit on refine's env steps. The rounds that it cannot do without are booked, and the rest is `spare`."""

    longest = 0
    """The steps of the longest episode that is known of."""

    def __init__(self, steps: int | None, effort: float) -> None:
        super().__init__(steps or round(_MOST_STEPS * max(effort, 1)))

    def plan(self, usual: int, n_rounds: int, n_envs: int, longest: int) -> None:
        """Book so many rounds of whole episodes. It aims at `usual` steps, if they hold those."""
        self._usual, self._n_rounds, self._n_envs, self.n_booked = usual, n_rounds, n_envs, n_rounds
        self.expect(longest)

    def expect(self, length: int) -> None:
        """Episodes can be this long. The first length that is known decides whether the rounds fit."""
        is_first, self.longest = not self.longest, max(self.longest, length)
        if is_first and self._n_rounds * self.round_cost > self.limit:
            raise self.refusal(self._n_rounds * self.round_cost)

    @property
    def round_cost(self) -> int:
        """The most steps of one round."""
        return self._n_envs * self.longest

    @property
    def spare(self) -> int:
        """The steps that are neither taken nor booked."""
        aim = min(self.limit, max(self._usual, (self._n_rounds + _SPARE_ROUNDS) * self.round_cost))
        return int(aim - self.used - self.n_booked * self.round_cost)

    def book(self, n_rounds: int) -> bool:
        """Book further rounds, if they fit."""
        fits = n_rounds * self.round_cost <= self.spare
        self.n_booked += n_rounds * fits
        return fits

    def refusal(self, needed: int = 0) -> ContractError:
        """With the steps that would do; or with a guess, if an episode has outlasted all that was known."""
        length = f"{self.longest:,} steps" if needed else "unknown length"
        return ContractError(
            f"refine may take {self.limit:,} env steps, which do not hold its {self._n_rounds} rounds of episodes of "
            f"{length} in {self._n_envs:,} copies of the env. Pass steps={needed or self._n_rounds * self.limit:_}, or "
            "fewer copies, or a lower max_ep_steps. The model is as it was."
        )
