"""Label real states with what followed, fit the value to them, set its zero level, and fit Q."""

import math
from typing import NamedTuple

import torch as th
from torch.nn import functional as F

from safety_sb3.networks.fitted import Fit
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.descent import BATCH, Descent, in_batches, nearness, quantile_loss, some_rows
from safety_sb3.refinement.one_step import OneStep, for_networks, margin_columns
from safety_sb3.refinement.rollouts import Round

FALSE_SAFE = 0.006
"""Without `risk`, the share of failures among the states called safe. It leaves room below a certificate's usual 1%."""
BOLDEST, WARIEST = 0.5, 0.05
"""But a state right at the level fails with a probability between these. A share alone would let many easy states
excuse hopeless ones, and would leave no state safe in a noisy env."""
_CLEARLY = 3.0
"""In standard errors."""
THRESHOLDS = 0.15
"""A filter's threshold is seldom certified above this, in units of a margin's scale."""
_RESCORE = 250
"""Updates between two searches for states near the safe set's edge. A search values all that they will draw from."""
_SHARPNESS = 0.02
"""The value, in a margin's scale, at which the odds of winning are e to 1. Further out, only the regression counts."""
_FLATNESS = 0.4
"""The price on Q's correction changing with the action. One action changes Q so little that a correction's own
wiggles would rival that, and make a barrier filter chatter. It is too low to hide a real drop in value."""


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
    steps, counts = played.steps.take(slice(first, None)), played.counts[first:]
    if fit.margin_names:
        columns = th.cat([steps.margins, steps.signals], 2) / fit.scales
    else:
        columns = steps.obs.new_zeros(*counts.shape, len(fit.scales))
        _, actions, arrivals, margins = for_networks(fit, steps.take(counts))
        columns[counts] = margin_columns(fit, arrivals, actions, margins)
    nothing = steps.obs.new_tensor([math.inf] * fit.margins.n_pieces + [-math.inf] * fit.has_target)
    outcomes, later = th.where(counts[..., None], columns, nothing), nothing.expand(counts.shape[1], -1)
    for time in reversed(range(len(counts))):
        outcomes[time] = later = fit.backup(outcomes[time], later)

    age = th.arange(first, len(played.counts), device=counts.device)[:, None] - played.takeover
    length = played.counts.sum(0) - played.takeover
    # An episode that was cut off may have been about to fail, or to arrive.
    is_known = (counts & steps.ends).any(0) | (length - age >= lookahead)
    if fit.has_target:
        has_arrived = outcomes[..., -1] >= 0
        # A controller that arrived and left may have been on its way back.
        never_arrives = ~(has_arrived & (age >= 0)).any(0) & (length >= lookahead)
        is_known = is_known | (never_arrives if fit.runs_on else has_arrived | (length >= lookahead))
    kept = counts & (age >= 0) & is_known & (th.rand_like(steps.obs[..., 0]) * (age + 1) < density)
    return Labels(fit.features.standardize(steps.obs[kept]), outcomes[kept], age[kept], kept.nonzero()[:, 1])


def _emphasis(predicted: th.Tensor, labels: th.Tensor) -> th.Tensor:
    """The weight of each column's error: high where the label or the prediction is near 0 or below."""
    return nearness(th.minimum(predicted.detach(), labels).clamp(min=0), 0.15).square() + 0.004


def _value_loss(predicted: th.Tensor, labels: th.Tensor, quantile: float) -> th.Tensor:
    won = labels.amin(1, keepdim=True) >= 0
    error = predicted - labels
    # A failure ends the episode before the margins are at their lowest, so its labels are only upper bounds.
    weight = _emphasis(predicted, labels) * th.where(won | (error > 0), 1.0, 0.05)
    regression = quantile_loss(error, quantile, 0.02) * weight
    # Where the dynamics are unstable the outcome jumps at the edge, and regression alone would misplace the jump.
    side = th.where(won, -1.0, 1.0)
    odds = F.softplus((side * predicted / _SHARPNESS).clamp(min=-20))
    sign = _SHARPNESS * odds * (2 * quantile * won + 2 * (1 - quantile) * (labels < 0))
    return (regression + sign).sum(1).mean()


def fit_value(
    fit: Fit,
    states: th.Tensor,
    outcomes: th.Tensor,
    weights: th.Tensor,
    quantile: float,
    n_updates: int,
    budget: Budget,
    is_for_filter: bool,
) -> None:
    """Train `fit.outcomes`, mostly on states that it now puts near the edge. It goes on from where it is.

    A filter holds the system at its threshold, so for one that band reaches further inside.
    """
    descent = Descent(fit.outcomes.parameters(), 6e-3)
    centre, width = (THRESHOLDS / 3, 2 * THRESHOLDS / 3) if is_for_filter else (0.0, 0.05)
    for update in budget.counted("Fitting the value", n_updates):
        if update % _RESCORE == 0:
            n_batches = min(_RESCORE, n_updates - update)
            candidates = some_rows(states, min(BATCH * n_batches, 4 * len(states)))
            priority = weights[candidates]
            if update:
                said = in_batches(fit.outcomes, states[candidates]).amin(1)
                priority = priority * (nearness(said - centre, width) + 0.02)
            batches = candidates[th.multinomial(priority, BATCH * n_batches, replacement=True)].view(n_batches, -1)
        i = batches[update % _RESCORE]
        descent.step(_value_loss(fit.outcomes(states[i]), outcomes[i], quantile), update / n_updates)


def set_level(fit: Fit, states: th.Tensor, outcomes: th.Tensor, risk: float | None) -> None:
    """Choose `fit.level` on states that the value was not fitted to."""
    said, order = in_batches(fit.outcomes, states).amin(1).sort(descending=True)
    lost = (outcomes.amin(1) < 0)[order]
    # Entry i is for the level that calls the i best states safe.
    failures = F.pad(lost.cumsum(0), (1, 0))
    called = th.arange(len(failures), device=said.device)

    def best_count(odds: float) -> int:
        """Beyond so many, the next states fail more often than `odds`."""
        return int((odds * called - failures).argmax())

    if risk is None:
        count = int((failures <= FALSE_SAFE * called).nonzero().max())
        count = min(max(count, best_count(WARIEST)), best_count(BOLDEST))
    else:
        count, own = best_count(risk), int((said >= 0).sum())
        # The best of many levels has had luck. One below 0 must add states that fail clearly less often than allowed.
        if (added := count - own) > 0:
            spared = risk * added - int(failures[count] - failures[own])
            count = count if spared > _CLEARLY * math.sqrt(added * risk * (1 - risk)) else own
    # Any level between two neighbours does as well as another. The nearest to 0 moves the fit least.
    highest = float(said[count - 1]) if count else th.inf
    lowest = float(said[count]) + 1e-6 if count < len(said) else -th.inf
    # A level below 0 would vouch for states that the fit does not, on the word of a few episodes.
    fit.level.fill_(max(min(max(0.0, lowest), highest), 0.0 if risk is None else -th.inf))


def fit_q(fit: Fit, one_step: OneStep, budget: Budget, effort: float = 1.0) -> None:
    """Q is the value of the predicted next state. Train the correction that makes it that of the real one."""
    states, actions, arrivals, margins = one_step.steps()
    i = some_rows(states, min(2 * len(states), budget.updates(200_000 * effort)))
    states, actions, arrivals = states[i], actions[i], arrivals[i]
    later = in_batches(fit.outcomes, arrivals) - fit.level
    real = fit.backup(margin_columns(fit, arrivals, actions, margins[i]), later)
    predicted, inputs = in_batches(fit.predicted, states, actions), th.cat([states, actions], 1)
    is_wrong = (predicted.amin(1) >= 0) != (real.amin(1) >= 0)
    priority = nearness(th.minimum(real, predicted).amin(1), 0.15) + 0.05 + is_wrong
    descent, n_updates = Descent(fit.correction.parameters(), 8e-3), budget.updates(1000 * effort)
    batches = th.multinomial(priority, BATCH * min(n_updates, 1000), replacement=True).view(-1, BATCH)
    for update in budget.counted("Fitting Q", n_updates):
        i = batches[update % len(batches)]
        other_actions = th.cat([states[i], actions[i].roll(1, 0)], 1)
        own, other = fit.correction(th.cat([inputs[i], other_actions])).chunk(2)
        q = predicted[i] + own
        # A low quantile, so that Q errs towards unsafe where the next state is random or hard to predict.
        loss = quantile_loss(q - real[i], 0.25, 0.005) + _FLATNESS * (own - other).abs()
        descent.step((loss * (_emphasis(q, real[i]) + 0.05)).sum(1).mean(), update / n_updates)
