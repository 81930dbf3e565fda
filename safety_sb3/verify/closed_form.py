"""A learned value against the double integrator's closed form."""

from collections.abc import Callable

import numpy as np

from safety_sb3.envs.double_integrator import DoubleIntegrator
from safety_sb3.verify.comparison import Comparison, compare


def compare_with_closed_form(
    value: Callable[[np.ndarray], np.ndarray], system: DoubleIntegrator, resolution: int = 200
) -> Comparison:
    """Evaluate both on a grid over the starts, none of which has failed already."""
    centres = (np.arange(resolution) + 0.5) / resolution
    return compare(value, system.true_value, system.start(np.stack(np.meshgrid(centres, centres), axis=-1)))
