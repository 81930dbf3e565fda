"""The search for a setting, on trials that are made up."""

import numpy as np
import pytest

from safety_sb3.protection.choosing import SMOOTH, Candidate, best_of, choose
from safety_sb3.protection.drives import Drive


@pytest.mark.parametrize(("n", "wanted"), [(8, 0.05), (40, 0.05), (96, 0.025), (256, 0.025)])
def test_only_a_large_trial_leads_below_the_first_threshold(n, wanted):
    """No episode fails, each dips by 0.02, and a lower threshold scores more."""
    tried, ones, none = [], np.ones(n), np.zeros(n, bool)

    def attempt(threshold, rule):
        drive = Drive(ones, none, none, ones, ~none, np.full((n, 1), threshold - 0.02), ones - threshold, ones, {}, [])
        tried.append(Candidate(threshold, rule, drive, np.ones(1), 0.05, SMOOTH))
        return tried[-1]

    choose(attempt, SMOOTH.kappas, SMOOTH)
    assert best_of(tried).threshold == min(one.threshold for one in tried) == wanted
