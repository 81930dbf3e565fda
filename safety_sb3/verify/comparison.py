"""A learned value beside the true one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from safety_sb3._percent import percent
from safety_sb3.errors import ContractError
from safety_sb3.questions import answer, known_values


@dataclass(frozen=True)
class Comparison:
    """Two values on the same states. Print it for a summary.

    Attributes:
        states: The states, on the last axis.
        learned: The learned value of each.
        truth: The true value of each.
        strict: Whether a value of exactly 0 claims no win.
    """

    states: np.ndarray
    learned: np.ndarray
    truth: np.ndarray
    strict: bool = False

    def _wins(self, values: np.ndarray) -> np.ndarray:
        return values > 0 if self.strict else values >= 0

    @property
    def falsely_safe(self) -> np.ndarray:
        """Where an unsafe state is called safe."""
        return self._wins(self.learned) & ~self._wins(self.truth)

    @property
    def falsely_unsafe(self) -> np.ndarray:
        """Where a safe state is called unsafe."""
        return ~self._wins(self.learned) & self._wins(self.truth)

    @property
    def agreement(self) -> float:
        """The share of states on which the signs agree."""
        return float(np.mean(self._wins(self.learned) == self._wins(self.truth)))

    def kept(self, threshold: float = 0.0) -> float:
        """The share of the truly safe states that is valued at or above a threshold.

        Args:
            threshold: A level of the learned value, such as a certificate's.
        """
        return float(np.mean(self._wins(self.learned - threshold)[self._wins(self.truth)]))

    def __str__(self) -> str:
        return (
            f"{percent(self.agreement)} of {self.truth.size:,} states\n"
            f"  unsafe, but called safe: {percent(self.falsely_safe.mean())}\n"
            f"  safe, but called unsafe: {percent(self.falsely_unsafe.mean())}"
        )


def values_at(source: Any, states: np.ndarray, observe: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
    """What a model, a grid solution or a function says of states in the env's units, which may have any batch axes."""
    rows = states.reshape(-1, states.shape[-1])
    given = rows if observe is None else observe(rows)
    if hasattr(source, "as_controller"):
        model = source.as_controller().eval()
        source = partial(answer, model, function=partial(known_values, model))
    found = np.asarray(getattr(source, "value", source)(given))
    if found.size != len(rows):
        raise ContractError(f"{len(rows)} states got values of shape {found.shape}. Return one for each.")
    return found.reshape(states.shape[:-1])


def compare(model: Any, truth: Any, states: Any, observe: Callable[[np.ndarray], Any] | None = None) -> Comparison:
    """Compare a learned value with the true one, at the given states.

    Args:
        model: A learner, a `Controller`, or a function from a batch of observations to values.
        truth: A `GridSolution`, or a function from a batch of states to values, such as a closed form.
        states: States on the last axis. Leave out those that have failed, where nothing is learned.
        observe: From a batch of states to observations in the env's units; by default they are the same.
    """
    states = np.asarray(states, float)
    strict = hasattr(model, "as_controller") and model.as_controller().mode.strict
    return Comparison(states, values_at(model, states, observe), values_at(truth, states), strict)
