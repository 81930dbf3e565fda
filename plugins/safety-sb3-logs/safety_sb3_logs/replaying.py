"""A filter over a recorded log."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from gymnasium import spaces
from matplotlib.figure import Figure

import safety_sb3 as s3
from safety_sb3_logs.log import Log

_UNFAMILIAR, _OUT_OF_BOUNDS, _UNNAMED = "(outside the training range)", "(action out of bounds)", "(the margin)"
_MOST_LISTED, _MOST_ACTIONS = 10, 4


@dataclass(frozen=True, eq=False)
class Replay:
    """What `replay` found. Print it for a report.

    Attributes:
        log: The log.
        threshold: The filter's.
        rows: The log's rows that were judged: all but the last of each episode.
        steps: The `safety_sb3.Review` of those.
        causes: For each, the limit with the lowest value if the filter intervened, or another cause in brackets.
            Empty if it did not.
    """

    log: Log
    threshold: float
    rows: np.ndarray
    steps: s3.Review
    causes: np.ndarray

    def summary(self) -> dict[str, Any]:
        """The report as plain data. Its rows count from 0, and `last_row` is included."""
        episodes, causes = self.log.episode[self.rows], self.causes
        edges = np.flatnonzero((causes[1:] != causes[:-1]) | (np.diff(self.rows) > 1)) + 1
        stretches = [
            {"episode": str(episodes[i[0]]), "first_row": int(self.rows[i[0]]), "last_row": int(self.rows[i[-1]])}
            | {"cause": str(causes[i[0]])}
            for i in np.split(np.arange(len(causes)), edges)
            if self.steps.intervened[i[0]]
        ]
        # The steps that led from a safe row to a failed one.
        failing = (self.log.g[self.rows] >= 0) & (self.log.g[self.rows + 1] < 0)
        return {
            "steps": len(self.rows),
            "intervention_rate": float(self.steps.intervened.mean()),
            "unfamiliar_rate": float(1 - self.steps.is_familiar.mean()),
            "by_cause": dict(Counter(map(str, causes[self.steps.intervened])).most_common()),
            "failures": int(failing.sum()),
            "failures_passed": int((failing & ~self.steps.intervened).sum()),
            "stretches": stretches,
        }

    def __str__(self) -> str:
        found = self.summary()
        lines = [
            "The filter would have changed {intervention_rate:.1%} of {steps:,} actions.".format(**found),
            *(f"  {count:>8,}  {cause}" for cause, count in found["by_cause"].items()),
            "{unfamiliar_rate:.1%} of the observations lie outside the training range.".format(**found),
            "Of {failures} steps into g < 0, the filter would have passed {failures_passed}.".format(**found),
            *(
                "  episode {episode}, rows {first_row} to {last_row}: {cause}".format(**one)
                for one in found["stretches"][:_MOST_LISTED]
            ),
        ]
        more = len(found["stretches"]) - _MOST_LISTED
        return "\n".join(lines + [f"  and {more:,} more stretches"] * (more > 0))

    @matplotlib.rc_context({"text.parse_math": False})
    def plot(self) -> Figure:
        """The margin and the value, the causes of interventions, and up to four entries of the action."""
        causes, n = list(self.summary()["by_cause"]), min(self.steps.actions.shape[1], _MOST_ACTIONS)
        heights = [2, 0.4 + 0.2 * len(causes), *[1] * n]
        figure = Figure(figsize=(10, 1 + 1.2 * sum(heights)), layout="constrained")
        top, middle, *others = figure.subplots(len(heights), sharex=True, height_ratios=heights)

        def by_row(judged: np.ndarray) -> np.ndarray:
            column = np.full(len(self.log.g), np.nan)
            column[self.rows] = judged
            return column

        # A NaN between two episodes breaks the line there.
        margins = np.insert([np.arange(len(self.log.g)), self.log.g], np.flatnonzero(self.log.is_last) + 1, np.nan, 1)
        top.plot(*margins, color="#999999", label="margin g")
        top.plot(by_row(self.steps.value), color="#2166ac", label="value of the logged action")
        top.axhline(self.threshold, color="black", linestyle=":", label="threshold")
        top.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
        middle.eventplot(
            [self.rows[self.causes == cause] for cause in causes] or [[]], colors="#b2182b", linelengths=0.7
        )
        middle.set_yticks(range(len(causes)), causes)
        middle.set_title("Where it would have intervened, and why", loc="left", fontsize=10)
        for i, ax in enumerate(others):
            ax.plot(self.log.action[:, i], color="#999999", label="logged")
            ax.plot(
                by_row(np.where(self.steps.intervened, self.steps.actions[:, i], np.nan)),
                ".",
                color="#b2182b",
                markersize=3,
                label="the filter's",
            )
            ax.set_title(self.log.names[self.log.obs.shape[1] + i], loc="left", fontsize=10)
        others[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
        others[-1].set_xlabel("row of the log")
        return figure


def replay(shield: s3.SafetyFilter, log: Log) -> Replay:
    """Ask a filter about each logged action. The log cannot show what would have followed an intervention.

    Args:
        shield: A filter whose model observes a Box.
        log: Its columns are the model's observations and controls, in their order and units, at the simulator's rate.
            A game's disturbance may follow the controls.
    """
    model, memory = shield.controller, shield.controller.traits.memory
    space = model.observation_space if memory is None else memory.space
    if not isinstance(space, spaces.Box):
        raise s3.ContractError(f"A log holds rows of numbers, and the model observes {space}. Use safety_sb3.review.")
    d, m, more = (
        math.prod(one.shape or ()) if one else 0 for one in (space, model.action_space, model.disturbance_space)
    )
    if log.obs.shape[1] != d or log.action.shape[1] not in (m, m + more):
        raise s3.ContractError(
            f"The model takes {d} observed numbers and {m} controls, and the log has {log.obs.shape[1]} and "
            f"{log.action.shape[1]}. Log the columns that the simulator has, in its order."
        )
    if not len(rows := np.flatnonzero(~log.is_last)):
        raise s3.ContractError("Each episode of the log has one row, and so no action. Give longer ones.")
    obs, taken = np.float32(log.obs).reshape(-1, *space.shape), log.action[:, :m]
    reviews = [s3.review(shield, obs[i], taken[i]) for i in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)]
    steps = s3.Review(*map(np.concatenate, zip(*reviews, strict=True)))
    limits = np.array(model.margin_names)[steps.margin_values.argmin(1)] if model.margin_names else _UNNAMED
    cases = [~steps.intervened, ~steps.is_familiar, np.isnan(steps.value)]
    return Replay(log, shield.threshold, rows, steps, np.select(cases, ["", _UNFAMILIAR, _OUT_OF_BOUNDS], limits))
