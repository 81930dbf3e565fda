"""The zero level for a risk, on values whose chance of losing is known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from safety_sb3.refinement.values import set_level


def levels(edge, risk, n):
    """Over many samples. The chance of losing is `risk` at the value `edge`, and rises as the value falls."""
    found = []
    for seed in range(100):
        said, luck = torch.rand(2, n, 1, generator=torch.Generator().manual_seed(seed))
        said, fit = 2 * said - 1, SimpleNamespace(outcomes=lambda states: states, level=torch.zeros(()))
        set_level(fit, said, luck - (risk + 0.5 * (edge - said)), risk)
        found.append(float(fit.level))
    return np.array(found)


@pytest.mark.parametrize("risk", [0.05, 0.3])
def test_luck_does_not_lower_a_level_that_is_right(risk):
    assert np.mean(levels(0.0, risk, 2000) < 0) <= 0.02


@pytest.mark.parametrize("edge", [-0.4, 0.4])
@pytest.mark.parametrize("risk", [0.05, 0.3])
def test_a_level_that_is_clearly_wrong_moves_to_the_edge(risk, edge):
    assert np.median(levels(edge, risk, 5000)) == pytest.approx(edge, abs=0.03)
