"""Play episodes with a learned controller, and report how often it stays safe, wins, and was wrongly sure to."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.stepping.arena import reseed
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.stepping.ports import open_port
from safety_sb3.verify.binomial import upper_bound
from safety_sb3.verify.contests import contest

Interval = tuple[float, float]


@dataclass(frozen=True)
class EvaluationReport:
    """What `evaluate` found. Intervals are exact (Clopper-Pearson) and two-sided. Print it for a table.

    Attributes:
        n_episodes: The number of episodes played.
        confidence: The confidence of each interval.
        safe_rate: The share of episodes in which `g` was never negative.
        safe_interval: Its interval.
        success_rate: The share that was won: in reach-avoid, by reaching the target before any failure; otherwise by
            staying safe.
        success_interval: Its interval.
        n_certified: The number of episodes whose start the model valued `>= 0`, or `> 0` in a strict mode. A
            Cumulative model certifies none.
        false_safe_rate: The share of those that was not won. 0 if there were none.
        false_safe_interval: Its interval; (0, 1) if there were none.
        lowest_margin: The lowest `g` of all episodes.
        mean_lowest_margin: The mean over episodes of their lowest `g`.
        mean_length: The mean number of steps.
        mean_return: The mean sum of rewards. It ranks Cumulative learners, and says little about margins.
        failures_by_margin: If the env names its margins, how many episodes failed on each, the most frequent first.
            A step that breaks several counts for the lowest.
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
    mean_return: float
    failures_by_margin: dict[str, int] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        def row(name: str, rate: float, interval: Interval) -> str:
            return f"{name:<14}{rate:7.1%}  [{interval[0]:.1%}, {interval[1]:.1%}]"

        limits = [f"{name} ({count})" for name, count in self.failures_by_margin.items()]
        if len(limits) > 6:
            limits[5:] = [f"and {len(limits) - 5} others"]
        false_safe = row("false safe", self.false_safe_rate, self.false_safe_interval)
        return "\n".join(
            [
                f"{self.n_episodes} episodes, {100 * self.confidence:g}% intervals",
                row("safe", self.safe_rate, self.safe_interval),
                row("success", self.success_rate, self.success_interval),
                f"{false_safe}  of {self.n_certified} starts valued as wins",
                f"{'lowest margin':<14}{self.lowest_margin:7.3g}",
                *([f"{'failed on':<14}{', '.join(limits)}"] if limits else []),
            ]
        )


def evaluate(
    model: Any,
    env: AnyEnv,
    n_episodes: int = 1000,
    seed: int | None = None,
    *,
    adversary: Any = "auto",
    deterministic: bool = True,
    max_ep_steps: int | None = None,
    confidence: float = 0.95,
    mode: str | None = None,
) -> EvaluationReport:
    """Play a learner's controller from the env's own starts.

    Each env plays a share of the episodes that is fixed in advance, so short episodes are not favoured. An episode
    counts up to its first failure, its end or `max_ep_steps`: the rates say nothing of what happens later.

    Args:
        model: Any learner, a `Controller` or a `TwoStageController`. A one-player model can be played on a game whose
            control is its action.
        env: An env of any kind, or its id. If the model was trained behind `VecNormalize` or `TensorVecNormalize`,
            those statistics are applied exactly once, whether or not this env has such a wrapper.
        n_episodes: The number of episodes.
        seed: Seeds the env and the policy's noise, to make the result repeatable.
        adversary: On a game, who plays the disturbance. `"none"` or None: zero, or the nearest to it that the box
            allows. `"random"`: uniform at each step. `"learned"`: the model's own. `"worst"`: each one in the model's
            league, of which the lowest result is reported. Also a constant array, another two-player model, or a
            function from a batch of NumPy observations to disturbances in the env's units. `"auto"` is `"learned"`
            for a two-player model, and otherwise `"none"`.
        deterministic: Whether to play the most likely action.
        max_ep_steps: Ends episodes earlier than the env would. An env without a time limit needs it.
        confidence: The confidence of each interval.
        mode: The mode by which episodes are judged; by default the model's own.
    """
    if n_episodes < 1 or (max_ep_steps is not None and max_ep_steps < 1) or not 0 < confidence < 1:
        raise ContractError(
            "Pass n_episodes >= 1, max_ep_steps >= 1 or None, and 0 < confidence < 1, "
            f"not {n_episodes}, {max_ep_steps} and {confidence}."
        )
    with contest("evaluate", model, env, n_episodes, seed, deterministic) as match:
        reports, judge = [], get_mode(mode or match.controller.mode)
        for act in match.against(adversary):
            if seed is not None:
                reseed(match.env, seed)
            episodes = run_episodes(port := open_port(match.env, judge), act, match.value, n_episodes, max_ep_steps)
            reports.append(summarize(episodes, confidence, match.controller.mode, port.margin_names))
    return min(reports, key=lambda report: report.success_rate if judge.is_margin else report.mean_return)


def summarize(
    episodes: np.ndarray, confidence: float, valued_in: Mode, margin_names: tuple[str, ...]
) -> EvaluationReport:
    """The report on a runner's episode records, whose start values are those of a learner in the mode `valued_in`."""
    certified = valued_in.certifies(episodes["start_value"])
    broken = Counter(margin_names[i] for i in episodes["limit"][~episodes["safe"]] if margin_names)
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
    )


def rate(hits: np.ndarray, confidence: float) -> tuple[float, Interval]:
    """The share of hits, and its two-sided interval."""
    k, n, tail = int(hits.sum()), len(hits), (1 - confidence) / 2
    return k / max(n, 1), (1 - float(upper_bound(n - k, n, tail)), float(upper_bound(k, n, tail)))
