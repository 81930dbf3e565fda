"""The critics' loss on sheets."""

from typing import Any

import numpy as np

from safety_sb3.kernels.elementary import HALF, ONE, ZERO, f32
from safety_sb3.kernels.jit import inner


@inner(sums=True)
def critic_slopes(values: np.ndarray, targets: np.ndarray, weights: np.ndarray, slopes: np.ndarray, n: int) -> Any:
    """The weighted sum of `named_margins.critic_loss` over `n` columns. Its gradient is written to `slopes`."""
    k, loss = len(values), ZERO
    share = ONE / f32(k)
    for i in range(k):
        for j in range(n):
            error = values[i, j] - targets[i, j]
            slopes[i, j] = slope = share * weights[j] * error
            loss += slope * error
    for j in range(n if k > 1 else 0):
        lowest, goal = 0, targets[0, j]
        for i in range(1, k):
            lowest, goal = i if values[i, j] < values[lowest, j] else lowest, min(goal, targets[i, j])
        error = values[lowest, j] - goal
        slopes[lowest, j] += weights[j] * error
        loss += weights[j] * error * error
    return HALF * loss
