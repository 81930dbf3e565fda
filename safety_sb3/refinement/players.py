"""Find the best controller, and on a game the strongest adversary for it. Only real episodes decide."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
import torch as th

from safety_sb3.controller import Controller
from safety_sb3.networks.fitted import Actor, Fit
from safety_sb3.questions import controls, disturbances, values
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.descent import some_rows
from safety_sb3.refinement.horizons import Horizons
from safety_sb3.refinement.imagination import Imagination, imitate
from safety_sb3.refinement.one_step import OneStep, drifts_in
from safety_sb3.refinement.rollouts import Plan, Rollouts, Trial
from safety_sb3.stepping.game import Act
from safety_sb3.verify.attack import new_attacker

_UPDATES = 1600
"""For a new controller. On a game each update moves both players, so it gets fewer."""
_PAUSE = 0.35
"""At this share of its training, the new controller is tried, and the model learns where it goes."""
_HOPELESS = 0.05
"""If it then wins this much less often than the learner's, the model does not fit, and training stops."""


class Players:
    """The players as they stand: at first the model's own. Those that are replaced end up in `fit.actors`."""

    def __init__(self, model: Controller, fit: Fit, rollouts: Rollouts, one_step: OneStep, budget: Budget) -> None:
        self._model, self._fit, self._rollouts, self._budget = model, fit, rollouts, budget
        # A window shifts by whole steps, so it cannot be extrapolated over several.
        self._one_step, self._may_skip, self._ledger = one_step, rollouts.port.memory is None, rollouts.ledger
        both: list[Act] = [partial(controls, model), partial(disturbances, model)]
        self.own = both[: len(fit.player_spaces)]
        self.acts, self._earlier = list(self.own), dict(fit.actors)
        self.trial = self._try("Trying the learner's controller", 0.04, self.own)
        self.has_new_controller = False
        self._drifts: th.Tensor | None = None

    @property
    def horizons(self) -> Horizons:
        """Those of the present players."""
        return Horizons.of(self.trial, self._fit.has_target)

    def _try(self, job: str, share: float, acts: list[Act], plans: Callable[[], Plan] = Plan) -> Trial:
        return self._rollouts.trial(job, share, acts, [partial(values, self._model)], plans)

    def _gain(self, trial: Trial, other: Trial) -> tuple[float, float]:
        """How much more often one trial is won than another, and the standard error of that."""
        # Most of the noise is in which starts were drawn. Subtracting what the learner expects of each removes it.
        plain = [one.won.astype(float) for one in (trial, other)]
        surprises = [one.won - self._model.mode.certifies(one.values[0]).astype(float) for one in (trial, other)]
        first, second = min(plain, surprises, key=lambda pair: pair[0].var() + pair[1].var())
        return first.mean() - second.mean(), np.sqrt(first.var() / len(first) + second.var() / len(second))

    def _acting(self, player: int, actor: Actor) -> Act:
        return lambda obs: self._fit.units(player).from_unit(actor(self._fit.features(obs)))

    def explore(self, acts: list[Act], share: float) -> None:
        """Gather steps for the one-step model, from pushed episodes."""
        plans = partial(self.horizons.pushed, length=max(1, self.horizons.recovery // 2))
        for played in self._rollouts.record("Exploring", share, acts, plans):
            self._one_step.add(played)

    def shrink(self) -> None:
        """Replace each player by an imitation of the fit's width, however well that does."""
        states = self._one_step.steps()[0]
        for player, act in enumerate(self.own):
            actor = self._earlier[str(player)] = self._copy(player, act, states[some_rows(states, 50_000)])
            self.own[player] = self._acting(player, actor)
        trial, self.has_new_controller = self._try("Trying the smaller controller", 0.04, self.own), True
        for player in range(len(self.own)):
            self._keep(player, None, trial)

    def improve(self) -> None:
        """Replace the players where new ones do better."""
        fit, states = self._fit, self._one_step.steps()[0]
        starts = fit.features.standardize(self._rollouts.starts(0.05, 200_000))
        starts = th.cat([starts[some_rows(starts, 200_000)], states[some_rows(states, 30_000)]])
        sample = states[some_rows(states, 50_000)]
        if fit.risk is not None:
            # The model predicts the typical step, but a quantile is decided by the episodes that are not typical.
            plans = partial(Plan, max(1, self.horizons.recovery // 4))
            self._drifts = th.cat(
                [drifts_in(fit, one) for one in self._rollouts.record("Exploring", 0.005, self.own, plans)]
            )
        copies = [self._copy(player, act, sample) for player, act in enumerate(self.own)]
        is_game = len(copies) > 1
        actors = self._new_controller(deepcopy(copies), starts, _UPDATES * (0.7 if is_game else 1))
        if is_game:
            self._keep(1, *self._strongest(self.own[0], copies, starts))
        if actors is None:
            return
        control = self._acting(0, actors[0])
        if is_game:
            adversary, trial = self._strongest(control, actors, starts)
        else:
            trial = self._try("Trying the new controller", 0.05, [control])
        if self._is_better(trial, [control, *self.acts[1:]]):
            self.has_new_controller = True
            self._keep(0, actors[0], trial)
            if is_game:
                self._keep(1, adversary, trial)

    def _is_better(self, trial: Trial, acts: list[Act]) -> bool:
        gain, error = self._gain(trial, self.trial)
        horizons = self.horizons
        if not horizons.has_few_losses or gain < 0 or gain > 2 * error or not self._ledger.book(2):
            # What a risk asks for shows in few episodes. So a tie goes to the controller that was trained for it.
            return gain > (0 if self._drifts is None else -error)
        # Where nearly every start is won, the starts cannot tell two controllers apart. The same pushes can.
        push = max(1, horizons.recovery // 3)
        plan = Plan(horizons.lookahead, push, push, driver=self.own[0])
        new, old = (self._try("Trying both after a push", 0.02, one, lambda: plan) for one in (acts, self.acts))
        return bool(len(new.won) and len(old.won)) and self._gain(new, old)[0] > 0

    def _keep(self, player: int, actor: Actor | None, trial: Trial) -> None:
        self.trial, self.acts[player] = trial, self.own[player] if actor is None else self._acting(player, actor)
        actors, kept = self._fit.actors, self._earlier.get(str(player)) if actor is None else actor
        if kept is not None:
            actors[str(player)] = kept
        elif str(player) in actors:
            del actors[str(player)]

    def _copy(self, player: int, act: Act, states: th.Tensor) -> Actor:
        """An actor that does much as `act` does."""
        fit = self._fit
        actions = fit.units(player).to_unit(act(fit.features.observations(states)).to(states.device))
        actor = Actor(fit.features.size, actions.shape[1], fit.width).to(states.device)
        imitate(actor, states, actions, self._budget)
        return actor

    def _imagination(self, actors: list[Actor], movers: list[int], starts: th.Tensor) -> Imagination:
        horizon = self.horizons.recovery
        return Imagination(self._fit, actors, movers, starts, horizon, self._budget, self._may_skip, self._drifts)

    def _new_controller(self, actors: list[Actor], starts: th.Tensor, full: float) -> list[Actor] | None:
        """The actors after training against each other, or None if that leads nowhere."""
        run = self._imagination(actors, list(range(len(actors))), starts)
        run.train("Improving the controller", full, last=_PAUSE)
        acts = [self._acting(0, actors[0]), *self.own[1:]]
        trial = self._try("Trying the new controller", 0.02, acts)
        gain, error = self._gain(trial, self.trial)
        if gain < -_HOPELESS - 2 * error:
            return None
        if self._ledger.book(1):
            self.explore([self._acting(player, actor) for player, actor in enumerate(actors)], 0.015)
        self._one_step.learn(0.5)
        # The new controller's failures show the horizon better. It shrinks only halfway, or late failures would return.
        needed = Horizons.of(trial, self._fit.has_target).recovery
        run.horizon = max(needed, (needed + run.horizon) // 2)
        run.train("Improving the controller", full, first=_PAUSE)
        return actors

    def _strongest(self, control: Act, actors: list[Actor], starts: th.Tensor) -> tuple[Actor | None, Trial]:
        """The adversary that `control` wins least against, and that trial. None stands for the learner's own.

        `actors` are a differentiable stand-in for the control, and where the new adversary begins.
        """
        usual = self._try("Trying the learner's adversary", 0.03, [control, self.own[1]])
        adversary = deepcopy(actors[1])
        self._imagination([actors[0], adversary], [1], starts).train("Training a new adversary", _UPDATES / 4)
        trial = self._try("Trying the new adversary", 0.03, [control, self._acting(1, adversary)])
        gain, error = self._gain(trial, usual)
        if gain > 2 * error and self._ledger.book(1) and (attack := self._attack(control)):
            # It is clearly the weaker, so the model misled it. PPO needs none.
            adversary = self._copy(1, attack, starts[some_rows(starts, 50_000)])
            trial = self._try("Trying the new adversary", 0.03, [control, self._acting(1, adversary)])
            gain, _ = self._gain(trial, usual)
        return (adversary, trial) if gain <= 0 else (None, usual)

    def _attack(self, control: Act) -> Act | None:
        """None if the steps that are left hold no update."""
        port, dim = self._rollouts.port, self._model.action_space.shape[0]
        self._budget.begin("Training a new adversary with PPO", 1)
        settings = {"mode": self._model.mode.name, "seed": int(np.random.randint(2**30)), "normalize_obs": True}
        attacker = new_attacker(control, dim, port.env, port.memory, device=self._fit.level.device, **settings)
        # PPO plays whole rollouts. Half of what is left stays for the value.
        rollout = attacker.n_steps * port.n_envs
        steps = min(max(min(self._budget.steps // 8, 500_000), rollout), self._ledger.spare // 2) // rollout * rollout
        if steps <= 0:
            return None
        attacker.learn(steps)
        return partial(controls, attacker.as_controller().for_env(port.env))
