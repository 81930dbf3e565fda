"""A learned value against the double integrator's closed form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safety_sb3.envs.double_integrator import DoubleIntegrator


@dataclass(frozen=True)
class Comparison:
    """Two values on one grid of states, whose last axis is position and velocity."""

    states: np.ndarray
    learned: np.ndarray
    truth: np.ndarray

    @property
    def falsely_safe(self) -> np.ndarray:
        """Where an unsafe state is called safe."""
        return (self.learned >= 0) & (self.truth < 0)

    @property
    def falsely_unsafe(self) -> np.ndarray:
        """Where a safe state is called unsafe."""
        return (self.learned < 0) & (self.truth >= 0)

    @property
    def agreement(self) -> float:
        """The share of states on which the signs agree."""
        return float(np.mean((self.learned >= 0) == (self.truth >= 0)))


def compare_with_closed_form(
    value: Callable[[np.ndarray], np.ndarray], system: DoubleIntegrator, resolution: int = 200
) -> Comparison:
    """Evaluate both on a grid over the starts, none of which has failed already."""
    centres = (np.arange(resolution) + 0.5) / resolution
    states = system.start(np.stack(np.meshgrid(centres, centres), axis=-1))
    learned = value(states.reshape(-1, 2).astype(np.float32)).reshape(resolution, resolution)
    return Comparison(states, learned, system.true_value(states))
