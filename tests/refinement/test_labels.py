"""What an episode that is cut off says of its states."""

import torch
from gymnasium import spaces

from safety_sb3.networks.fitted import Fit
from safety_sb3.refinement.rollouts import Round
from safety_sb3.refinement.values import label
from safety_sb3.transitions import TransitionBatch


def test_a_controller_that_arrived_and_left_is_not_labelled_as_lost():
    """Two episodes of ten steps, whose observation is the time. Only the first is ever in the target, at step 2."""
    box, times = spaces.Box(-1, 1, (1,)), torch.arange(10.0)[:, None, None].expand(10, 2, 1)
    signals, no = -torch.ones(10, 2, 1), torch.zeros(10, 2, dtype=torch.bool)
    signals[2, 0] = 1
    steps = TransitionBatch(times, 0 * times, times + 1, torch.ones(10, 2, 1), signals, no, no, no.long())
    fit = Fit(box, [box], ("wall",), 1, True, [False], runs_on=True)
    states, outcomes, _, episode = label(fit, Round(steps, ~no, torch.zeros(2).long(), 0), lookahead=6, density=99)
    assert states[episode == 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert outcomes[episode == 0, 1].tolist() == [1, 1, 1, -1, -1]
    assert outcomes[episode == 1, 1].tolist() == [-1] * 10
