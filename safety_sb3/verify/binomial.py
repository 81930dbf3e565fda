"""Exact bounds on a rate (Clopper and Pearson), as Lin and Bansal (L4DC 2024) use them to verify a learned set."""

import math
from typing import Any

import numpy as np
from scipy.special import betaincinv


def upper_bound(failures: Any, n: Any, risk: float) -> np.ndarray:
    """The rate at which so few `failures` in `n` trials have the probability `risk`; 1 if all trials failed."""
    successes = np.asarray(n - failures, float)
    return np.where(successes > 0, betaincinv(failures + 1, np.maximum(successes, 1e-9), 1 - risk), 1.0)


def trials_needed(epsilon: float, risk: float, rate: float = 0.0) -> int:
    """About the fewest trials that bound the rate by `epsilon`, if a share `rate < epsilon` of them fails."""
    n = math.ceil(math.log(risk) / math.log1p(-epsilon))
    while upper_bound(rate * n, n, risk) > epsilon and n < 1e15:
        n = math.ceil(1.1 * n)
    return n
