"""What every Bellman operator must satisfy."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.testing import problem
from safety_sb3.testing.problem import require

_SLACK = 1e-9


def check_mode(mode: str | Mode, seed: int = 0) -> None:
    """Check a mode's backup on random margins and on a small graph. It takes under a second.

    Every backup must be monotone in `v_next`, contract by γ, ignore `v_next` at termination, and give the same on
    NumPy arrays as on tensors. A margin mode's must also value a failure as a loss, and stay below the larger of
    `v_next` and its own value at γ = 0, since learners cap values by that. If it needs no signal but `l_x`, its fixed
    point must certify exactly the graph's winning states.

    Args:
        mode: A `Mode`, or the name of a registered one.
        seed: Chooses the random margins.
    """
    mode, rng = get_mode(mode), np.random.default_rng(seed)
    for gamma in (0.0, 0.5, 0.9, 0.999):
        _check_backup(mode, gamma, rng)
    if mode.is_margin and set(mode.signals) <= {"l_x"}:
        values = problem.action_values(mode, 0.99).max(axis=1)
        wins = np.isin(
            np.arange(len(values)), [*problem.FORKS, problem.TARGET, *[problem.LOOP] * (mode.arrived is None)]
        )
        for states, what in [
            (problem.SLIDE, "that must fail"),
            ([*problem.FORKS, problem.TARGET], "that can reach the target safely"),
            ([problem.LOOP], "that stays safe and never arrives"),
        ]:
            require(
                mode.certifies(values[states]) == wins[states],
                f"The fixed point of {mode.name} misjudges a state {what}: it gives {values[states]}. "
                "If 0 is no win in this mode, set strict=True.",
            )


def _check_backup(mode: Mode, gamma: float, rng: np.random.Generator) -> None:
    g, low, *columns = rng.normal(size=(2 + len(mode.signals), 1000)) * rng.choice([0.01, 1, 100], 1000)
    high, running = low + rng.exponential(size=1000) * np.abs(g), np.ones(1000, bool)
    signals = dict(zip(mode.signals, columns, strict=True))

    def holds(condition: Any, fault: str) -> None:
        i = int(np.argmin(condition))
        at = ", ".join(f"{name}={column[i]:.4g}" for name, column in {"g": g, "v_next": low, **signals}.items())
        require(condition, f"The backup of {mode.name} {fault}, as at {at} and γ={gamma}.")

    below, above = (mode.target(g, v, running, gamma, signals) for v in (low, high))
    last, other_last = (mode.target(g, v, ~running, gamma, signals) for v in (low, high))
    require(np.shape(below) == np.shape(last) == g.shape, f"The backup of {mode.name} is not elementwise.")
    holds(np.isfinite(below) & np.isfinite(last), "is not finite")
    holds(above >= below - _SLACK, "is not monotone: a higher v_next gives a lower target")
    holds(above - below <= gamma * (high - low) + _SLACK, "does not contract by γ")
    holds(last == other_last, "reads v_next at termination")
    for not_done, expected in ((running, below), (~running, last)):
        tensors = {name: th.tensor(column) for name, column in signals.items()}
        result = mode.target(th.tensor(g), th.tensor(low), th.tensor(not_done), gamma, tensors)
        require(isinstance(result, th.Tensor), f"The backup of {mode.name} turns tensors into {type(result).__name__}.")
        holds(np.isclose(result.numpy(), expected), "differs between NumPy and torch")
    if mode.is_margin:
        holds(~mode.certifies(last) | (g >= 0), "values a failure as a win")
        ceiling = np.maximum(low, mode.target(g, 0 * g, running, 0.0, signals))
        holds(below <= ceiling + _SLACK, "exceeds both v_next and its own value at γ = 0")
