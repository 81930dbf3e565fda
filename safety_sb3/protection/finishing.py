"""The end of `protect`: choose a setting, certify it on fresh episodes, and report on it."""

import math
from dataclasses import replace

import numpy as np

from safety_sb3._percent import percent
from safety_sb3.errors import CertificationError, LostEpisodesError
from safety_sb3.protection.choosing import ENOUGH, Candidate, Rule, best_of, choose, look_ahead
from safety_sb3.protection.resuming import Folder
from safety_sb3.protection.sighting import Sight
from safety_sb3.protection.sizing import size_of
from safety_sb3.protection.stages import Protection
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.shield.report import ProtectionReport
from safety_sb3.stepping.allowance import OutOfStepsError
from safety_sb3.stepping.arena import derived_seed, reseed
from safety_sb3.verify.certification import prove
from safety_sb3.verify.rounds import Setup
from safety_sb3.verify.thresholds import Goal, proof_in_sequence

_MOST_FURTHER, _MOST_ATTEMPTS = 2, 3


class Finish:
    """For work whose stages are done. `best_so_far` is for any."""

    def __init__(self, work: Protection, folder: Folder | None) -> None:
        self._folder = folder
        self._work, self._plan, self._request, self._seed = work, work.plan, work.request, 0
        self._alone: Candidate | None = None

    def certified(self) -> SafetyFilter:
        """The best setting, after further lessons while they are needed and there are steps."""
        plan, best = self._plan, self._best()
        has_steps = plan.spare() > -0.2 * plan.certificate_steps() or not plan.is_capped
        # A hostile driver is made from the filter, and has no play of its own.
        if has_steps and not (isinstance(self._request.driver, str) and self._request.driver == "hostile"):
            self._alone = self._tried(None, None, len(best.drive.failed))
        if best.breach_rate > self._request.epsilon:
            raise CertificationError(self._what_held_it_back(best))
        # A vain attempt would use up most of the confidence. How long jobs take is only estimated.
        if plan.allowance.left < plan.certificate_steps() and self._request.early_end != "safe":
            raise OutOfStepsError
        last = plan.n_attempts + _MOST_ATTEMPTS
        while True:
            try:
                return self._attempt(best)
            except LostEpisodesError:
                if plan.n_attempts == last or plan.allowance.left < plan.certificate_steps():
                    raise
            except CertificationError as error:
                if plan.n_attempts == last or plan.allowance.left < plan.certificate_steps():
                    raise CertificationError(f"{error} {self._what_held_it_back(best)}") from error
                self._work.notes.append(f"The threshold {best.threshold:g} did not certify. {error}")
                # So that the report is of the filter that is returned. The certificate's steps come first.
                room = (plan.allowance.left - plan.certificate_steps()) / plan.horizon / 2
                best = self._tried(*best.warier(), int(min(len(best.drive.failed), max(room, 1))))

    def _tried(self, threshold: float | None, rule: Rule, n: int) -> Candidate:
        """All trials of one choice have the same starts."""
        reseed(self._work.env, self._seed)
        tried = self._work.tried(threshold, rule, n)
        self._work.candidates += [tried] * (threshold is not None)
        self._keep_counts()
        return tried

    def _keep_counts(self) -> None:
        if self._folder is not None:
            self._folder.save_counts()

    def _best(self) -> Candidate:
        """A further lesson may also make the filter worse, so the best of all lessons stays."""
        work, plan, results = self._work, self._plan, []
        try:
            for n_left in range(_MOST_FURTHER, -1, -1):
                results.append((best := self._choose(n_left > 0), work.controller, work.candidates, self._seed))
                plan.extend()
                if any(one.is_good for one in work.candidates) or not (n_left and self._has_a_lesson()):
                    break
                if not work.is_rough:
                    work.threshold = min(best.threshold or 0, 2 * work.ladder.exploring)
                    # If a further lesson has not helped, the model is to blame whatever its test said.
                    if (work.is_surprised or len(results) > 1) and best.breach_rate > self._request.epsilon:
                        work.lean_on_real_steps()
                work.lesson()
                if self._folder is not None:
                    self._folder.save(len(work.stages))
        finally:
            if results:
                best = best_of([one[0] for one in results])
                _, work.controller, work.candidates, self._seed = next(one for one in results if one[0] is best)
        return best

    def _has_a_lesson(self) -> bool:
        return self._plan.spare() >= 8 * min(self._work.env.num_envs, 16) * self._plan.episode_steps

    def _choose(self, may_learn: bool) -> Candidate:
        work, plan, n_envs = self._work, self._plan, self._work.env.num_envs
        # The steps must do for some six trials.
        n = min(max(2 / self._request.epsilon, ENOUGH), max(plan.spare(), 0) / 6 / plan.episode_steps)
        n, self._seed = n_envs * max(round(n / n_envs), 1), derived_seed(self._request.seed, plan.allowance.used)

        def attempt(threshold: float, rule: Rule) -> Candidate | None:
            # While all have failed, the certificate's reserve is of no use.
            is_lost = plan.is_capped and all(one.breach_rate > one.epsilon for one in work.candidates)
            room = plan.allowance.left - plan.certificate_steps() if is_lost else plan.spare()
            if work.candidates and room < 1.65 * n * work.candidates[-1].drive.length.mean():
                return None
            # With a rough model, a higher threshold costs much of the score, and more steps help more.
            is_high = work.is_rough and threshold > work.ladder.good and not isinstance(rule, Sight)
            if work.candidates and is_high and may_learn and self._has_a_lesson():
                return None
            # Looking ahead is slow, and has no dips to measure.
            return self._tried(threshold, rule, n_envs * math.ceil(n / n_envs / 2) if isinstance(rule, Sight) else n)

        if work.looks_ahead and look_ahead(attempt, *work.sight()):
            return best_of(work.candidates)
        if work.is_rough:
            choose(attempt, [work.handback()], work.ladder)
        if not (work.is_rough and work.candidates[-1].is_good):
            choose(attempt, [None] if work.usual_kappa is None else work.ladder.kappas, work.ladder)
        return best_of(work.candidates)

    def _attempt(self, chosen: Candidate) -> SafetyFilter:
        work, plan, request, level = self._work, self._plan, self._request, float(np.float32(chosen.start_level))
        work.progress.set_description("Certifying")
        n, covered = plan.certificate_episodes, max(float(np.mean(chosen.drive.start_value >= level)), 0.05)
        goal = Goal(request.epsilon, plan.risk, math.ceil(4 * n / covered))
        plan.n_attempts += 1
        self._keep_counts()
        shield = work.filter(chosen.threshold or 0.0, chosen.rule)
        stream = derived_seed(request.seed, 20 + plan.n_attempts + 8 * plan.allowance.used)
        played = work.controller, work.env, shield.on_trial(), request.driver, ("auto",), plan.horizon, n, stream
        setup = Setup(*played, request.early_end, shield.threshold, is_frugal=True, is_capped=plan.is_capped)
        certificate = prove(
            setup, lambda play, _: proof_in_sequence(level, play, goal), level, goal.epsilon, request.confidence
        )
        n_selection = sum(len(one.drive.failed) for one in work.candidates)
        certificate = replace(certificate, seed=request.seed, n_selection=n_selection)
        if certificate.coverage < 0.995:
            work.notes.append(
                f"The certificate leaves out {percent(1 - certificate.coverage)} of the env's starts, which are valued "
                "as lost or nearly so. Ask shield.covers(obs) before you start."
            )
        if not isinstance(chosen.rule, Sight):
            flash, instructions = size_of(work.controller.fit)
            work.notes.append(
                f"As C on a Cortex-M4F: at most {flash:,} bytes, and {instructions:,} instructions a step."
            )
        shield = work.filter(shield.threshold, chosen.rule, certificate)
        shield.report = self._report(chosen, certificate)
        return shield

    def _what_held_it_back(self, best: Candidate) -> str:
        drive, names, is_capped = best.drive, self._work.track.port.margin_names or ("g",), self._plan.is_capped
        seen = f"The best filter failed in {int(drive.failed.sum()):,} of {len(drive.failed):,} episodes of its trial"
        if (broke := drive.failed & ~drive.lost).any():
            seen += f", most often on the limit {names[np.bincount(drive.lowest[broke].argmin(1)).argmax()]!r}"
        if (alone := self._alone) is not None:
            seen += f". The driver alone failed in {int(alone.drive.failed.sum()):,} of {len(alone.drive.failed):,}"
        if not (drive.start_value >= 0).any():
            return f"{seen}. No start is valued as safe. Check the margins' signs with check_env."
        if best.failure_rate <= self._request.epsilon:
            return f"{seen}. Pass a larger {'budget or ' * is_capped}epsilon, or a higher effort."
        return (
            f"{seen}. The learned model of a step may be too coarse, or the env too random. "
            f"Pass a higher effort{' or budget' * is_capped}, or a larger epsilon, or refine a learner."
        )

    def best_so_far(self) -> tuple[SafetyFilter | None, ProtectionReport]:
        """For an error to carry."""
        work = self._work
        best = best_of(work.candidates) if work.candidates else None
        setting = (work.threshold, work.usual_kappa) if best is None else (best.threshold or 0.0, best.rule)
        shield, report = None if work.controller is None else work.filter(*setting), self._report(best, None)
        if shield is not None:
            shield.report = report
        return shield, report

    def _report(self, chosen: Candidate | None, certificate: Certificate | None) -> ProtectionReport:
        work, allowance, alone = self._work, self._plan.allowance, self._alone
        budget, text = int(allowance.limit) if self._plan.is_capped else None, certificate and str(certificate)
        report = ProtectionReport(allowance.used, budget, certificate=text or None, notes=list(work.notes))
        if chosen is None:
            return report
        names, traces, episode = work.track.port.margin_names, chosen.drive.traces, {}
        # A start from which the driver alone comes nearest to failing.
        i = 0 if alone is None else int(np.argmin([min(one)[0] for one in alone.drive.traces[: len(traces)]]))
        episode["filtered"], episode["intervened"] = map(list, zip(*traces[i], strict=True))
        episode["alone"] = [] if alone is None else [g for g, _ in alone.drive.traces[i]]
        trials, unfiltered = (
            [one.summary(names) for one in work.candidates],
            None if alone is None else alone.summary(names),
        )
        return replace(report, chosen=chosen.summary(names), alone=unfiltered, trials=trials, episode=episode)
