"""Train actors by backpropagation through the learned one-step model."""

import math

import torch as th
from torch import nn

from safety_sb3.networks.fitted import Actor, Fit
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.descent import Descent, nearness, some_rows

_TRAJECTORIES = 256
"""In one update. Its steps run one after another, so their number decides its time more than this does."""
_MOST_STEPS = 48
"""For a longer horizon, each imagined step stands for several real ones, since an update pays for each."""
_RESCORE = 25
"""Updates between two searches for starts near the safe set's edge. A search plays 16 updates' trajectories."""
_WIDEST, _NARROWEST = 0.15, 0.03
"""What counts as near the edge, in the margins' scales. It narrows, since a poor actor's edge is not the last one."""


def imitate(actor: Actor, states: th.Tensor, actions: th.Tensor, budget: Budget) -> None:
    """Fit an actor to another's actions, given in [-1, 1]."""
    descent, n_updates = Descent(actor.parameters(), 1e-2), max(budget.updates(300), 100)
    for update in budget.counted("Copying the learner's actor", n_updates):
        i = some_rows(states)
        descent.step(nn.functional.mse_loss(actor.unclipped(states[i]), actions[i]), update / n_updates)


class Imagination:
    """One run of training for the actors of `movers`, which can be paused. Player 0 maximises, and 1 minimises.

    With `drifts`, each trajectory has one of those rows added to its state at every step.
    """

    def __init__(
        self,
        fit: Fit,
        actors: list[Actor],
        movers: list[int],
        starts: th.Tensor,
        horizon: int,
        budget: Budget,
        may_skip: bool,
        drifts: th.Tensor | None,
    ) -> None:
        self._fit, self._actors, self._starts, self._budget = fit, actors, starts, budget
        self._descents = {i: Descent(actors[i].parameters(), 1e-2, momentum=0.9) for i in movers}
        self._widths = [actor.unclipped.last.out_features for actor in actors]
        # The model is free to diverge outside its data, so imagined states stay near the starts' box.
        self.bounds = 1.5 * starts.amin(0) - 1, 1.5 * starts.amax(0) + 1
        self._ends = starts[:1]
        self.horizon, self._may_skip, self._drifts = horizon, may_skip, drifts

    def train(self, job: str, full: float, first: float = 0.0, last: float = 1.0) -> None:
        """Do the part from `first` to `last` of a run that has `full` updates on a large problem."""
        self._stride = math.ceil(self.horizon / _MOST_STEPS) if self._may_skip else 1
        self._n_steps = min(math.ceil(self.horizon / self._stride), 3 * _MOST_STEPS)
        n_updates = self._budget.updates(full * (last - first) * 30 / max(self._n_steps, 30))
        for update in self._budget.counted(job, n_updates):
            progress = first + (last - first) * update / n_updates
            width = _WIDEST * (_NARROWEST / _WIDEST) ** progress
            if update % _RESCORE == 0:
                candidates, priority = self._candidates(width)
            chosen = th.multinomial(priority, _TRAJECTORIES, replacement=True)
            self._update(candidates[chosen], priority[chosen], width, progress)

    def _play(self, starts: th.Tensor, nudges: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """The states, one more than there are steps, and the steps' margins. A start may be followed by its drift."""
        states, *drift = starts.split(self._starts.shape[1], 1)
        dynamics, visited, taken = self._fit.dynamics, [states], []
        for nudge in [None] * self._n_steps if nudges is None else nudges.unbind():
            actions = (
                th.cat([actor(states) for actor in self._actors], 1) if self._actors[1:] else self._actors[0](states)
            )
            actions = actions if nudge is None else actions + nudge
            arrivals = dynamics(states, actions)
            if self._stride > 1:
                middle = states + self._stride / 2 * (arrivals - states)
                arrivals = states + self._stride * (dynamics(middle, actions) - middle)
            if drift:
                arrivals = arrivals + self._stride * drift[0]
            states = arrivals.clamp(*self.bounds)
            visited.append(states)
            taken.append(actions)
        path = th.stack(visited)
        return path, self._fit.margins(path[1:], th.stack(taken))

    def _deciding(self, margins: th.Tensor, width: float) -> th.Tensor:
        """The margins, with infinity in place of those that do not decide the outcome, which is then their minimum."""
        lowest = margins[..., : self._fit.margins.n_pieces].amin(2).cummin(0).values
        # What follows a clear failure was never seen, and the model knows nothing of it.
        is_over = th.cat([th.zeros_like(lowest[:1]), lowest[:-1]]) < -3 * width - 0.05
        if not self._fit.has_target:
            return margins.masked_fill(is_over[..., None], math.inf)
        best = th.minimum(lowest, margins[..., -1]).argmax(0)
        time = th.arange(len(margins), device=margins.device)[:, None]
        deciding = margins.masked_fill((is_over if self._fit.runs_on else time > best)[..., None], math.inf)
        deciding[..., -1].masked_fill_(time != best, math.inf)
        return deciding

    @th.no_grad()
    def _candidates(self, width: float) -> tuple[th.Tensor, th.Tensor]:
        """Starts, and how much each deserves to be drawn. Some continue earlier trajectories, which must stay safe."""
        n = 16 * _TRAJECTORIES
        candidates = self._starts[some_rows(self._starts, n)]
        if self._fit.runs_on or not self._fit.has_target:
            candidates[: n // 10] = self._ends[some_rows(self._ends, n // 10)]
        if self._drifts is not None:
            candidates = th.cat([candidates, self._drifts[some_rows(self._drifts, n)]], 1)
        outcomes, ends = [], []
        for batch in candidates.split(512):
            path, margins = self._play(batch)
            outcomes.append(self._deciding(margins, width).amin((0, 2)))
            ends.append(path[-1][outcomes[-1] > 0])
        self._ends = th.cat([*ends, self._starts[:1]])
        return candidates, nearness(th.cat(outcomes).nan_to_num(), 2 * width) + 0.05

    def _update(self, starts: th.Tensor, priority: th.Tensor, width: float, progress: float) -> None:
        # The gradient is taken for the actions first, so that each trajectory's can be clipped on its own.
        nudges = starts.new_zeros(self._n_steps, len(starts), sum(self._widths), requires_grad=True)
        path, margins = self._play(starts, nudges)
        with th.no_grad():
            deciding = self._deciding(margins, width)
            outcome = deciding.amin((0, 2))
            # The weights of a soft minimum over time and margins.
            shares = ((outcome[:, None] - deciding) / (0.4 * width)).clamp(min=-20).exp()
            shares /= shares.sum((0, 2), keepdim=True)
        slopes = th.autograd.grad(margins, nudges, shares)[0].nan_to_num(0, 0, 0)
        weight = (nearness(outcome, 2 * width) + 0.02 * (outcome > 0)) / priority
        climb(self._actors, self._descents, path[:-1].detach(), slopes, weight, progress)


def climb(
    actors: list[Actor],
    descents: dict[int, Descent],
    states: th.Tensor,
    slopes: th.Tensor,
    weight: th.Tensor,
    progress: float,
) -> None:
    """Move the actions along their slopes, in a few steps, since the slopes cost more than a step does.

    The states and the slopes have a row for each time and trajectory. Only the players with a descent move.
    """
    for player, descent in descents.items():
        actor, own = actors[player], slopes.split([one.unclipped.last.out_features for one in actors], 2)[player]
        own = _clipped(actor.advantages(-own if player else own), weight)
        matters = (size := own.abs().sum(2)) > 0.05 * size.mean()
        rows, own = states[matters], own[matters]
        for _ in range(3 if len(rows) else 0):
            i = some_rows(rows, (len(rows) + 1) // 2)
            raw, slope = actor.unclipped(rows[i]), own[i]
            # A clipped action has no gradient. One that should come back into the box is given one all the same.
            with th.no_grad():
                slope = slope * (raw * slope.sign() < 1) / raw.abs().clamp(min=1).square()
            descent.step(-(raw * slope).sum(), progress)


def _clipped(slopes: th.Tensor, weight: th.Tensor) -> th.Tensor:
    """Weighted slopes of a steady size. Unstable dynamics make those of a few trajectories huge."""
    norms = th.linalg.vector_norm(slopes, dim=(0, 2)).nan_to_num() + 1e-20
    factor = weight * (3 * norms.median() / norms).clamp(max=1)
    return slopes * (factor / (factor * norms).mean()).nan_to_num(0, 0, 0)[:, None]
