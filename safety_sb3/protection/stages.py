"""One call of `protect`: explore, learn, choose and certify, each with its share of the steps."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3._percent import percent
from safety_sb3.errors import CertificationError, ContractError, LostEpisodesError
from safety_sb3.modes import SAFETY
from safety_sb3.protection import choosing
from safety_sb3.protection.choosing import Candidate
from safety_sb3.protection.drives import Drive, Jostle, Track
from safety_sb3.protection.envs import memory_for
from safety_sb3.protection.networks import controller_of, new_fit, outgrown
from safety_sb3.protection.progress import Progress
from safety_sb3.protection.teaching import Teacher
from safety_sb3.questions import known_values
from safety_sb3.refinement.budget import Budget
from safety_sb3.refinement.one_step import OneStep
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import SafetyFilter, ValueFilter
from safety_sb3.shield.report import ProtectionReport
from safety_sb3.stepping import game
from safety_sb3.stepping.allowance import Allowance
from safety_sb3.stepping.arena import derived_seed, reseed
from safety_sb3.stepping.batching import BatchedEnv, declared_time_limit
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.ports import open_port
from safety_sb3.verify.certification import prove
from safety_sb3.verify.rounds import Setup
from safety_sb3.verify.thresholds import Goal, episodes_if_none_fails, proof_in_sequence

_LONGEST = 1000
"""The horizon, for an env that shows no time limit."""
_FEWEST, _MOST, _SECONDS = 150_000, 1_500_000, 180
"""Without a budget, learning and choosing get the steps that the env takes in so many seconds, within these bounds."""
_EXPLORING = 100_000
"""The most steps in one bout of exploring. The one-step model gains little from more."""
_LESSONS = (1.0, 0.35, 0.2), (0.5, 0.3, 0.2), (0.7, 0.0, 0.55)
"""The effort for the one-step model, the fallback and the value. The last value is the one that stays."""
_FURTHER_LESSON, _MOST_FURTHER = (1.0, 0.5, 0.6), 2
_GLANCE, _SELDOM = 32, 0.03
"""A filter that is safe in so many episodes, and steps in on a smaller share of the steps, has little left to gain."""
_MOST_ATTEMPTS = 3
_USUAL_RECOVERY = 50
"""The steps that the fallback looks ahead, where too few episodes fail to tell."""


@dataclass(frozen=True)
class Request:
    """The arguments of `protect` that every stage may need."""

    driver: Any
    epsilon: float
    confidence: float
    early_end: str | None
    horizon: int | None
    effort: float
    seed: int


class Protection:
    """Its `stages` are to be run in order. After each, `state` is all that a later process needs to go on."""

    def __init__(self, env: BatchedEnv, request: Request, allowance: Allowance, progress: Progress) -> None:
        self.env, self.request, self.allowance, self.progress = env, request, allowance, progress
        dim = game.declared_control_dim(env)
        self._players = [env.action_space] if dim is None else [*game.split(env.action_space, dim)]
        self.time_limit, self.is_capped = request.horizon or declared_time_limit(env), allowance.limit < math.inf
        self.notes, self.recovery, self.n_attempts, self.working = list[str](), 0, 0, 0
        self.candidates: list[Candidate] = []
        self.alone: Candidate | None = None
        self._controller: Any = None
        self._job_length, self._busy, self._longest, self._n_cut_there = 0, 0.0, 0, 0
        self._threshold = 2 * choosing.FIRST

    @property
    def stages(self) -> list[Callable[[], None]]:
        """All before the certificate."""
        return [self._begin, *(partial(self._lesson, index) for index in range(len(_LESSONS)))]

    @property
    def _horizon(self) -> int:
        return self.time_limit or _LONGEST

    @property
    def _risk(self) -> float:
        """What the next attempt at a certificate may spend. The shares add up to 1, so that all hold together."""
        return (1 - self.request.confidence) * 0.7 * 0.3**self.n_attempts

    def _episodes_to_certify(self) -> int:
        return episodes_if_none_fails(self.request.epsilon, self._risk)

    def _certificate_steps(self, horizon: int) -> int:
        """If no episode fails. On a game, several adversaries are tried, and then up to three faced."""
        n_envs = self.env.num_envs
        rounds = math.ceil(self._episodes_to_certify() / n_envs)
        if self.request.early_end == "safe":
            # Until a job has been seen to end, it is hoped to end soon.
            horizon = min(horizon, self._job_length or math.ceil(horizon / 10))
        return (rounds if len(self._players) == 1 else 3 * rounds + 12 * math.ceil(32 / n_envs)) * n_envs * horizon

    def require_room(self) -> None:
        """Refuse a horizon that the env cannot show, and a budget that the certificate alone would use up."""
        if (declared := declared_time_limit(self.env)) and self._horizon > declared:
            raise ContractError(f"The env cuts its episodes after {declared} steps. Pass horizon={declared}, or less.")
        if not (self.is_capped and self.time_limit):
            return
        needed = self._certificate_steps(self.time_limit) + 4 * self.env.num_envs * self.time_limit
        if needed > (budget := self.allowance.limit):
            epsilon = self.request.epsilon * 2 * needed / budget
            other = f", or epsilon={epsilon:.2g}" if epsilon < 0.5 else ", or an env of fewer copies"
            raise CertificationError(
                f"budget={budget:_} cannot hold a certificate at epsilon={self.request.epsilon:g}, which takes "
                f"at least {self._episodes_to_certify():,} episodes of {self.time_limit:,} steps in "
                f"{self.env.num_envs} copies. Pass budget={2 * needed:_}{other}."
            )

    def _spare(self) -> float:
        """The steps that learning and choosing may still take. A certificate with a failure or two takes more."""
        if not self.is_capped:
            return self.working - self.allowance.used
        # Until an episode has run to its end, the time limit is not known.
        horizon = self.time_limit or min(_LONGEST, 6 * self.recovery)
        return self.allowance.left - 1.5 * self._certificate_steps(horizon)

    def build(self, history: int) -> None:
        """New networks, and an empty store."""
        memory = Memory(self.env.observation_space, self._players[0], history) if history else None
        self.fit = new_fit(port := open_port(self.env, SAFETY, memory), self._players)
        size = min(max(self.fit.features.size / 10, 0.4), 1.0)
        budget = Budget(0, size * self.request.effort, self.progress)
        self.one_step = OneStep(self.fit, budget)
        self.track = Track(port, self.request.driver, self.fit, self.one_step.transitions, self.request.early_end)
        self.teacher = Teacher(self.fit, self.one_step, budget, self.track.starts(), may_skip=memory is None)

    def _begin(self) -> None:
        """Time the env, see whether it needs a memory, and let the driver play alone."""
        self.progress.set_description("Looking at the env")
        port, start = open_port(self.env, SAFETY), time.perf_counter()
        port.reset()
        for _ in range(n_timed := 20):
            port.step(port.units.from_unit(port.units.uniform(port.n_envs)))
        # In powers of ten, so that a seed nearly always decides the run.
        rate = 10 ** math.floor(math.log10(n_timed * port.n_envs / (time.perf_counter() - start)) + 0.3)
        self.working = round(min(max(rate * _SECONDS, _FEWEST), _MOST) * min(self.request.effort, 1) ** 0.5)
        if not self.is_capped:
            self.notes.append(f"With no budget given, learning and choosing were allowed {self.working:,} steps.")
        n_steps, history = int(min(4000, self.allowance.left / 40)), 0
        if n_steps >= 2000:
            memory, left = memory_for(self.env, self._players[0], n_steps)
            if history := 0 if memory is None else memory.length:
                self.notes.append(
                    f"The observation does not determine what comes next, so the filter remembers {history} steps. "
                    "Call shield.reset() as each episode begins."
                )
            if left:
                self.notes.append(f"{percent(left)} of one entry's change in a step looks random, or is hidden.")
        self.build(history)
        self.recovery = round(self._horizon / 6) if self.time_limit else _USUAL_RECOVERY
        drives = self._explore(None, Jostle(0.04), 0.22, self._horizon // 2)
        if not (self.one_step.transitions.batch().margins.amin(1) >= 0).any():
            raise CertificationError("Every episode failed at its first step. Check the margins' signs with check_env.")
        self.one_step.measure_units(keep_features=False)
        # How long a push takes to break a limit is about how long it takes to undo one.
        times = np.concatenate([drive.length[drive.failed & ~drive.lost] for drive in drives])
        self.recovery = round(
            np.clip(np.quantile(times, 0.25) if len(times) > 10 else _USUAL_RECOVERY, 30, max(self._horizon / 6, 30))
        )
        self.recovery = min(self.recovery if self.time_limit else min(self.recovery, 60), self._horizon)

    def _drive(self, n: int, longest: int, shield: SafetyFilter | None, jostle: Jostle | None = None) -> Drive:
        value = None if self._controller is None else partial(known_values, self._controller)
        drive = self.track.drive(n, longest, shield, value, jostle)
        if self.time_limit is None:
            self._find_time_limit(drive)
        if shield is not None and longest == self._horizon:
            self._busy = drive.intervention_rate
            # A round of the certificate lasts as long as its longest episode.
            self._job_length = math.ceil(np.quantile(drive.length, self.env.num_envs / (self.env.num_envs + 1)))
        return drive

    def _find_time_limit(self, drive: Drive) -> None:
        """For an env that declares none. One that cuts an episode out of bounds does not do so twice at its longest."""
        if (longest := int(drive.length.max())) > self._longest:
            self._longest, self._n_cut_there = longest, 0
        self._n_cut_there += int((drive.timed_out & (drive.length == self._longest)).sum())
        if self._n_cut_there > 1 or self._longest == _LONGEST:
            self.time_limit = self._longest
            self.require_room()

    def _explore(self, shield: SafetyFilter | None, jostle: Jostle, share: float, longest: int) -> list[Drive]:
        self.progress.set_description("Exploring")
        n_envs, drives = self.env.num_envs, list[Drive]()
        steps = min(max(share * self._spare(), 0.03 * min(self.allowance.left, self.working)), _EXPLORING)
        goal, longest = self.allowance.used + steps, max(min(longest, int(steps / n_envs)), 20)
        while not drives or goal - self.allowance.used > 0.2 * steps:
            # Each copy plays several episodes in a row, so that few idle while the last ones end.
            usual = drives[-1].length.mean() * 1.3 if drives else longest
            n = n_envs * max(int((goal - self.allowance.used) / usual / n_envs), 1)
            drives.append(self._drive(n, longest, shield, jostle))
        return drives

    def _filter(self, threshold: float, kappa: float | None, certificate: Certificate | None = None) -> SafetyFilter:
        if kappa is None:
            return ValueFilter(self._controller, threshold, certificate=certificate)
        return BarrierFilter(self._controller, threshold, kappa, certificate=certificate)

    @property
    def _usual_kappa(self) -> float | None:
        return choosing.KAPPAS[0] if isinstance(self._players[0], spaces.Box | spaces.Discrete) else None

    def freeze(self) -> None:
        """Make the controller of the networks as they are. Earlier trials were of another."""
        self._controller, self.candidates = controller_of(self.fit, self.track.port), []

    def _lesson(self, index: int) -> None:
        if index == len(_LESSONS) - 1 and self._is_good_already():
            self.notes.append("The last lesson was skipped, since the filter was safe and seldom stepped in.")
            return
        if index:
            jostle = Jostle(0.01 / min(index, 2), 0.3 / self.recovery / min(index, 2), self.recovery)
            self._explore(self._filter(self._threshold, self._usual_kappa), jostle, 0.2, self._horizon)
        if index and outgrown(self.fit, self.one_step.transitions.batch().obs):
            self._start_over()
        self.teacher.teach(self.recovery, *(_LESSONS[index] if index < len(_LESSONS) else _FURTHER_LESSON))
        self.freeze()

    def _start_over(self) -> None:
        """With new networks, in units that suit all the steps so far."""
        steps, seen, memory = self.one_step.transitions.batch(), self.fit.features.seen, self.track.port.memory
        self.build(0 if memory is None else memory.length)
        self.fit.features.seen = seen
        self.one_step.transitions.add(steps)
        self.one_step.measure_units(keep_features=False)
        self.teacher.teach(self.recovery, *_LESSONS[0])

    def _is_good_already(self) -> bool:
        n_envs = self.env.num_envs
        n = n_envs * math.ceil(_GLANCE / n_envs)
        if self._busy > 3 * _SELDOM or self._spare() < 8 * n * self._horizon:
            return False
        tried = self._tried(choosing.FIRST, self._usual_kappa, n)
        return tried.is_safe and tried.drive.intervention_rate < _SELDOM

    def _tried(self, threshold: float | None, kappa: float | None, n: int) -> Candidate:
        self.progress.set_description("The driver alone" if threshold is None else f"Trying threshold {threshold:g}")
        drive = self._drive(n, self._horizon, None if threshold is None else self._filter(threshold, kappa))
        scales = self.fit.scales[: drive.lowest.shape[1]].cpu().numpy()
        return Candidate(threshold, kappa, drive, scales, self.request.epsilon)

    def _choose(self) -> Candidate:
        n_envs, spare = self.env.num_envs, max(self._spare(), 0)
        # So many show the tail of the dips, but the steps must do for some six trials.
        n = min(max(2 / self.request.epsilon, 100), spare / 6 / self._horizon)
        n, self._trial_seed = n_envs * max(round(n / n_envs), 1), derived_seed(self.request.seed, self.allowance.used)

        def attempt(threshold: float, kappa: float | None) -> Candidate | None:
            cost = self._horizon if not self.candidates else 1.1 * self.candidates[-1].drive.length.mean()
            if self.candidates and self._spare() < 1.5 * n * cost:
                return None
            reseed(self.env, self._trial_seed)
            self.candidates.append(tried := self._tried(threshold, kappa, n))
            return tried

        choosing.choose(attempt, self._usual_kappa is not None, choosing.FIRST)
        has_steps = self._spare() > -0.2 * self._certificate_steps(self._horizon) or not self.is_capped
        # A hostile driver is made from the filter, and has no play of its own.
        if has_steps and not (isinstance(self.request.driver, str) and self.request.driver == "hostile"):
            reseed(self.env, self._trial_seed)
            self.alone = self._tried(None, None, n)
        return max(self.candidates, key=Candidate.rank)

    def finish(self) -> SafetyFilter:
        """Choose the setting and certify it, with further lessons while they are needed and there are steps."""
        for further in range(_MOST_FURTHER + 1):
            best = self._choose()
            if not self.is_capped:
                self.working = max(self.working, self.allowance.used + self.working // 2)
            is_good = best.is_safe and (best.threshold or 0) < 6 * choosing.FIRST
            if is_good or further == _MOST_FURTHER or self._spare() < 8 * self.env.num_envs * self._horizon:
                break
            self._threshold = min(best.threshold or 0, 4 * choosing.FIRST)
            self._lesson(len(_LESSONS))
        if best.breach_rate > self.request.epsilon:
            raise CertificationError(self._what_held_it_back(best))
        last = self.n_attempts + _MOST_ATTEMPTS
        while True:
            try:
                return self._certified(best)
            except LostEpisodesError:
                if self.n_attempts == last or self.allowance.left < self._certificate_steps(self._horizon):
                    raise
            except CertificationError as error:
                higher = float(f"{min(max(best.needed, 1.6 * (best.threshold or 0)), choosing.HIGHEST):.2g}")
                if self.n_attempts == last or self.allowance.left < self._certificate_steps(self._horizon):
                    raise CertificationError(f"{error} {self._what_held_it_back(best)}") from error
                self.notes.append(f"The threshold {best.threshold:g} did not certify. {error}")
                # So that the report is of the filter that is returned, on the starts that the driver alone had.
                reseed(self.env, self._trial_seed)
                self.candidates.append(best := self._tried(higher, best.kappa, len(best.drive.failed)))

    def _certified(self, chosen: Candidate) -> SafetyFilter:
        self.progress.set_description("Certifying")
        request, level = self.request, float(np.float32(chosen.start_level))
        n, risk = self._episodes_to_certify(), self._risk
        self.n_attempts += 1
        goal = Goal(
            request.epsilon, risk, math.ceil(4 * n / max(float(np.mean(chosen.drive.start_value >= level)), 0.05))
        )
        shield = self._filter(chosen.threshold or 0.0, chosen.kappa)
        stream = derived_seed(request.seed, 20 + self.n_attempts + 8 * self.allowance.used)
        played = self._controller, self.env, shield.on_trial(), request.driver, ("auto",), self._horizon, n, stream
        setup = Setup(*played, request.early_end, shield.threshold, is_frugal=True, is_capped=self.is_capped)
        certificate = prove(
            setup, lambda play, _: proof_in_sequence(level, play, goal), level, goal.epsilon, request.confidence
        )
        n_selection = sum(len(one.drive.failed) for one in self.candidates)
        certificate = replace(certificate, seed=request.seed, n_selection=n_selection)
        if certificate.coverage < 0.995:
            self.notes.append(
                f"The certificate leaves out {percent(1 - certificate.coverage)} of the env's starts, which are valued "
                "as lost or nearly so. Ask shield.covers(obs) before you start."
            )
        shield = self._filter(shield.threshold, chosen.kappa, certificate)
        shield.report = self.report(chosen, certificate)
        return shield

    def _what_held_it_back(self, best: Candidate) -> str:
        drive, names = best.drive, self.track.port.margin_names or ("g",)
        seen = f"The best filter failed in {int(drive.failed.sum()):,} of {len(drive.failed):,} episodes of its trial"
        if (broke := drive.failed & ~drive.lost).any():
            seen += f", most often on the limit {names[np.bincount(drive.lowest[broke].argmin(1)).argmax()]!r}"
        if not (drive.start_value >= 0).any():
            return f"{seen}, and values no start as safe. Check the margins' signs with check_env."
        if best.failure_rate <= self.request.epsilon:
            return f"{seen}. Pass a larger {'budget or ' * self.is_capped}epsilon, or a higher effort."
        return (
            f"{seen}. The learned model of a step may be too coarse, as with hard contacts, or the env too random. "
            f"Pass a higher effort{' or budget' * self.is_capped}, or a larger epsilon, or refine a learner."
        )

    def best_so_far(self) -> tuple[SafetyFilter | None, ProtectionReport]:
        """For an error to carry."""
        best = max(self.candidates, key=Candidate.rank, default=None)
        setting = (self._threshold, self._usual_kappa) if best is None else (best.threshold or 0.0, best.kappa)
        shield, report = None if self._controller is None else self._filter(*setting), self.report(best, None)
        if shield is not None:
            shield.report = report
        return shield, report

    def report(self, chosen: Candidate | None, certificate: Certificate | None) -> ProtectionReport:
        """On that filter."""
        used, text = self.allowance.used, None if certificate is None else str(certificate)
        report = ProtectionReport(
            used, int(self.allowance.limit) if self.is_capped else None, certificate=text, notes=list(self.notes)
        )
        if chosen is None:
            return report
        names, episode = self.track.port.margin_names, {}
        # A start from which the driver alone comes nearest to failing.
        i = (
            0
            if self.alone is None
            else int(np.argmin([min(one)[0] for one in self.alone.drive.traces[: len(chosen.drive.traces)]]))
        )
        episode["filtered"], episode["intervened"] = map(list, zip(*chosen.drive.traces[i], strict=True))
        episode["alone"] = [] if self.alone is None else [g for g, _ in self.alone.drive.traces[i]]
        trials = [one.summary(names) for one in self.candidates]
        return replace(
            report,
            chosen=chosen.summary(names),
            alone=None if self.alone is None else self.alone.summary(names),
            trials=trials,
            episode=episode,
        )
