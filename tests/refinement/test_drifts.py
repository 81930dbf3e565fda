"""What a one-step model misses in a random env, and that a controller is trained against it."""

import numpy as np
import torch as th
from gymnasium import spaces
from tqdm.auto import tqdm

from safety_sb3.networks.fitted import Actor, Fit
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.imagination import Imagination
from safety_sb3.refinement.one_step import drifts_in
from safety_sb3.refinement.rollouts import Round
from safety_sb3.transitions import TransitionBatch


def point_below_a_wall():
    """It moves by a tenth of the action, and the margin is 1 less its first entry."""
    th.manual_seed(0)
    fit = Fit(spaces.Box(-9, 9, (2,)), [spaces.Box(-1, 1, (1,))], ["wall"], 1, False, [False]).requires_grad_(False)
    fit.dynamics.spread.zero_()
    fit.dynamics.linear[2, 0] = 0.1
    fit.margins.network.last.weight.zero_()
    fit.margins.network.skip.weight[0, 0] = -1
    return fit


def test_a_hidden_parameter_drifts_and_noise_averages_out():
    fit, shape = point_below_a_wall(), (100, 500)
    rows, actions, wind = th.randn(*shape, 2), th.rand(*shape, 1), th.randn(500)
    arrivals = rows + th.stack([0.1 * actions[..., 0] + wind, th.randn(shape)], 2)
    counts, lost = th.ones(shape, dtype=th.bool), th.zeros(shape, dtype=th.bool)
    counts[80:, :250], arrivals[80:, :250], lost[3], arrivals[3] = False, th.nan, True, 1e6
    unused = th.zeros(*shape, 1)
    steps = TransitionBatch(rows, actions, arrivals, unused, unused, unused, lost, unused)
    drifts = drifts_in(fit, Round(steps, counts, None, 0))
    np.testing.assert_allclose(drifts[:, 0], wind, atol=1e-5)
    assert 0.09 < drifts[:, 1].std() < 0.12


def test_the_controller_learns_to_hold_against_a_drift():
    def action(drifts):
        fit, actor = point_below_a_wall(), Actor(2, 1, 8)
        # Moving away costs margin too, so that it is worth it only against a wind.
        fit.margins.network.skip.weight[0, 2] = 0.5
        starts, budget = th.tensor([[0.9, 0.0], [0.5, 0.0]]), Budget(1, 1.0, tqdm(disable=True))
        Imagination(fit, [actor], [0], starts, 30, budget, False, drifts).train("", 40)
        return actor(th.tensor([[0.9, 0.0]])).item()

    assert action(th.tensor([[0.06, 0.0]])) < action(None) - 0.2
