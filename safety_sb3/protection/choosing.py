"""Choose the rule and the threshold, from real episodes that all begin at the same starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safety_sb3.protection.drives import Drive
from safety_sb3.protection.sighting import Sight
from safety_sb3.shield.report import Trial

HIGHEST = 0.8
ENOUGH = 100
"""The episodes in a trial that show the tail of the dips. Rounding to whole rounds may take a third off."""
_RESERVE = 1.25
"""On the deepest dip that is expected, since that is only estimated."""
_TRIES, _HOPELESS = 5, 0.5
"""A rule is tried at so many thresholds. With contacts, it is given up if this share of the episodes fails."""
_SPOILT = 0.2
"""A filter that loses this share of the score that another keeps has spoiled the job."""


class Handback(NamedTuple):
    """Switch to the fallback, and let it recover up to this value."""

    release: float


Rule = float | Handback | Sight | None
"""A float is the barrier's kappa, and None is plain switching."""


class Ladder(NamedTuple):
    """The settings to try. Thresholds are in units of a margin's typical size."""

    lowest: float
    first: float
    exploring: float
    good: float
    busy: float
    """A filter is worth another lesson if its threshold is above `good`, or it steps in more often than this."""
    rise: float
    """The factor on a threshold at which episodes failed."""
    kappas: tuple[float, ...]
    is_wary: bool = False
    """Whether further kappas are only for a filter that is safe and holds the driver back, as coarse actions do."""


SMOOTH = Ladder(0.02, 0.05, 0.1, 0.29, 1.0, 1.7, (0.7, 0.0, 0.9))
"""The value's own error is about the lowest."""
ROUGH = Ladder(0.4, 0.4, 0.4, 0.55, 0.15, 1.3, (0.9, 0.7), is_wary=True)
"""A fall comes with no near miss before it, so a trial cannot vouch for a lower threshold. A filter that acts late
rides the threshold until it finds an error of the value."""
AHEAD = Ladder(0.0, 0.0, 0.0, math.inf, 0.25, 1.0, ())
"""A filter that looks ahead has a threshold that was measured, and that says nothing of how near it goes to a limit."""


@dataclass
class Candidate:
    """A setting, and how it did. The driver alone has the threshold None."""

    threshold: float | None
    rule: Rule
    drive: Drive
    scales: np.ndarray
    epsilon: float
    ladder: Ladder

    @cached_property
    def start_level(self) -> float:
        """The lowest value of a start that it can vouch for: below the threshold too, unless such starts were lost."""
        values, threshold = self.drive.start_value, self.threshold or 0.0
        if (lost := values[self.drive.failed & ~self.drive.lost & (values < threshold)]).size:
            return (max(float(lost.max()), 0.0) + threshold) / 2
        return min(float(np.nanmin(values, initial=0.0)), 0.0)

    @property
    def _covered(self) -> np.ndarray:
        return self.drive.start_value >= self.start_level

    @property
    def coverage(self) -> float:
        """The share of the starts, to the nearest twentieth."""
        return round(float(self._covered.mean()) * 20) / 20

    @property
    def failure_rate(self) -> float:
        """Among the covered starts; 1 if there are none."""
        return float(self.drive.failed[self._covered].mean()) if self._covered.any() else 1.0

    @property
    def breach_rate(self) -> float:
        """The same without the episodes that the simulator lost, against which no threshold helps."""
        return float(self.drive.failed[seen].mean()) if (seen := self._covered & ~self.drive.lost).any() else 1.0

    @cached_property
    def needed(self) -> float:
        """The threshold at which about a tenth of `epsilon` would fail.

        Few episodes show no rare failure, but they show how far each dipped below the threshold. That changes little
        with the threshold, and its tail is taken to be exponential.
        """
        threshold = self.threshold or 0.0
        lowest = (self.drive.lowest / self.scales).min(1)[(self.drive.start_value >= threshold) & ~self.drive.lost]
        if not lowest.size or isinstance(self.rule, Sight):
            return threshold
        dips = threshold - np.maximum(lowest, 0)
        edge = np.quantile(dips, 0.9)
        tail = edge + (dips[dips >= edge] - edge).mean() * math.log(1 / self.epsilon)
        needed = _RESERVE * max(tail, np.quantile(dips, 1 - self.epsilon / 5, method="higher"))
        raised = self.ladder.rise * threshold * (self.breach_rate > self.epsilon / 5)
        # A filter that is at work all the time may try a lower one, in trials large enough to show epsilon's failures.
        is_heavy = self.drive.intervention_rate > 2 * self.ladder.busy and len(self.drive.failed) >= 3 / self.epsilon
        # Trials are small where steps are scarce, so that there may be no second attempt at a certificate.
        least = self.ladder.lowest if len(self.drive.failed) >= 2 / 3 * ENOUGH else self.ladder.first
        floor = min(least * (0.6 if is_heavy else 1), threshold)
        return float(np.clip(max(needed, raised), floor, HIGHEST))

    @property
    def is_safe(self) -> bool:
        """Whether it is likely to certify, with room to spare."""
        return self.breach_rate <= self.epsilon / 5 and self.needed <= 1.1 * (self.threshold or 0.0)

    @property
    def is_good(self) -> bool:
        """Whether another lesson has little to add."""
        is_light = self.drive.intervention_rate <= self.ladder.busy
        return self.is_safe and is_light and (self.threshold or 0.0) <= self.ladder.good

    def warier(self) -> tuple[float, Rule]:
        """The setting to try if this one does not certify."""
        if isinstance(self.rule, Sight):
            return self.threshold or 0.0, self.rule.warier()
        return float(f"{min(max(self.needed, self.ladder.rise * (self.threshold or 0)), HIGHEST):.2g}"), self.rule

    def rank(self) -> tuple[float, ...]:
        """Higher is better. What is safe goes by its starts covered and its score, and the rest by its failures."""
        if self.is_safe:
            return 1, self.coverage, self.drive.score
        return 0, -self.breach_rate, (self.threshold or 0.0) / self.needed

    def summary(self, names: tuple[str, ...]) -> Trial:
        """For the report."""
        drive, n_steps = self.drive, int(self.drive.length.sum())
        nearest = np.bincount((drive.lowest / self.scales).argmin(1), minlength=len(self.scales)) / len(drive.failed)
        return Trial(
            self.threshold,
            self.rule if isinstance(self.rule, float) else None,
            len(drive.failed),
            float(drive.failed.mean()),
            float(drive.task_return.mean()) if np.isfinite(drive.task_return).all() else None,
            math.sqrt(drive.change.sum() / n_steps),
            {cause: count / n_steps for cause, count in drive.causes.items()},
            dict(zip(names or ("g",), nearest.tolist(), strict=True)),
            self.rule.horizon if isinstance(self.rule, Sight) else None,
            self.rule.release if isinstance(self.rule, Handback) else None,
        )


def best_of(candidates: list[Candidate]) -> Candidate:
    """The highest in rank, unless that spoils a job which another keeps, and that one will probably certify too."""
    best = max(candidates, key=Candidate.rank)
    others = [one for one in candidates if one.breach_rate <= one.epsilon / 3 and one.coverage >= best.coverage]
    keenest = max(others, key=lambda one: one.drive.score, default=best)
    loses_much = keenest.drive.score - best.drive.score > _SPOILT * abs(keenest.drive.score)
    return keenest if loses_much and np.isfinite(best.drive.task_return).all() else best


def look_ahead(attempt: Callable[[float, Rule], Candidate | None], threshold: float, sight: Sight) -> bool:
    """Try looking ahead. Returns whether that settles the choice.

    Without a task's return, rules are judged by how little they change an action, which hides how seldom this one does.
    """
    tried = attempt(threshold, sight)
    if tried is not None and not tried.is_safe and tried.breach_rate < _HOPELESS:
        tried = attempt(*tried.warier())
    return tried is not None and tried.is_good and not np.isfinite(tried.drive.task_return).all()


def choose(attempt: Callable[[float, Rule], Candidate | None], rules: Sequence[Rule], ladder: Ladder) -> None:
    """Try settings, for as long as `attempt` has the steps for them and a better one is in sight."""
    best: Candidate | None = None
    first = ladder.first
    for index, rule in enumerate(rules):
        if ladder.is_wary and best is not None and (best.is_good or not best.is_safe):
            return
        if index == 2 and best is not None and best.rule != rules[0]:
            return
        threshold, too_low, enough = first if best is None else best.threshold or first, 0.0, math.inf
        fewest = math.inf
        for _ in range(_TRIES):
            if (tried := attempt(threshold, rule)) is None:
                return
            is_beaten = best is not None and best.is_safe and best.rule != rule and tried.drive.score < best.drive.score
            best = tried if best is None or tried.rank() > best.rank() else best
            too_low, enough = (too_low, threshold) if tried.is_safe else (threshold, enough)
            wanted = max(tried.needed, 1.25 * too_low)
            # Where the value is wrong, a filter that acts more does more harm.
            fewest = min(fewest, n_failed := int(tried.drive.failed.sum()))
            if (n_failed >= fewest + 2 and enough == math.inf) or (ladder.is_wary and tried.breach_rate > _HOPELESS):
                break
            # A higher threshold would score lower still, and one that is nearly the same is not worth its steps.
            if (is_beaten and not tried.is_safe) or wanted > 0.75 * enough or threshold >= HIGHEST:
                break
            threshold = float(f"{min(wanted, HIGHEST):.2g}")
