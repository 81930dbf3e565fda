"""The bound against the binomial's own terms, summed in 60 digits."""

from decimal import Decimal, localcontext

import numpy as np
import pytest

from safety_sb3.verify import binomial
from safety_sb3.verify.report import rate


def at_most(failures, n, chance):
    with localcontext(prec=60):
        p = Decimal(float(chance))
        terms = [(1 - p) ** n]
        for k in range(failures):
            terms.append(terms[-1] * (n - k) * p / ((k + 1) * (1 - p)))
        return float(sum(terms))


@pytest.mark.parametrize("risk", [0.5, 1e-3, 1e-9, 1e-16])
def test_so_few_failures_have_the_chance_risk_at_the_bound(risk):
    failures, n = np.meshgrid([0, 1, 40, 998, 999, 1000], [5000, 10**7, 3 * 10**7, 10**8, 10**9, 10**12])
    bounds = binomial.upper_bound(failures, n, risk)
    chances = list(map(at_most, failures.ravel().tolist(), n.ravel().tolist(), bounds.ravel()))
    np.testing.assert_allclose(chances, risk, rtol=1e-7)
    assert binomial.upper_bound(999, 10**8, risk) == bounds[3, 4]


@pytest.mark.parametrize("factor", [0.5, 1.001, np.nan])
def test_any_fault_of_the_inverse_is_mended(factor, monkeypatch):
    inverse = binomial.betainccinv
    monkeypatch.setattr(binomial, "betainccinv", lambda *arguments: factor * inverse(*arguments))
    some, every = binomial.upper_bound(np.array([3, 50]), 50, 0.01)
    assert (at_most(3, 50, some), every) == (pytest.approx(0.01, rel=1e-9), 1)


@pytest.mark.parametrize("count", [999, 1000])
def test_both_ends_of_an_interval(count):
    flags = np.zeros(n := 3 * 10**7, bool)
    flags[:count] = True
    low, high = rate(flags, 0.998)[1]
    assert (1 - at_most(count - 1, n, low), at_most(count, n, high)) == pytest.approx((0.001, 0.001), rel=1e-7)
