"""The learning in one call of `protect`: explore, model the steps, and teach the fallback, several times over."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3._percent import percent
from safety_sb3.dynamics import as_dynamics
from safety_sb3.errors import CertificationError
from safety_sb3.modes import SAFETY
from safety_sb3.protection.choosing import AHEAD, ROUGH, SMOOTH, Candidate, Handback, Rule
from safety_sb3.protection.drives import Drive, Jostle, Track
from safety_sb3.protection.envs import memory_for
from safety_sb3.protection.logged import with_history
from safety_sb3.protection.modelling import StepModel
from safety_sb3.protection.networks import controller_of, new_fit, outgrown, renew_dynamics
from safety_sb3.protection.planning import Plan, Request
from safety_sb3.protection.progress import Progress
from safety_sb3.protection.rehearsal import Rehearsal
from safety_sb3.protection.sighting import Sight, errors_of, measured
from safety_sb3.protection.sizing import UNLIMITED, size_of, widest_within
from safety_sb3.protection.teaching import Teacher
from safety_sb3.questions import known_values
from safety_sb3.refinement.budget import Budget
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import SafetyFilter, ValueFilter
from safety_sb3.shield.rollout import RolloutFilter, can_be_asked_ahead
from safety_sb3.stepping import game
from safety_sb3.stepping.allowance import Allowance
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.ports import open_port
from safety_sb3.transitions import TransitionBatch

_EXPLORING = 100_000
"""The most steps in one bout of exploring. The one-step model gains little from more."""
_LESSONS = (1.0, 0.35, 0.2), (0.5, 0.3, 0.2), (0.7, 0.0, 0.55)
"""The effort for the one-step model, the fallback and the value. The last value is the one that stays."""
_FURTHER_LESSON = 1.0, 0.5, 0.6
_ROUNDS = (0.5, 0.5, 0.6), (0.5, 0.5, 0.6), (0.7, 0.75, 1.0)
"""A lesson with a rough model has these rounds, each after a bout of exploring."""
_SURPRISE, _OFTEN = 0.06, 0.3
"""A model is rough if its errors, as a random walk, move the value so far in a recovery, and so many episodes fail."""
_GLANCE, _SELDOM = 32, 0.03
"""A filter that is safe in so many episodes, and steps in on a smaller share of the steps, has little left to gain."""
_USUAL_RECOVERY = 50
"""The steps that the fallback looks ahead, where too few episodes fail to tell."""


class Protection:
    """Its `stages` are to be run in order."""

    def __init__(self, env: BatchedEnv, request: Request, allowance: Allowance, progress: Progress) -> None:
        self.env, self.request, self.progress, self.plan = env, request, progress, Plan(env, request, allowance)
        dim = game.declared_control_dim(env)
        self._players = [env.action_space] if dim is None else [*game.split(env.action_space, dim)]
        self.notes, self.ladder, self._busy = list[str](), SMOOTH, 0.0
        self.threshold, self.is_surprised = SMOOTH.exploring, False
        self.candidates: list[Candidate] = []
        self.controller: Any = None
        if request.size is not None:
            # A limit that nothing can keep is refused before any step.
            widest_within(request.size, partial(new_fit, open_port(env, SAFETY), self._players))

    @property
    def stages(self) -> list[Callable[[], None]]:
        """All before the choice."""
        return [self._begin, *(partial(self.lesson, index) for index in range(len(_LESSONS)))]

    @property
    def is_rough(self) -> bool:
        """Whether the model was found too rough to play whole recoveries in."""
        return self.ladder is ROUGH

    def build(self, history: int, is_rough: bool, starts: Any = None) -> None:
        """New networks, and an empty store."""
        memory = Memory(self.env.observation_space, self._players[0], history) if history else None
        of_width = partial(new_fit, port := open_port(self.env, SAFETY, memory), self._players)
        self.fit = fit = of_width(widest_within(self.request.size, of_width))
        size = min(max(fit.features.size / 10, 0.4), 1.0)
        self._budget = Budget(0, size * self.request.effort, self.progress)
        if (logged := self.request.logged) is not None:
            logged = logged if memory is None else with_history(logged, memory)
            logged = TransitionBatch(*(column.to(port.device) for column in logged))
        self.model = StepModel(fit, self._budget, logged)
        self.track = Track(port, self.request.driver, fit, self.model, self.request.early_end)
        self._starts = self.track.starts() if starts is None else starts
        self.teacher = Teacher(fit, self.model, self._budget, self._starts, may_skip=memory is None)
        if is_rough:
            self._roughen()

    def _roughen(self) -> None:
        renew_dynamics(self.fit, is_rough=True)
        if not size_of(self.fit).is_within(self.request.size or UNLIMITED):
            renew_dynamics(self.fit, is_rough=False)
        self.teacher = Rehearsal(self.fit, self.model, self._budget, self._starts, may_skip=False)
        self.ladder, self.threshold = ROUGH, ROUGH.exploring

    def lean_on_real_steps(self) -> None:
        """From now on, trust the model for short stretches only."""
        self.notes.append(
            "A model cannot foresee this env for long, as with contacts or noise. So the filter was learned in short "
            "stretches from real states, with more rounds of real steps."
        )
        self._roughen()
        self._teach(1.2, 1.0, 0.6)

    def _teach(self, model: float, fallback: float, value: float) -> None:
        if model:
            self.model.learn(model)
        self.model.require_like_log()
        self.teacher.teach(self.plan.recovery, fallback, value)
        self.freeze()

    def _note(self, sentence: str) -> None:
        self.notes.append(sentence)
        self.progress.say(sentence)

    def _begin(self) -> None:
        """Time the env, see whether it needs a memory, and let the driver play alone."""
        plan, logged = self.plan, self.request.logged
        self.progress.set_description("Looking at the env")
        if chosen := plan.time_env():
            self._note(chosen)
        n_steps, history = int(min(4000, plan.allowance.left / 40)), 0
        if n_steps >= 2000:
            memory, left = memory_for(self.env, self._players[0], n_steps)
            if history := 0 if memory is None else memory.length:
                self.notes.append(
                    f"The observation does not determine what comes next, so the filter remembers {history} steps. "
                    "Call shield.reset() as each episode begins."
                )
            if left:
                self.notes.append(f"{percent(left)} of one entry's change in a step looks random, or is hidden.")
        self.build(history, is_rough=False)
        plan.recovery = round(plan.horizon / 6) if plan.time_limit else _USUAL_RECOVERY
        if n_logged := 0 if logged is None else len(logged.obs):
            self.notes.append(f"It also learned from {n_logged:,} logged steps.")
        drives = self._explore(None, Jostle(0.04), 0.22, plan.horizon // 2, n_logged)
        if not (self.model.transitions.batch().margins.amin(1) >= 0).any():
            raise CertificationError("Every episode failed at its first step. Check the margins' signs with check_env.")
        self.model.measure_units(keep_features=False)
        if self.looks_ahead:
            # Wrong dynamics are refused before the long lessons.
            errors_of(as_dynamics(self.request.dynamics), self.fit, self.model)
        elif self.request.dynamics is not None:
            self.notes.append(
                "It does not look ahead, since dynamics steps an observation that is not the whole state."
            )
        # How long a push takes to break a limit is about how long it takes to undo one.
        times = np.concatenate([drive.length[drive.failed & ~drive.lost] for drive in drives])
        usual = np.quantile(times, 0.25) if len(times) > 10 else _USUAL_RECOVERY
        recovery = round(np.clip(usual, 30, max(plan.horizon / 6, 30)))
        plan.recovery = min(recovery if plan.time_limit else min(recovery, 60), plan.horizon)

    def _drive(self, n: int, longest: int, shield: SafetyFilter | None, jostle: Jostle | None = None) -> Drive:
        value = None if self.controller is None else partial(known_values, self.controller)
        drive = self.track.drive(n, longest, shield, value, jostle)
        if is_whole := shield is not None and longest == self.plan.horizon:
            self._busy = drive.intervention_rate
        self.plan.see(drive, is_whole)
        return drive

    def _explore(
        self, shield: SafetyFilter | None, jostle: Jostle, share: float, longest: int, n_known: int = 0
    ) -> list[Drive]:
        """With a share of the spare steps. Steps that are known already stand in for most of them."""
        self.progress.set_description("Exploring")
        n_envs, drives, allowance = self.env.num_envs, list[Drive](), self.plan.allowance
        least = 0.15 * share * min(allowance.left, self.plan.working)
        steps = min(max(share * self.plan.spare(), least), _EXPLORING * min(share / 0.15, 1))
        steps = max(steps - n_known, steps / 4)
        goal, longest = allowance.used + steps, max(min(longest, int(steps / n_envs)), 20)
        while not drives or goal - allowance.used > 0.2 * steps:
            # Each copy plays several episodes in a row, so that few idle while the last ones end.
            usual = drives[-1].length.mean() * 1.3 if drives else longest
            n = n_envs * max(int((goal - allowance.used) / usual / n_envs), 1)
            drives.append(self._drive(n, longest, shield, jostle))
        return drives

    def filter(self, threshold: float, rule: Rule, certificate: Certificate | None = None) -> SafetyFilter:
        """On the present controller."""
        if isinstance(rule, Sight):
            settings = rule._asdict() | {"driver": self.request.driver if rule.commit > 1 else None, "stop_early": True}
            return RolloutFilter(
                self.controller, self.request.dynamics, threshold=threshold, certificate=certificate, **settings
            )
        if isinstance(rule, float):
            return BarrierFilter(self.controller, threshold, rule, certificate=certificate)
        return ValueFilter(self.controller, threshold, certificate=certificate, release=rule and rule.release)

    def handback(self) -> Handback:
        """A little below the values at which the fallback comes to rest. It drove a quarter of the newest steps."""
        values = self.fit.outcomes(self.model.safe_steps()[0][-40_000::4]).detach().amin(1)
        return Handback(round(0.88 * float(values.quantile(0.85)), 2))

    @property
    def looks_ahead(self) -> bool:
        """Whether there are dynamics that it can use."""
        return self.request.dynamics is not None and self.track.port.memory is None

    def sight(self) -> tuple[float, Sight]:
        """The threshold and the settings for looking ahead with the present controller."""
        self.progress.set_description("Measuring how far to look ahead")
        dynamics, may_commit = as_dynamics(self.request.dynamics), can_be_asked_ahead(self.request.driver)
        return measured(dynamics, self.controller, self.fit, self.model, self.plan.recovery, may_commit)

    @property
    def usual_kappa(self) -> float | None:
        """None where the actions cannot be searched."""
        return self.ladder.kappas[0] if isinstance(self._players[0], spaces.Box | spaces.Discrete) else None

    def freeze(self) -> None:
        """Make the controller of the networks as they are. Earlier trials were of another."""
        self.controller, self.candidates = controller_of(self.fit, self.track.port), []

    def lesson(self, index: int = len(_LESSONS)) -> None:
        """One of the usual lessons, or by default a further one."""
        if not self.is_rough:
            self._smooth_lesson(index)
        for efforts in _ROUNDS if self.is_rough else ():
            # The fallback drives for long enough to show where it settles.
            length = max(4 * self.plan.recovery, 200)
            jostle = Jostle(0.003, 0.4 / length, length)
            self._explore(self.filter(self.threshold, self.usual_kappa), jostle, 0.07, self.plan.horizon)
            self._teach(*efforts)

    def _smooth_lesson(self, index: int) -> None:
        """It stops short if it finds the model rough."""
        recovery, (model, *efforts) = self.plan.recovery, _LESSONS[index] if index < len(_LESSONS) else _FURTHER_LESSON
        if index == len(_LESSONS) - 1 and self._is_good_already():
            self.notes.append("The last lesson was skipped, since the filter was safe and seldom stepped in.")
            return
        if index:
            jostle = Jostle(0.01 / min(index, 2), 0.3 / recovery / min(index, 2), recovery)
            self._explore(self.filter(self.threshold, self.usual_kappa), jostle, 0.2, self.plan.horizon)
        if index and outgrown(self.fit, self.model.transitions.batch().obs):
            self._start_over()
        if index != 1:
            self._teach(model, *efforts)
            return
        self.is_surprised = self.model.tested(model) * math.sqrt(recovery) > _SURPRISE
        # A model may miss much that does not matter, such as the instant of a touchdown.
        if self.is_surprised and self.tried(self.threshold, self.usual_kappa, self._few(16)).breach_rate > _OFTEN:
            self.lean_on_real_steps()
        else:
            self._teach(0, *efforts)

    def _start_over(self) -> None:
        """With new networks, in units that suit all the steps so far."""
        steps, seen, memory = self.model.transitions.batch(), self.fit.features.seen, self.track.port.memory
        self.build(0 if memory is None else memory.length, False, self._starts)
        self.fit.features.seen = seen
        self.model.transitions.add(steps)
        self.model.measure_units(keep_features=False)
        self._teach(*_LESSONS[0])

    def _few(self, n: int) -> int:
        """At least so many episodes, in whole rounds."""
        return self.env.num_envs * math.ceil(n / self.env.num_envs)

    def _is_good_already(self) -> bool:
        n = self._few(_GLANCE)
        if self._busy > 3 * _SELDOM or self.plan.spare() < 8 * n * self.plan.episode_steps:
            return False
        tried = self.tried(self.ladder.first, self.usual_kappa, n)
        return tried.is_safe and tried.drive.intervention_rate < _SELDOM

    def tried(self, threshold: float | None, rule: Rule, n: int) -> Candidate:
        """A setting, or with no threshold the driver alone, after `n` whole episodes."""
        self.progress.set_description("The driver alone" if threshold is None else f"Trying threshold {threshold:g}")
        drive = self._drive(n, self.plan.horizon, None if threshold is None else self.filter(threshold, rule))
        scales = self.fit.scales[: drive.lowest.shape[1]].cpu().numpy()
        ladder = AHEAD if isinstance(rule, Sight) else self.ladder
        return Candidate(threshold, rule, drive, scales, self.request.epsilon, ladder)
