"""Learn what one step does: the next state and the margins."""

import math
from collections.abc import Callable

import torch as th

from safety_sb3.networks.fitted import Fit
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.descent import Descent, in_batches, nearness, quantile_loss, some_rows
from safety_sb3.refinement.rollouts import Round
from safety_sb3.transitions import TransitionBatch, Transitions

MOST_PIECES = 128
"""An unnamed margin is first fitted as the minimum of up to this many pieces, of which only the needed stay."""
_SLIGHT = 0.03
"""An effect of the action on the margins, in their scales, that their fit's error would hide. Q's correction has it."""
_GENTLY = 5e-4, 0.01
"""The rate and the softness for pieces that have been found. Larger steps let one of them swallow the others."""


class OneStep:
    """Single steps from real rounds, and the fit of `Fit.dynamics` and `Fit.margins` to them."""

    def __init__(self, fit: Fit, budget: Budget) -> None:
        self._fit, self._budget, self.transitions, self.is_fitted = fit, budget, Transitions(), False
        self.reads_actions = True

    def add(self, played: Round) -> None:
        """Keep a round's steps up to the handover, and ever fewer after it, where the states settle."""
        age = th.arange(len(played.counts), device=played.counts.device)[:, None] - played.handover
        # All steps within 10 of the handover are kept. An ending always is, since it shows where a margin is 0.
        is_drawn = th.rand_like(played.steps.obs[..., 0]) * age.abs() < 10
        self.transitions.add(played.steps.take(played.counts & (is_drawn | played.steps.ends)))

    def moves(self) -> TransitionBatch:
        """The steps that the dynamics are learned from."""
        return (batch := self.transitions.batch()).take(~batch.lost)

    def measure_units(self, keep_features: bool) -> None:
        """Set the fit's units from the data, so that nothing else depends on the env's."""
        batch = self.transitions.batch()
        if not keep_features:
            self._fit.features.measure(th.cat([batch.obs, self.moves().next_obs]))
        sizes = th.cat([batch.margins, batch.signals], 1).abs()
        # The mean steps in for a margin that is 0 at most steps.
        scales = th.maximum(sizes.median(0).values, sizes.mean(0) / 10)
        scales = th.where(scales > 0, scales, 1.0)
        n_pieces = self._fit.margins.n_pieces
        self._fit.scales[:n_pieces] = scales[: n_pieces if self._fit.margin_names else 1]
        self._fit.scales[n_pieces:] = scales[-1]

    def steps(self) -> tuple[th.Tensor, ...]:
        """All that it holds, as `for_networks` gives them."""
        return for_networks(self._fit, self.transitions.batch())

    def learn(self, effort: float = 1.0) -> None:
        """Fit both networks, or go on fitting them to what has been added since."""
        self._learn_dynamics(self._budget.updates(1600 * effort))
        if self._fit.margin_names:
            self._learn_margins(self._budget.updates(800 * effort), 3e-3 if self.is_fitted else 1e-2)
        elif self.is_fitted:
            self._learn_margins(self._budget.updates(800 * effort), *_GENTLY)
        else:
            self._find_pieces()
        if not self.is_fitted and self._needs_no_actions():
            self.reads_actions = False
            self._learn_margins(self._budget.updates(300), *((3e-3,) if self._fit.margin_names else _GENTLY))
        self.is_fitted = True

    @th.no_grad()
    def _needs_no_actions(self) -> bool:
        """Whether the margins follow from the state alone.

        Near a limit, an action may change the real margin far less than this network errs. If it then reads the
        action, its errors make Q's slope, and a filter that follows that slope chatters.
        """
        _, actions, arrivals, _ = self.steps()
        # Of an unnamed margin's pieces, only the lowest has been fitted.
        i, n_pieces = some_rows(arrivals, 8192), 1 if self._fit.margin_names else self._fit.margins.n_pieces
        given, blind = (self._fit.margins(arrivals[i], taken) for taken in (actions[i], 0 * actions[i]))
        changes = [given[:, :n_pieces].amin(1) - blind[:, :n_pieces].amin(1), *(given - blind)[:, n_pieces:].T]
        return all(change.square().mean().sqrt() < _SLIGHT for change in changes)

    def _learn_dynamics(self, n_updates: int) -> None:
        batch, dynamics = self.moves(), self._fit.dynamics
        if not len(batch.obs):
            return
        states, actions, arrivals, _ = for_networks(self._fit, batch)
        if not self.is_fitted:
            inputs, change = th.cat([states, actions], 1), arrivals - states
            wide = inputs.cpu().double()
            gram = wide.T @ wide + 1e-8 * len(wide) * th.eye(wide.shape[1])
            dynamics.linear.copy_(th.linalg.solve(gram, wide.T @ change.cpu().double()))
            left = (change - inputs @ dynamics.linear).square().mean(0).sqrt()
            dynamics.spread.copy_(left + 1e-3 * change.abs().mean(0) + 1e-9)
        descent = Descent(dynamics.parameters(), 8e-3)
        for update in self._budget.counted("Learning the dynamics", n_updates):
            i = some_rows(states)
            error = (dynamics(states[i], actions[i]) - arrivals[i]) / dynamics.spread
            descent.step(quantile_loss(error, 0.5, 0.1).mean(), update / n_updates)

    def _margin_rows(self, margins: th.Tensor) -> Callable[[], th.Tensor]:
        """What draws the steps of an update."""
        return lambda: some_rows(margins)

    def _learn_margins(self, n_updates: int, rate: float, softness: float = 0.0) -> None:
        """The minimum over an unnamed margin's pieces starts with a `softness`, so that all of them learn."""
        fit, (_, actions, arrivals, margins) = self._fit, self.steps()
        n_pieces = fit.margins.n_pieces
        margins = margins / (fit.scales if fit.margin_names else fit.scales[[0, -1][: margins.shape[1]]])
        descent, actions = Descent(fit.margins.parameters(), rate), actions * self.reads_actions
        draw = self._margin_rows(margins)
        for update in self._budget.counted("Learning the margins", n_updates):
            i, progress = draw(), update / n_updates
            predicted = fit.margins(arrivals[i], actions[i])
            if not fit.margin_names:
                lowest = _soft_minimum(predicted[:, :n_pieces], softness * 0.03**progress)
                predicted = th.cat([lowest, predicted[:, n_pieces:]], 1)
            descent.step(_margin_loss(predicted, margins[i]), progress)
        if not self.reads_actions:
            for layer in (fit.margins.network.first, fit.margins.network.skip):
                layer.weight.detach()[:, arrivals.shape[1] :] = 0

    def _find_pieces(self) -> None:
        """Split `g` into the limits that it is the minimum of. Each then teaches the controller and the value."""
        _, actions, arrivals, margins = self.steps()
        if self._fit.has_target:
            # This is for `l`, which the gentle steps below would leave unlearned. The pieces start afresh after it.
            self._learn_margins(self._budget.updates(3000), 1e-2, 0.3)
        self._start_flat(arrivals, margins[:, :1] / self._fit.scales[0])
        self._learn_margins(self._budget.updates(1200), 3e-3, 0.05)
        i = some_rows(arrivals, 8192)
        with th.no_grad():
            pieces = self._fit.margins(arrivals[i], actions[i])[:, : self._fit.margins.n_pieces]
        needed = _needed(pieces)
        # The lowest of many margins is far smaller than a typical one, which is the unit that suits the pieces.
        self._fit.keep_pieces(needed, unit=max(float(pieces[:, needed].abs().median()), 1.0))
        self._learn_margins(self._budget.updates(500), *_GENTLY)

    def _start_flat(self, arrivals: th.Tensor, g: th.Tensor) -> None:
        """Fit the pieces as planes first. A piece that could bend from the start would mimic the whole minimum."""
        network, n_pieces, n_states = self._fit.margins.network, self._fit.margins.n_pieces, arrivals.shape[1]
        planes = th.nn.Linear(n_states, n_pieces, device=arrivals.device)
        th.nn.init.normal_(planes.weight, 0, n_states**-0.5)
        th.nn.init.ones_(planes.bias)
        descent, n_updates = Descent(planes.parameters(), 3e-2), self._budget.updates(160 * min(max(n_states, 12), 48))
        for update in self._budget.counted("Finding the margin's pieces", n_updates):
            i, progress = some_rows(arrivals), update / n_updates
            descent.step(_margin_loss(_soft_minimum(planes(arrivals[i]), 0.03**progress), g[i]), progress)
        with th.no_grad():
            network.skip.weight[:n_pieces] = 0
            network.skip.weight[:n_pieces, :n_states] = planes.weight
            network.last.bias[:n_pieces] = planes.bias
            network.last.weight[:n_pieces] = 0


def _margin_loss(predicted: th.Tensor, margins: th.Tensor) -> th.Tensor:
    return (quantile_loss(predicted - margins, 0.5, 0.05) * (nearness(margins, 1.0) + 0.1)).mean()


def _soft_minimum(pieces: th.Tensor, softness: float) -> th.Tensor:
    lowest = pieces.detach().amin(1, keepdim=True)
    return lowest - softness * ((lowest - pieces) / softness).clamp(min=-20).exp().sum(1, keepdim=True).log()


def _needed(pieces: th.Tensor) -> list[int]:
    """The columns that remain after dropping, one by one, those without which the minimum hardly changes."""
    kept = list(range(pieces.shape[1]))
    while len(kept) > 1:
        (lowest, second), (owner, _) = (one.T for one in pieces[:, kept].topk(2, largest=False))
        rise = th.stack([(second - lowest)[owner == i].sum() for i in range(len(kept))]) / len(pieces)
        if rise.min() > 0.02 / len(kept):
            break
        del kept[int(rise.argmin())]
    return kept


@th.no_grad()
def for_networks(fit: Fit, batch: TransitionBatch) -> tuple[th.Tensor, ...]:
    """States, encoded actions, the states arrived in, and the margins followed by any `l`, in the env's units.

    Where the env hid an arrival, it is predicted.
    """
    states, arrivals = (fit.features.standardize(rows) for rows in (batch.obs, batch.next_obs))
    actions = fit.encode(batch.action.split([math.prod(space.shape or ()) for space in fit.player_spaces], 1))
    if batch.lost.any():
        arrivals[batch.lost] = fit.dynamics(states[batch.lost], actions[batch.lost])
    return states, actions, arrivals, th.cat([batch.margins, batch.signals], 1)


@th.no_grad()
def drifts_in(fit: Fit, played: Round) -> th.Tensor:
    """For each episode, the mean of what `Fit.dynamics` missed. Noise averages out, and a hidden parameter does not."""
    known, errors = played.counts & ~played.steps.lost, th.zeros_like(played.steps.obs)
    states, actions, arrivals, _ = for_networks(fit, played.steps.take(known))
    errors[known] = arrivals - fit.dynamics(states, actions)
    return errors.sum(0) / known.sum(0).clamp(min=len(known) // 2 + 1)[:, None]


def margin_columns(fit: Fit, arrivals: th.Tensor, actions: th.Tensor, margins: th.Tensor) -> th.Tensor:
    """Real margins in the fit's columns and units. The pieces of an unnamed one are shifted to have `g` as minimum."""
    if fit.margin_names:
        return margins / fit.scales
    pieces = in_batches(fit.margins, arrivals, actions, size=4096)[:, : fit.margins.n_pieces]
    pieces = pieces - pieces.amin(1, keepdim=True) + margins[:, :1] / fit.scales[0]
    return th.cat([pieces, margins[:, 1:] / fit.scales[-1]], 1)
