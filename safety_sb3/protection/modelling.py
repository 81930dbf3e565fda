"""The model of one step that `protect` learns in, and what it knows of its own errors."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch as th

from safety_sb3.errors import ContractError
from safety_sb3.networks.ensemble import Ensemble
from safety_sb3.networks.fitted import Fit, Network
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.descent import BATCH, Descent, in_batches, nearness, some_rows
from safety_sb3.refinement.one_step import OneStep, for_networks
from safety_sb3.regression import Regression
from safety_sb3.transitions import TransitionBatch

_MOST_DOUBTED = 100_000
"""The steps that the doubt is fitted to, which are about as many as its updates draw."""
_NARROWEST = 0.2
_SEVERAL = 20
_CLOSE = 0.03
"""A step this near to a limit, in the margin's scale, shows where the limit lies."""
_ASTRAY, _CLEARLY = 0.3, 3.0
"""A log misleads if the env's steps are missed by this share of their change, and so much further than without it."""


class StepModel(OneStep):
    """Besides the env's steps it learns from `logged` ones. Those teach the dynamics, and not the limits."""

    def __init__(self, fit: Fit, budget: Budget, logged: TransitionBatch | None) -> None:
        super().__init__(fit, budget)
        self._logged, self._is_testing, self._is_checked = logged, False, False
        self._regression: Regression | None = None
        n_inputs, n_states = fit.dynamics.linear.shape
        self._log_size = Network(n_inputs, n_states, 64, 2, -2.0).to(fit.level.device)
        self.lasting = fit.level.new_zeros(n_states)

    def moves(self) -> TransitionBatch:
        batch = super().moves()
        if self._is_testing and not (is_held := _is_held_out(batch)).all():
            batch = batch.take(~is_held)
        if (logged := self._logged) is None:
            return batch
        logged = logged._replace(margins=batch.margins.new_zeros(len(logged.obs), batch.margins.shape[1]))
        return TransitionBatch(*map(th.cat, zip(logged, batch, strict=True)))

    def safe_steps(self) -> tuple[th.Tensor, th.Tensor]:
        """The states and actions of the steps that broke no limit."""
        states, actions, _, margins = self.steps()
        if self._logged is not None:
            before, taken, after, _ = for_networks(self._fit, self._logged)
            said = in_batches(self._fit.margins, after, taken).amin(1, keepdim=True).expand(-1, margins.shape[1])
            states, actions, margins = th.cat([before, states]), th.cat([taken, actions]), th.cat([said, margins])
        return states[is_safe := margins.amin(1) >= 0], actions[is_safe]

    def measure_units(self, keep_features: bool) -> None:
        """A limit that is mostly far away, such as an obstacle, is measured in the episodes that broke it.

        The value's error and the threshold are shares of that unit, so a large one keeps the driver far from the limit.
        """
        super().measure_units(keep_features)
        batch, scales = self.transitions.batch(), self._fit.scales
        for i, margin in enumerate(batch.margins.T if self._fit.margin_names else ()):
            if len(broke := batch.episode[margin < 0].unique()) >= _SEVERAL:
                size = margin[th.isin(batch.episode, broke)].abs().median()
                scales[i] = size.clamp(min=scales[i] / 3) if size < scales[i] / 2 else scales[i]

    def _margin_rows(self, margins: th.Tensor) -> Callable[[], th.Tensor]:
        """Half are close to a limit. Few steps are, and the rest would round a small obstacle off."""
        if not (self._fit.margin_names or self.is_fitted):
            return super()._margin_rows(margins)
        close = th.multinomial(nearness(margins, _CLOSE).amax(1), 100 * BATCH, replacement=True)
        return lambda: th.cat([some_rows(margins, BATCH // 2), close[some_rows(close, BATCH // 2)]])

    def _errors(self, batch: TransitionBatch) -> tuple[th.Tensor, th.Tensor]:
        """The networks' inputs, and what they miss of each step."""
        states, actions, arrivals, _ = for_networks(self._fit, batch)
        return th.cat([states, actions], 1), arrivals - in_batches(self._fit.dynamics, states, actions)

    def require_like_log(self) -> None:
        """Refuse a log that has taught the model something else than the env does."""
        if self._is_checked or self._logged is None or not len((own := super().moves()).obs):
            return
        self._is_checked = True
        samples = [one.take(some_rows(one.obs, 8192)) for one in (own, self._logged)]
        (inputs, errors), (_, logged_errors) = map(self._errors, samples)
        states, _, arrivals, _ = for_networks(self._fit, samples[0])
        inputs, changes = (
            one.cpu().double() for one in (th.nn.functional.pad(inputs, (0, 1), value=1), arrivals - states)
        )
        # The env's steps may just be harder than a calm log's. A plane through them alone then does no better.
        alone = changes - inputs @ th.linalg.lstsq(inputs, changes, driver="gelsd").solution
        here, there, alone, change = (
            one.abs().median(0).values.cpu() for one in (errors, logged_errors, alone, changes)
        )
        if (is_astray := (here > _ASTRAY * change) & (here > _CLEARLY * th.maximum(there, alone)) & (change > 0)).any():
            raise ContractError(
                f"The log and the env disagree on how entry {int(is_astray.int().argmax())} of the observation moves. "
                "Check the log's time step, its units and the order of its columns, or leave the log out."
            )

    def tested(self, effort: float) -> float:
        """Learn without some episodes. Returns by how much one step of those then misses its value, near the edge."""
        self._is_testing = True
        self.learn(effort)
        self._is_testing, batch = False, super().moves()
        if not (is_held := _is_held_out(batch)).any():
            return 0.0
        states, actions, arrivals, _ = for_networks(self._fit, batch.take(is_held))
        real, said = (
            in_batches(self._fit.outcomes, one).amin(1)
            for one in (arrivals, in_batches(self._fit.dynamics, states, actions))
        )
        weight = nearness(real, 0.3)
        return float((weight * (real - said).square()).sum() / weight.sum()) ** 0.5

    def learn_doubt(self) -> None:
        """Fit an ensemble to what the model misses. Its members disagree where there are no steps."""
        self._budget.begin("Learning where the model is in doubt", 1)
        if len((batch := self.moves()).obs) < 100:
            return
        rows = th.randperm(len(batch.obs), device=batch.obs.device)[:_MOST_DOUBTED]
        batch = batch.take(rows[batch.episode[rows].argsort()])
        inputs, errors = self._errors(batch)
        # A jump that nothing predicts would otherwise be all that it learns.
        errors = (errors / (10 * errors.abs().median(0).values + 1e-6)).clamp(-1, 1)
        given, missed, episode = (one.numpy(force=True) for one in (inputs, errors, batch.episode))
        method, seed = partial(Ensemble.fitted, n_updates=self._budget.updates(500)), np.random.randint(2**31)
        # An entry that hardly varies gets some width, or the model's least drift in it would count as far away.
        given = given + _NARROWEST * (given.std(0) < _NARROWEST) * np.random.default_rng(0).normal(size=given.shape)
        self._regression = Regression.fitted(given, missed, episode, np.random.default_rng(seed), method)

    def doubt(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """For each step, a number that is above 1 if no real step was like it."""
        if self._regression is None:
            return th.zeros_like(states[:, 0])
        inputs = th.cat([states, actions], 1).numpy(force=True)
        return th.as_tensor(self._regression.predict(inputs)[1]).to(states)

    def learn_noise(self, n_steps: int) -> None:
        """Fit the mean size of the model's error, in each entry and at each step. The env's own noise is part of it.

        A model errs alike at neighbouring steps, and noise does not. `lasting` is the part that outlasts `n_steps`.
        """
        batch, n_updates = self.moves(), self._budget.updates(250)
        inputs, errors = self._errors(batch.take(some_rows(batch.obs, 60_000)))
        descent, sizes = Descent(self._log_size.parameters(), 6e-3), (errors / self._fit.dynamics.spread).abs()
        for update in self._budget.counted("Learning the model's errors", n_updates):
            logs = self._log_size(inputs[i := some_rows(inputs)]).clamp(min=-12)
            # The likelihood of a Laplace distribution, which is highest at the mean size.
            descent.step((logs + (sizes[i] * (-logs).exp()).clamp(max=30)).mean(), update / n_updates)

        if n := min(len(batch.obs), 64_000) // n_steps:
            inputs, errors = self._errors(batch.take(batch.episode.argsort(stable=True)[-n * n_steps :]))
            draws = errors / self.deviations(*inputs.tensor_split([errors.shape[1]], 1))
            draws = draws.clamp(-4, 4).view(n, n_steps, -1)
            excess = draws.mean(1).square().mean(0) - draws.square().mean((0, 1)) / n_steps
            self.lasting = excess.clamp(min=0).sqrt()

    @th.no_grad()
    def deviations(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Those of normal noise of that mean size."""
        sizes = self._log_size(th.cat([states, actions], 1)).clamp(max=1).exp() * self._fit.dynamics.spread
        return (np.pi / 2) ** 0.5 * sizes


def _is_held_out(batch: TransitionBatch) -> th.Tensor:
    return batch.episode % 8 == 3
