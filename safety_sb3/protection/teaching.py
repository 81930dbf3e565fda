"""Learn the fallback and its value inside a model of the real steps."""

from typing import Any

import torch as th

from safety_sb3.networks.fitted import Fit
from safety_sb3.protection.modelling import StepModel
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.descent import in_batches, nearness, some_rows
from safety_sb3.refinement.imagination import Imagination
from safety_sb3.refinement.values import THRESHOLDS, fit_q, fit_value
from safety_sb3.transitions import Table

_LONGEST_PUSH = 12
_LOST = -0.3
"""An imagined episode is over this far past a limit, in the margin's scale. No real step shows what lies beyond."""
_DISTRUST = 0.25
"""The most that doubt takes off a margin. Calling each such step a failure would forbid finishing a job, since no real
step lies beyond its end."""
_AGES = 0, 1, 3, 6, 10, 16
"""The steps of an imagined episode that are labelled. Later ones have settled, and say little."""


class Teacher:
    """It goes on from where it is, so each lesson can be short."""

    def __init__(self, fit: Fit, model: StepModel, budget: Budget, starts: th.Tensor, may_skip: bool) -> None:
        self._fit, self._model, self._budget, self._may_skip = fit, model, budget, may_skip
        self._actors: list[Any] = list(fit.actors.values())
        self._starts, self.has_value = starts, False

    def teach(self, horizon: int, fallback: float, value: float) -> None:
        """One lesson, with a share of the full effort for each of its two parts."""
        fit, budget = self._fit, self._budget
        # The first fallback goes where no step has been, and must be let to go there.
        if self.has_value:
            self._model.learn_doubt()
        real = self._real_states()
        if fallback:
            starts = self._pushed(*real, 100_000)
            run = Imagination(
                fit, self._actors, [*range(len(self._actors))], starts, horizon, budget, self._may_skip, None
            )
            run.bounds = self._bounds
            run.train("Learning the fallback", 1000 * fallback, first=0.5 * self.has_value)
        labels, n_passes = Table(1_500_000), 1 if self.has_value else 2
        for _ in range(n_passes):
            for starts in self._near_the_edge(real, budget.updates(60_000 * value / n_passes)).split(2048):
                labels.add(*self._labelled(starts, 2 * horizon))
            visited, outcomes, weights = labels.columns()
            fit_value(fit, visited, outcomes, weights, 0.5, budget.updates(4000 * value / n_passes), budget, True)
            self.has_value = True
        fit_q(fit, self._model, budget, 0.5 * value)

    def _real_states(self) -> tuple[th.Tensor, th.Tensor]:
        """Safe ones and their actions, the newest last. A tenth are starts, which a certificate is about."""
        states, actions = self._model.safe_steps()
        starts = self._fit.features.standardize(self._starts[some_rows(self._starts, len(states) // 9)])
        self._bounds = states.amin(0) - 1, states.amax(0) + 1
        return th.cat([starts, states]), th.cat([actions[some_rows(actions, len(starts))], actions])

    def _discount(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """What each step's margins lose because it is unlike all real steps."""
        doubt = self._model.doubt(states.flatten(0, -2), actions.flatten(0, -2)).reshape(*states.shape[:-1], 1)
        return _DISTRUST * (doubt - 1).clamp(0, 1)

    @th.no_grad()
    def _pushed(self, states: th.Tensor, actions: th.Tensor, n: int) -> th.Tensor:
        """Real states, some after imagined steps with the recorded action held, or another step's."""
        i = some_rows(states, n)
        states, others = states[i], actions[some_rows(actions, n)]
        actions = th.where(th.rand_like(states[:, :1]) < 0.5, actions[i], others)
        lengths = ((_LONGEST_PUSH + 1) ** th.rand_like(states[:, 0]) - 1.3).ceil()
        for time in range(_LONGEST_PUSH):
            rows = (lengths > time).nonzero()[:, 0]
            arrivals = self._fit.dynamics(states[rows], actions[rows]).clamp(*self._bounds)
            is_safe = self._fit.margins(arrivals, actions[rows]).amin(1) >= 0
            states[rows[is_safe]] = arrivals[is_safe]
        return states

    def _near_the_edge(self, real: tuple[th.Tensor, th.Tensor], n: int) -> th.Tensor:
        if not self.has_value:
            return self._pushed(*real, n)
        candidates = self._pushed(*real, 5 * n)
        said = in_batches(self._fit.outcomes, candidates).amin(1)
        return candidates[th.multinomial(nearness(said - THRESHOLDS / 2, THRESHOLDS) + 0.03, n)]

    @th.no_grad()
    def _labelled(self, states: th.Tensor, n_steps: int) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """States on the fallback's way from these, the lowest that each margin gets after them, and their weights."""
        fit, visited, margins = self._fit, [], []
        is_on = th.ones_like(states[:, :1], dtype=th.bool)
        for time in range(n_steps):
            if time in _AGES or time == n_steps // 2:
                visited.append((time, states, is_on[:, 0]))
            actions = th.cat([actor(states) for actor in self._actors], 1)
            if time % 8 == 0:
                discount = self._discount(states, actions)
            states = th.where(is_on, fit.dynamics(states, actions).clamp(*self._bounds), states)
            margins.append(th.where(is_on, fit.margins(states, actions) - discount, th.inf))
            is_on = is_on & (margins[-1].amin(1, keepdim=True) > _LOST)
        outcomes = th.stack(margins).flip(0).cummin(0).values.flip(0)
        rows = [(at[on], outcomes[time][on], th.full_like(at[on, 0], 1 + (time == 0))) for time, at, on in visited]
        return tuple(map(th.cat, zip(*rows, strict=True)))  # type: ignore[return-value]
