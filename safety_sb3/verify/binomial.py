"""Exact bounds on a rate (Clopper and Pearson), as Lin and Bansal (L4DC 2024) use them to verify a learned set."""

import math
from typing import Any

import numpy as np
from scipy.special import betaincc, betainccinv


def upper_bound(failures: Any, n: Any, risk: float) -> np.ndarray:
    """The rate at which so few `failures` in `n` trials have the probability `risk`; 1 if all trials failed."""
    a, successes = np.broadcast_arrays(failures + 1.0, n - failures)
    bound = np.where(successes > 0, betainccinv(a, successes, risk), 1.0)
    # SciPy's inverse can be far too low, as at 999 failures in 10⁸, so the distribution itself has the last word.
    is_off = (successes > 0) & ~np.isclose(betaincc(a, successes, bound), risk, rtol=1e-8, atol=0)
    bound[is_off] = _bisected(a[is_off], successes[is_off], risk)
    return bound


def _bisected(a: np.ndarray, b: np.ndarray, risk: float) -> np.ndarray:
    """The lowest rates at which the tail is at most `risk`. Geometric steps find a tiny one to full precision."""
    low, high = np.full(len(a), 1e-100), np.ones(len(a))
    for _ in range(64 if len(a) else 0):
        middle = np.sqrt(low * high)
        suffices = betaincc(a, b, middle) <= risk
        low, high = np.where(suffices, low, middle), np.where(suffices, middle, high)
    return high


def trials_needed(epsilon: float, risk: float, rate: float = 0.0) -> int:
    """About the fewest trials that bound the rate by `epsilon`, if a share `rate < epsilon` of them fails."""
    n = math.ceil(math.log(risk) / math.log1p(-epsilon))
    while upper_bound(rate * n, n, risk) > epsilon and n < 1e15:
        n = math.ceil(1.1 * n)
    return n
