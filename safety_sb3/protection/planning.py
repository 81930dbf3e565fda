"""What `protect` was asked for, and how many of its steps are left for what."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from safety_sb3.errors import CertificationError, ContractError
from safety_sb3.modes import SAFETY
from safety_sb3.protection.drives import Drive
from safety_sb3.protection.sizing import Size
from safety_sb3.stepping import game
from safety_sb3.stepping.allowance import Allowance
from safety_sb3.stepping.batching import BatchedEnv, declared_time_limit
from safety_sb3.stepping.ports import open_port
from safety_sb3.transitions import TransitionBatch
from safety_sb3.verify.thresholds import episodes_if_none_fails

_LONGEST = 1000
"""The horizon, for an env that shows no time limit."""
_FEWEST, _MOST, _SECONDS = 30_000, 1_500_000, 180
"""Without a budget, learning and choosing get the steps that the env takes in so many seconds, within these bounds."""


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
    logged: TransitionBatch | None = None
    dynamics: Any = None
    size: Size | None = None


class Plan:
    """The certificate's steps are set aside, and the rest is `spare`.

    Attributes:
        working: Without a budget, the steps for all but the certificate.
        recovery: The steps within which the fallback is expected to save a state or to lose it.
        n_attempts: Those at a certificate so far.
    """

    def __init__(self, env: BatchedEnv, request: Request, allowance: Allowance) -> None:
        self._env, self._request, self.allowance = env, request, allowance
        self.time_limit, self.is_capped = request.horizon or declared_time_limit(env), allowance.limit < math.inf
        self.working = self.recovery = self.n_attempts = 0
        self._covered = 1.0
        self._job_length = self._longest = self._n_cut_there = self._n_played = self._n_lost = 0

    @property
    def horizon(self) -> int:
        """The steps within which failures count."""
        return self.time_limit or _LONGEST

    @property
    def episode_steps(self) -> int:
        """What an episode of a trial is expected to take, with the idling at its end."""
        return (self._request.early_end == "safe" and self._job_length) or self.horizon

    @property
    def risk(self) -> float:
        """What the next attempt at a certificate may spend. The shares add up to 1, so that all hold together."""
        return (1 - self._request.confidence) * 0.7 * 0.3**self.n_attempts

    @property
    def certificate_episodes(self) -> int:
        """If none fails."""
        return episodes_if_none_fails(self._request.epsilon, self.risk)

    def certificate_steps(self, horizon: int | None = None) -> int:
        """If no episode fails. On a game, several adversaries are tried, and then up to three faced."""
        n_envs, horizon = self._env.num_envs, horizon or self.horizon
        rounds = math.ceil(self.certificate_episodes / n_envs)
        if self._request.early_end == "safe":
            # Until a job has been seen to end, it is hoped to end soon.
            horizon = min(horizon, self._job_length or math.ceil(horizon / 10))
        if game.declared_control_dim(self._env) is not None:
            rounds = 3 * rounds + 12 * math.ceil(32 / n_envs)
        return rounds * n_envs * horizon

    def require_room(self) -> None:
        """Refuse a horizon that the env cannot show, and a budget that the certificate alone would use up."""
        if (declared := declared_time_limit(self._env)) and self.horizon > declared:
            raise ContractError(f"The env cuts its episodes after {declared} steps. Pass horizon={declared}, or less.")
        # Where the time limit is not known yet, it is at least the longest episode so far.
        if not (self.is_capped and (horizon := self.time_limit or self._longest)):
            return
        # Looking at the env and exploring take a sixth of any budget.
        needed = round(1.2 * (self.certificate_steps(horizon) + 4 * self._env.num_envs * horizon))
        if needed > (budget := self.allowance.limit):
            epsilon = self._request.epsilon * 2 * needed / budget
            other = f", or epsilon={epsilon:.2g}" if epsilon < 0.5 else ", or a shorter horizon"
            raise CertificationError(
                f"budget={budget:_} cannot hold a certificate at epsilon={self._request.epsilon:g}, which takes "
                f"at least {self.certificate_episodes:,} episodes of {horizon:,} steps in "
                f"{self._env.num_envs} copies. Pass budget={2 * needed:_}{other}."
            )

    def time_env(self) -> str | None:
        """Set `working`. Without a budget, returns a sentence on what it chose."""
        port = open_port(self._env, SAFETY)
        port.reset()
        # The first step may compile something, and on a busy machine many wait for their turn.
        times = []
        for _ in range(21):
            port.step(port.units.from_unit(port.units.uniform(port.n_envs)))
            times.append(time.perf_counter())
        # In powers of ten, so that a seed nearly always decides the run.
        rate = 10 ** math.floor(math.log10(port.n_envs / np.quantile(np.diff(times), 0.25)) + 0.3)
        self.working = round(min(max(rate * _SECONDS, _FEWEST), _MOST) * min(self._request.effort, 1) ** 0.5)
        if self.is_capped:
            return None
        return (
            f"With no budget given, learning and choosing get up to {self.working:,} steps, and the certificate "
            f"{self.certificate_episodes:,} episodes or more."
        )

    def extend(self) -> None:
        """Without a budget, another choice gets half as many steps again."""
        if not self.is_capped:
            self.working = max(self.working, self.allowance.used + self.working // 2)

    def spare(self) -> float:
        """The steps that learning and choosing may still take."""
        if not self.is_capped:
            return self.working - self.allowance.used
        # Until an episode has run to its end, the time limit is not known.
        horizon = self.time_limit or min(_LONGEST, 6 * self.recovery)
        # A certificate with a failure or two takes more. Each lost episode undoes about 2 / epsilon safe ones.
        progress = max(1 - 2 * self._n_lost / max(self._n_played, 1) / self._request.epsilon, 0.4)
        usual = self.certificate_steps(horizon) / progress / self._covered
        return self.allowance.left - float(np.clip(self.allowance.limit / 4, 1.5 * usual, 4 * usual))

    def see(self, drive: Drive, is_whole: bool) -> None:
        """Learn from some episodes. They are whole if they were behind a filter, and not cut before the horizon."""
        self._n_played, self._n_lost = self._n_played + len(drive.lost), self._n_lost + int(drive.lost.sum())
        if is_whole:
            # A copy whose start is not covered idles through a round of the certificate.
            self._covered = max(float(np.mean(drive.start_value >= 0)), 0.5)
            # A round of the certificate lasts as long as its longest episode.
            self._job_length = math.ceil(np.quantile(drive.length, self._env.num_envs / (self._env.num_envs + 1)))
        if self.time_limit is not None:
            return
        # An env that cuts an episode out of bounds does not do so twice at its longest.
        if (longest := int(drive.length.max())) > self._longest:
            self._longest, self._n_cut_there = longest, 0
        self._n_cut_there += int((drive.timed_out & (drive.length == self._longest)).sum())
        if self._n_cut_there > 1 or self._longest == _LONGEST:
            self.time_limit = self._longest
        self.require_room()
