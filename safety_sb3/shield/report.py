"""What `protect` measured, which is saved with the filter."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from safety_sb3._percent import percent


class Trial(NamedTuple):
    """One setting of the filter, on the starts that it was chosen on. The driver alone has no threshold.

    Attributes:
        threshold: In units of each margin's typical size.
        kappa: None for a rule without one.
        n_episodes: The episodes played.
        failure_rate: The share of them that broke a limit.
        task_return: The mean sum of the env's own reward; None if it keeps none.
        action_change: The root mean square of the change to the driver's actions, with each entry scaled to [-1, 1].
        interventions: For each cause, the share of the steps on which the filter stepped in for it.
        at_stake: For each margin, the share of the episodes in which it came nearest to 0.
        horizon: The most steps that it looks ahead; None for a rule that does not.
        release: The value up to which the fallback keeps control; None for a rule that hands it back at once.
    """

    threshold: float | None
    kappa: float | None
    n_episodes: int
    failure_rate: float
    task_return: float | None
    action_change: float
    interventions: dict[str, float]
    at_stake: dict[str, float]
    horizon: int | None = None
    release: float | None = None

    @property
    def rule(self) -> str:
        """Its setting besides the threshold, in words."""
        if self.horizon is not None:
            return f"{self.horizon} steps ahead"
        if self.release is not None:
            return f"release {self.release:g}"
        return "switching" if self.kappa is None else f"kappa {self.kappa:g}"


@dataclass(frozen=True)
class ProtectionReport:
    """The three figures of a filter, and how it was chosen. Print it for a summary, or call `save_html`.

    The trials chose the filter, so they may flatter it. The certificate's episodes were fresh.

    Attributes:
        steps: The env steps taken in all, the certificate's included.
        budget: The most that were allowed, if a budget was given.
        chosen: The trial of this filter; None if it was never tried.
        alone: That of the driver alone, on the same starts.
        trials: All settings that were tried with these networks.
        certificate: The certificate's text; None if there is none.
        notes: What was decided or noticed, in sentences.
        episode: From one start, each step's margin `"alone"` and `"filtered"`, and whether the filter `"intervened"`.
    """

    steps: int
    budget: int | None
    chosen: Trial | None = None
    alone: Trial | None = None
    trials: list[Trial] = field(default_factory=list, repr=False)
    certificate: str | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list)
    episode: dict[str, list[float]] = field(default_factory=dict, repr=False)

    @property
    def task_return(self) -> float | None:
        """The driver's behind the filter; None if the env keeps no reward of its own."""
        return self.chosen and self.chosen.task_return

    @property
    def task_return_alone(self) -> float | None:
        """The driver's without it, on the same starts. An episode stops scoring when it fails."""
        return self.alone and self.alone.task_return

    def rows(self) -> dict[str, str]:
        """The summary, by the names of its lines."""
        rows, own, alone = {}, self.chosen, self.alone
        if own is not None:
            rows["failures"] = f"{percent(own.failure_rate)} of {own.n_episodes:,} episodes"
            rows["failures"] += f"; the driver alone {percent(alone.failure_rate)}" if alone else ""
            if own.task_return is not None:
                rows["task return"] = f"{own.task_return:.4g}"
                rows["task return"] += f"; the driver alone {alone.task_return:.4g}" if alone else ""
            causes = ", ".join(f"{cause} {percent(share)}" for cause, share in own.interventions.items() if share)
            rows["intervened"] = f"{percent(sum(own.interventions.values()))} of the steps" + f" ({causes})" * bool(
                causes
            )
            rows["chosen"] = f"threshold {own.threshold:.3g}, {own.rule}"
        return rows | {"env steps": f"{self.steps:,}" + (f" of {self.budget:,} allowed" if self.budget else "")}

    def __str__(self) -> str:
        lines = [f"{name:<13}{text}" for name, text in self.rows().items()]
        return "\n".join([*lines, *self.notes, self.certificate or "It has no certificate."])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write it as one page, with its pictures inside.

        Args:
            path: The file to write.
        """
        from safety_sb3.shield.report_page import write_page

        write_page(self, path)

    def to_json(self) -> str:
        """The text that a saved filter holds."""
        return json.dumps(asdict(self), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`.

        Args:
            text: The JSON.
        """
        data: Any = json.loads(text)
        single = {name: data[name] and Trial(*data[name]) for name in ("chosen", "alone")}
        return cls(**data | single | {"trials": [Trial(*one) for one in data["trials"]]})
