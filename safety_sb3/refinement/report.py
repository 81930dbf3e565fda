"""What `refine` measured on episodes that nothing was fitted to."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Scores:
    """How a controller and its value did from some states.

    Attributes:
        n_episodes: How many states were tried.
        success: The share from which the controller won.
        called_safe: The share that the value called safe.
        false_safe: Of those, the share from which the controller lost.
        false_unsafe: Of the states from which it won, the share that the value called unsafe.
    """

    n_episodes: int
    success: float
    called_safe: float
    false_safe: float
    false_unsafe: float


def scores(won: np.ndarray, is_called_safe: np.ndarray) -> Scores:
    """From a flag of each kind for each episode."""

    def share(these: np.ndarray, among: np.ndarray) -> float:
        return float((these & among).sum() / max(among.sum(), 1))

    every = np.ones_like(won)
    wrong = share(~won, is_called_safe), share(~is_called_safe, won)
    return Scores(len(won), share(won, every), share(is_called_safe, every), *wrong)


@dataclass(frozen=True)
class RefinementReport:
    """The model before and after `refine`, on fresh episodes. It is in `model.refinement`; print it for a table.

    Each of the four scores has the attributes `n_episodes`, `success`, `called_safe`, `false_safe` (the share of the
    states called safe from which the controller lost) and `false_unsafe` (the share of those from which it won that
    were called unsafe). On a game, all are against the strongest adversary that was found for the final controller.

    Attributes:
        before: The scores of the model as it was, from the env's starts.
        after: Those of the refined model.
        pushed_before: The scores of the model as it was, from states that it was pushed or driven into.
        pushed_after: Those of the refined model.
        has_new_controller: Whether the refined model has another controller.
        is_kept: False if refining did not help, so that the model was left as it was.
        steps: The env steps that were taken.
    """

    before: Scores
    after: Scores
    pushed_before: Scores
    pushed_after: Scores
    has_new_controller: bool
    is_kept: bool
    steps: int

    def __str__(self) -> str:
        rows = {
            "from starts, before": self.before,
            "from starts, after": self.after,
            "after a push, before": self.pushed_before,
            "after a push, after": self.pushed_after,
        }
        lines = [f"{'':22}{'episodes':>9}{'success':>9}{'called safe':>13}{'false safe':>12}{'false unsafe':>14}"]
        for name, one in rows.items():
            shares = f"{one.success:9.1%}{one.called_safe:13.1%}{one.false_safe:12.1%}{one.false_unsafe:14.1%}"
            lines.append(f"{name:22}{one.n_episodes:9,}{shares}")
        if not self.is_kept:
            verdict = "Refining did not help, so the model is as it was."
        elif self.has_new_controller:
            verdict = "The model has a new controller, and a value fitted to it."
        else:
            verdict = "No better controller was found. The value is fitted to the one that the model had."
        return "\n".join([*lines, f"{verdict} {self.steps:,} env steps."])
