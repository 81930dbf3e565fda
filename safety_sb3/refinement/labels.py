"""Label the states of real rounds with what happened after them."""

import math
from typing import NamedTuple

import torch as th

from safety_sb3.networks.fitted import Fit
from safety_sb3.refinement.one_step import arrivals_of, margin_columns
from safety_sb3.refinement.rollouts import Round


class Labels(NamedTuple):
    """A row for each labelled state."""

    states: th.Tensor
    outcomes: th.Tensor
    """In the columns and units of `Fit.outcomes`. The episode is won if none is negative."""
    age: th.Tensor
    """The steps since the controller took over."""
    episode: th.Tensor
    """The index of its episode in the round."""


@th.no_grad()
def label(fit: Fit, played: Round, lookahead: int, density: float) -> Labels:
    """The states from which only the controller acted, and whose undiscounted outcome is known.

    Neighbours on a trajectory say much the same, so a state of some age is kept with probability `density / (age + 1)`.
    """
    first = min(int(played.takeover.min()), len(played.counts) - 1)
    after = slice(first, None)
    counts, ends, rows, actions = played.counts[after], played.ends[after], played.rows[after], played.actions[after]
    n_columns = len(fit.scales)
    states = fit.features.standardize(rows)
    if fit.margin_names:
        columns = played.margins[after] / fit.scales
    else:
        columns = rows.new_zeros(*counts.shape, n_columns)
        taken = actions[counts]
        arrivals = arrivals_of(fit, states[counts], taken, played.arrivals[after][counts], played.lost[after][counts])
        columns[counts] = margin_columns(fit, arrivals, taken, played.margins[after][counts])
    nothing = rows.new_tensor([math.inf] * fit.margins.n_pieces + [-math.inf] * fit.has_target)
    outcomes, later = th.where(counts[..., None], columns, nothing), nothing.expand(counts.shape[1], -1)
    for time in reversed(range(len(counts))):
        outcomes[time] = later = fit.backup(outcomes[time], later)

    age = th.arange(first, len(played.counts), device=counts.device)[:, None] - played.takeover
    length = played.counts.sum(0) - played.takeover
    # An episode that was cut off may have been about to fail, or to arrive.
    is_known = (counts & ends).any(0) | (length - age >= lookahead)
    if fit.has_target:
        has_arrived = outcomes[..., -1] >= 0
        is_known = is_known | (
            ~has_arrived & (length >= lookahead) if fit.runs_on else has_arrived | (length >= lookahead)
        )
    kept = counts & (age >= 0) & is_known & (th.rand_like(rows[..., 0]) * (age + 1) < density)
    return Labels(states[kept], outcomes[kept], age[kept], kept.nonzero()[:, 1])
