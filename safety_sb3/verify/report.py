"""What `evaluate` reports."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from safety_sb3._percent import exact_percent, percent
from safety_sb3.modes import Mode
from safety_sb3.shield.certificate import trend
from safety_sb3.stepping.episodes import failed_late
from safety_sb3.verify.binomial import upper_bound

Interval = tuple[float, float]


@dataclass(frozen=True)
class EvaluationReport:
    """What `evaluate` found. Intervals are exact (Clopper-Pearson) and two-sided. Print it for a table.

    Attributes:
        n_episodes: The number of episodes played.
        confidence: The confidence of each interval.
        safe_rate: The share of episodes in which `g` was never negative, less any early ends that are not safe.
        safe_interval: Its interval.
        success_rate: The share that was won: in reach-avoid, by reaching the target before any failure; otherwise by
            staying safe.
        success_interval: Its interval.
        n_certified: The number of episodes whose start the model valued `>= 0`, or `> 0` in a strict mode; for a
            filter, at or above its threshold. A Cumulative model and a plain function certify none.
        false_safe_rate: The share of those that was not won. 0 if there were none.
        false_safe_interval: Its interval; (0, 1) if there were none.
        lowest_margin: The lowest `g` of all episodes.
        mean_lowest_margin: The mean over episodes of their lowest `g`.
        mean_length: The mean number of steps.
        mean_return: The mean sum of rewards. It ranks Cumulative learners. Where the reward is a margin, read
            `task_return`.
        failures_by_margin: If the env names its margins, how many episodes failed on each, the most frequent first.
            A step that breaks several counts for the lowest.
        n_late_failures: The failures from certified starts that came in the second half of the longest episode. If
            there are any, expect more in a longer run.
        action_change: The mean size of the change in an entry of the control from one step to the next.
        intervention_rate: The share of the steps on which the filter changed the proposal; None without a filter.
        switch_rate: The share of the steps on which it began or ceased to.
        interventions: `intervention_rate` by its causes, as `Decision.cause` names them.
        adversary: On a game, who played the disturbance. The rates say nothing of a stronger one.
        n_ended_early: The episodes that the env ended with `g >= 0`, before its time limit and outside any target.
        early_end: What those were said to mean. They count as safe only if it is `"safe"`.
        task_return: The mean sum of the env's own reward, which `with_margins` keeps; None if there is none. An episode
            stops scoring when it fails.
        task_return_alone: For a filter, that of the driver without it, on the same starts.
        task_shortfall: The share of that which the filter cost, over the steps before the driver alone failed.
        safe_rate_alone: For a filter, the `safe_rate` of the driver without it. None for a hostile one.
    """

    n_episodes: int
    confidence: float
    safe_rate: float
    safe_interval: Interval
    success_rate: float
    success_interval: Interval
    n_certified: int
    false_safe_rate: float
    false_safe_interval: Interval
    lowest_margin: float
    mean_lowest_margin: float
    mean_length: float
    mean_return: float = field(repr=False)
    failures_by_margin: dict[str, int] = field(default_factory=dict, hash=False)
    n_late_failures: int = 0
    action_change: float | None = None
    intervention_rate: float | None = None
    switch_rate: float | None = None
    interventions: dict[str, float] = field(default_factory=dict, hash=False)
    adversary: str | None = None
    n_ended_early: int = 0
    task_return: float | None = None
    task_return_alone: float | None = None
    task_shortfall: float | None = None
    safe_rate_alone: float | None = None
    early_end: str | None = None

    def __str__(self) -> str:
        def row(name: str, rate: float, interval: Interval) -> str:
            return f"{name:<14}{percent(rate):>7}  [{percent(interval[0])}, {percent(interval[1])}]"

        limits = [f"{name} ({count})" for name, count in self.failures_by_margin.items()]
        if len(limits) > 6:
            limits[5:] = [f"and {len(limits) - 5} others"]
        has_goal = self.intervention_rate is None or self.success_rate != self.safe_rate
        false_safe = row("false safe", self.false_safe_rate, self.false_safe_interval)
        return "\n".join(
            [
                f"{self.n_episodes} episodes, {exact_percent(self.confidence)} intervals",
                row("safe", self.safe_rate, self.safe_interval),
                *([row("success", self.success_rate, self.success_interval)] if has_goal else []),
                f"{false_safe}  of {self.n_certified} starts valued as wins",
                f"{'lowest margin':<14}{self.lowest_margin:7.3g}",
                *([f"{'failed on':<14}{', '.join(limits)}"] if limits else []),
                *([f"{'over time':<14}{trend(self.n_late_failures)}"] if self.n_late_failures else []),
                *self._task_rows(),
                *self._filter_rows(),
            ]
        )

    def _task_rows(self) -> list[str]:
        rows = [] if self.adversary is None else [f"{'adversary':<14}{self.adversary}"]
        if self.n_ended_early:
            meaning = "safe" if self.early_end == "safe" else "failures"
            rows.append(f"{'ended early':<14}{self.n_ended_early:>7}  by the env with g >= 0, and counted as {meaning}")
        if self.task_return is not None:
            rows.append(f"{'task return':<14}{self.task_return:7.4g}")
        if self.safe_rate_alone is not None:
            score = "" if self.task_return_alone is None else f", with a task return of {self.task_return_alone:.4g}"
            rows.append(f"{'driver alone':<14}{percent(self.safe_rate_alone):>7}  safe{score}")
        return rows

    def _filter_rows(self) -> list[str]:
        if self.intervention_rate is None or self.switch_rate is None:
            return []
        causes = ", ".join(f"{cause} {percent(share)}" for cause, share in self.interventions.items() if share)
        return [
            f"{'intervened':<14}{percent(self.intervention_rate):>7}  of the steps" + f" ({causes})" * bool(causes),
            f"{'switched':<14}{percent(self.switch_rate):>7}  of the steps",
            f"{'action change':<14}{self.action_change:7.3g}  a step",
        ]


def summarize(
    episodes: np.ndarray, confidence: float, valued_in: Mode, margin_names: tuple[str, ...], level: float = 0.0
) -> EvaluationReport:
    """The report on a runner's episode records, whose start values are those of a learner in the mode `valued_in`."""
    certified = valued_in.certifies(episodes["start_value"] - level)
    broken = Counter(margin_names[i] for i in episodes["limit"][episodes["lowest"] < 0] if margin_names)
    return EvaluationReport(
        len(episodes),
        confidence,
        *rate(episodes["safe"], confidence),
        *rate(episodes["won"], confidence),
        int(certified.sum()),
        *rate(~episodes["won"][certified], confidence),
        lowest_margin=float(episodes["lowest"].min()),
        mean_lowest_margin=float(episodes["lowest"].mean()),
        mean_length=float(episodes["length"].mean()),
        mean_return=float(episodes["total"].mean()),
        failures_by_margin=dict(broken.most_common()),
        n_late_failures=int(failed_late(episodes[certified], episodes["length"].max()).sum()),
        n_ended_early=int(episodes["ended_early"].sum()),
    )


def rate(hits: np.ndarray, confidence: float) -> tuple[float, Interval]:
    """The share of hits, and its two-sided interval."""
    k, n, tail = int(hits.sum()), len(hits), (1 - confidence) / 2
    return k / max(n, 1), (1 - float(upper_bound(n - k, n, tail)), float(upper_bound(k, n, tail)))
