"""The stages of one `refine`: learn a step, improve the players, measure the value, and judge the result."""

import math
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs
from safety_sb3.controller import Controller, observed_space
from safety_sb3.errors import ContractError
from safety_sb3.learned import RefinedController
from safety_sb3.networks.fitted import Fit
from safety_sb3.networks.privileged import without
from safety_sb3.questions import controls, values
from safety_sb3.refinement.budget import Budget, Ledger
from safety_sb3.refinement.one_step import MOST_PIECES, OneStep
from safety_sb3.refinement.players import Players
from safety_sb3.refinement.report import RefinementReport, scores
from safety_sb3.refinement.rollouts import Plan, Rollouts, Trial
from safety_sb3.refinement.values import THRESHOLDS, fit_q, fit_value, label, set_level
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.filter import ValueFilter
from safety_sb3.stepping.batching import declared_time_limit
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.ports import Port
from safety_sb3.transitions import Table
from safety_sb3.verify.drivers import Driver

_VALUE_UPDATES = 5000
_LABELS = 1_500_000
_FEWEST_EPISODES = 20
"""To fit a value to. Every tenth is held out."""
_FALSE_SAFE_COST = 4.0
"""In deciding whether refining helped, a state wrongly called safe cancels this many that are rightly called so."""
_NOISE = 2.0
"""Within this many standard errors the fit is kept, since its errors have been measured and the critic's have not."""


class Procedure:
    """One call of `refine`. It builds `fit`, at first with its players, and leaves the model as it is."""

    def __init__(
        self,
        model: Controller,
        port: Port,
        budget: Budget,
        ledger: Ledger,
        max_steps: int | None,
        early_end: str | None,
        is_for_filter: bool,
        risk: float | None,
        width: int | None,
        improve: bool,
    ) -> None:
        self._model, self._port, self._budget, self._ledger = model, port, budget, ledger
        player_spaces = [space for space in (model.action_space, model.disturbance_space) if space is not None]
        n_pieces = len(port.margin_names) or min(4 * spaces.flatdim(observed_space(model)) + 8, MOST_PIECES)
        has_target, in_env_units = model.mode.arrived is not None, model.statistics is not None
        earlier = model.fit if isinstance(model, RefinedController) else None
        self._is_resized = width != (earlier and earlier.width) or (
            earlier is not None and earlier.in_env_units != in_env_units
        )
        if self._is_resized:
            # Its actors have another shape. They still play for `model`, and are imitated below.
            earlier = None
        replaces = [earlier is not None and earlier.acts_for(i) for i in range(len(player_spaces))]
        design = port.margin_names, n_pieces, has_target, replaces, has_target and is_for_filter, risk, width
        space = without(model.observation_space, model.traits.critic_only)
        self.fit = Fit(space, player_spaces, *design, in_env_units).to(model.device)
        if earlier is not None:
            # The actors of an earlier refinement stay, unless better ones are found.
            self.fit.actors.load_state_dict(earlier.actors.state_dict())
            self.fit.features.load_state_dict(earlier.features.state_dict())
        is_box = all(isinstance(space, spaces.Box) for space in player_spaces)
        shrinks, improves = is_box and self._is_resized, is_box and improve
        # The last fit is the one that stays, so it gets the most gradient steps.
        self._passes = [0.15, 0.15, 0.15, 0.55] if is_for_filter else [1.0]
        # A round for each job: a trial and exploring, the players' trials, the passes, and judging one or two players.
        n_rounds = 2 + shrinks + improves * (3 * len(player_spaces) - 1 + (risk is not None))
        n_rounds += len(self._passes) + (_FEWEST_EPISODES - 1) // port.n_envs + (4 if shrinks or improves else 2)
        longest = min(filter(None, (max_steps, declared_time_limit(port.env))), default=0)
        ledger.plan(budget.steps, n_rounds, port.n_envs, longest)
        self._rollouts = Rollouts(port, self.fit, budget, ledger, max_steps, early_end)
        self._one_step = OneStep(self.fit, budget)
        self.players = Players(model, self.fit, self._rollouts, self._one_step, budget)
        # Telling the pieces of an unnamed margin apart takes more steps than learning named ones.
        self.players.explore(self.players.own, 0.02 if port.margin_names else 0.04)
        self._one_step.measure_units(keep_features=any(replaces))
        self._one_step.learn()
        if shrinks:
            self.players.shrink()
        if improves:
            self.players.improve()

    def refined(self, fit: Fit) -> RefinedController:
        """The model with this fit, in place of any earlier one."""
        return RefinedController(self._model.base if isinstance(self._model, RefinedController) else self._model, fit)

    def _plans(self, nominal: Any) -> tuple[float, Any]:
        """The share of pushed rounds, and what plans one. With `nominal`, that drives behind the present filter."""
        horizons = self.players.horizons
        if nominal is None:
            return 0.7 if horizons.has_few_losses else 0.15, horizons.pushed
        frozen = self.refined(self.fit).snapshot()
        kind = BarrierFilter if isinstance(frozen.action_space, spaces.Box | spaces.Discrete) else ValueFilter
        driver, highest = Driver(nominal, kind(frozen), self._port.env), THRESHOLDS * float(self.fit.scales.min())
        # The threshold is not known until it is certified, so each round tries another.
        return 0.8, lambda: replace(horizons.pushed(driver), threshold=highest * np.random.rand())

    def measure(self, nominal: Any) -> None:
        """Fit V and Q. With `nominal`, each pass drives behind the last one's filter, and so finds where that errs."""
        labels, held_out, risk = Table(_LABELS), Table(_LABELS), self.fit.risk
        ledger, steps, n_passes = self._ledger, self._budget.steps, len(self._passes)
        # Each of the judge's jobs gets its share, or one round if that is more.
        n_judged = 1 + self.players.has_new_controller
        ledger.n_booked = n_passes + 2 * n_judged
        for_judging = n_judged * sum(max(share * steps - ledger.round_cost, 0) for share in (0.04, 0.03))
        for index, share in enumerate(self._passes):
            pushed_share, pushed = self._plans(nominal if index else None)
            left = (ledger.spare - for_judging) / (n_passes - index) + ledger.round_cost
            self._gather(labels, held_out, min(0.72 / n_passes, left / steps), pushed_share, pushed)
            if not (len(labels) and len(held_out)):
                raise ContractError("Too few episodes were played to fit a value. Pass more steps, or a higher effort.")
            self._one_step.learn(0.5 * share)
            n_updates = self._budget.updates(_VALUE_UPDATES * share)
            states, outcomes, weights = labels.columns()
            fit_value(self.fit, states, outcomes, weights, risk or 0.5, n_updates, self._budget, nominal is not None)
            states, outcomes = held_out.columns()
            set_level(self.fit, states, outcomes, risk)
            fit_q(self.fit, self._one_step, self._budget)

    def _gather(self, labels: Table, held_out: Table, share: float, pushed_share: float, pushed: Any) -> None:
        horizons, n_episodes = self.players.horizons, 0

        def plan() -> Plan:
            return pushed() if np.random.rand() < pushed_share else horizons.from_start()

        # The fewer the episodes, the more states of each are kept.
        density = max(1.0, _LABELS / 4 * horizons.lookahead / self._budget.steps)
        for played in self._rollouts.record("Rolling out", share, self.players.acts, plan):
            if played.handover:
                self._one_step.add(played)
            states, outcomes, age, episode = label(self.fit, played, horizons.lookahead, density)
            is_held_out = (episode + n_episodes) % 10 == 0
            n_episodes += played.counts.shape[1]
            # Early states weigh most, since they are the most varied.
            weights = (age + 1.0).clamp(max=density).rsqrt() * (1 + (age == 0))
            labels.add(states[~is_held_out], outcomes[~is_held_out], weights[~is_held_out])
            held_out.add(states[is_held_out & (age == 0)], outcomes[is_held_out & (age == 0)])

    def judge(self, nominal: Any) -> RefinementReport:
        """Play the model as it was and as it would be on fresh episodes, and decide between them."""
        pushed_share, pushed = self._plans(nominal)
        starts, pushes = self._before_and_after(0.04, Plan), self._before_and_after(0.01 + 0.02 * pushed_share, pushed)
        cost = _FALSE_SAFE_COST if (risk := self.fit.risk) is None else (1 - risk) / risk
        gain, variance = 0.0, 0.0
        for weight, group in ((1 - pushed_share, starts), (pushed_share, pushes)):
            for sign, (won, is_called_safe) in zip((-1, 1), group, strict=True):
                if len(won):
                    worth = is_called_safe * np.where(won, 1.0, -cost)
                    gain += sign * weight * worth.mean()
                    variance += weight**2 * worth.var() / len(worth)
        is_kept = self._is_resized or bool(gain >= -_NOISE * math.sqrt(variance + 1e-12))
        before, after, pushed_before, pushed_after = (scores(*flags) for flags in (*starts, *pushes))
        return RefinementReport(
            before, after, pushed_before, pushed_after, self.players.has_new_controller, is_kept, self._ledger.used
        )

    def _before_and_after(self, share: float, plans: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the old model and the new: which episodes were won, and which its value called safe."""

        def new_value(obs: Obs) -> th.Tensor:
            return self.fit.margin_values(obs).amin(1)

        def play(acts: list[Act]) -> Trial:
            judges: list[Act] = [partial(values, self._model), new_value]
            return self._rollouts.trial("Checking", share, acts, judges, cycle(same_for_both).__next__)

        same_for_both = [plans() for _ in range(64)]
        after = play(self.players.acts)
        old = partial(controls, self._model)
        before = play([old, *self.players.acts[1:]]) if self.players.has_new_controller else after
        return [(trial.won, self._model.mode.certifies(trial.values[i])) for i, trial in enumerate((before, after))]
