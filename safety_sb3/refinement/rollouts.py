"""Real episodes for `refine`, played in rounds: each env plays one, and then all are reset."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, batch_length, take_rows, to_device
from safety_sb3.networks.fitted import Fit, as_rows
from safety_sb3.refinement.budget import Budget, Ledger
from safety_sb3.stepping.episodes import Watcher, blame_nearest_limit, ends_early, run_episodes
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.ports import Port, Step
from safety_sb3.transitions import MOST_NUMBERS, TransitionBatch
from safety_sb3.verify.drivers import Driver


@dataclass(frozen=True)
class Plan:
    """What happens in a round. At step `handover` the controller takes over, and it then plays for `length` steps.

    Before that, `driver` drives, or the controller if there is none. The last steps before the handover are a push, of
    up to `push` steps: random actions, or a `Driver`'s own if it `is_unfiltered`. It shows states that the controller
    would never go to.
    """

    length: int | None = None
    handover: int = 0
    push: int = 0
    driver: Driver | Act | None = None
    is_unfiltered: bool = False
    threshold: float = 0.0
    """That of the `Driver`'s filter."""


@dataclass
class Round:
    """A round's `steps` and `counts` have the shape `(steps, envs, ...)`."""

    steps: TransitionBatch
    counts: th.Tensor
    """Whether the step belongs to the env's episode."""
    takeover: th.Tensor
    """For each env, the step from which all actions were the controller's. A filter can put it before the handover."""
    handover: int


@dataclass
class Trial:
    """Episodes that reached the handover: whether each was won from there, and what some values said of it."""

    won: np.ndarray
    values: list[np.ndarray]
    decided_at: np.ndarray
    """The step after the handover at which it failed or arrived; 0 if it did neither."""
    longest: int


class _Play(Watcher):
    """Chooses the actions of one round as its plan says, and keeps the steps."""

    def __init__(
        self, fit: Fit, players: list[Act], plan: Plan, port: Port, keeps_steps: bool, early_end: str | None
    ) -> None:
        super().__init__(plan.driver if isinstance(plan.driver, Driver) else None)
        if isinstance(plan.driver, Driver) and plan.driver.shield is not None:
            plan.driver.shield.threshold = plan.threshold
        self._fit, self._players, self._plan, self._units = fit, players, plan, port.units
        self.time, self._keeps_steps, self._mode = 0, keeps_steps, port.mode
        # Where an arrival must be survived, an end that follows it is no win without the user's word.
        self._ends_fail = early_end == "failure" or (early_end is None and fit.runs_on)
        self.at_handover: Obs = None
        self._flags: list[tuple[Any, ...]] = []
        self._steps: list[tuple[Any, ...]] = []
        device, n_envs = port.units.device, port.n_envs
        # No earlier round has used these numbers, since each took a step.
        self._episodes = port.n_steps * n_envs + np.arange(n_envs)
        # Pushes differ in length, in how many entries of the action they take over, and in how long they hold them.
        self._push_starts = plan.handover + 1 - (1.3 * (plan.push + 1)) ** th.rand(n_envs, 1, device=device).sqrt()
        self._strength = th.rand(n_envs, 1, device=device).sqrt() * 1.2
        self._change = max(plan.push, 1) ** -th.rand(n_envs, 1, device=device)
        self._noise: Any = None
        self._takeover = np.zeros(n_envs, np.int64)

    def act(self, obs: Obs) -> th.Tensor:
        plan, seen = self._plan, to_device(obs, self._fit.level.device)
        is_early = self.time < plan.handover
        if self.time == plan.handover:
            self.at_handover = seen
        actions = own = self._joint(self._players, seen)
        if is_early and plan.driver is not None:
            drive = plan.driver.act if isinstance(plan.driver, Driver) else plan.driver
            actions = self._joint([drive, *self._players[1:]], seen)
        if is_early and self.time >= plan.handover - plan.push:
            if plan.is_unfiltered and isinstance(plan.driver, Driver):
                proposals = plan.driver.proposals.to(actions)
                pushed = th.cat([proposals, actions[:, proposals.shape[1] :]], 1)
            else:
                pushed = self._disturbed(actions, batch_length(obs))
            actions = th.where((self.time >= self._push_starts.floor()) & pushed.isfinite(), pushed, actions)
        self._actions = self._units.clip(actions)
        if is_early:
            taken, usual = (self._units.to_unit(self._units.clip(one)) for one in (actions, own))
            self._is_foreign = (taken - usual).abs().amax(1) > 1e-4
        return self._actions

    def _joint(self, players: list[Act], obs: Obs) -> th.Tensor:
        return th.cat([player(obs).to(self._units.device, th.float32) for player in players], 1)

    def _disturbed(self, actions: th.Tensor, n: int) -> th.Tensor:
        drawn = self._units.uniform(n)
        # The box is widened and clipped, so that its faces, where the best controls lie, are drawn too.
        drawn = self._units.from_unit((1.3 * drawn).clamp(-1, 1)) if self._units.is_box else drawn.float()
        drawn = th.where(th.rand_like(drawn) < self._strength, drawn, math.nan)
        is_new = th.rand_like(drawn) < self._change
        self._noise = drawn if self._noise is None else th.where(is_new, drawn, self._noise)
        return th.where(self._noise.isnan(), actions, self._noise)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        # Not passed on: the driver's counts are of no use here, and in some rounds it never acts.
        self.time += 1
        if self.time <= self._plan.handover:
            self._takeover[envs & self._is_foreign.cpu().numpy()] = self.time
            if isinstance(self._plan.driver, Driver):
                self._plan.driver.remember(step)
        signals = step.signals["l_x"][:, None] if self._fit.has_target else np.empty((len(envs), 0), step.g.dtype)
        crashed = ends_early(step, self._mode) & self._ends_fail
        self._flags.append((envs.copy(), (step.g < 0) | crashed, (signals >= 0).any(1)))
        if self._keeps_steps:
            self._fit.features.seen.update(take_rows(obs, np.flatnonzero(envs)))
            before, after = (as_rows(self._fit.features.space, one) for one in (obs, step.next_obs))
            margins = (step.g[:, None] if step.margins is None else step.margins).copy()
            blame_nearest_limit(margins, crashed)
            ends = (step.dones & ~step.timeouts) | (step.g < 0)
            columns = before, self._actions, after, margins, signals, ends, step.lost, self._episodes
            self._steps.append(tuple(column[: self._n_playing] for column in columns))

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._n_playing = int(envs.sum())
        return super().starts(envs, values)

    def recorded(self) -> Round:
        def joined(column: Sequence[Any]) -> th.Tensor:
            stack: Any = th.stack if isinstance(column[0], th.Tensor) else np.stack
            return th.as_tensor(stack(column), device=self._fit.level.device)

        steps, n = TransitionBatch(*map(joined, zip(*self._steps, strict=True))), self._n_playing
        counts = joined([flags[0][:n] for flags in self._flags])
        return Round(steps, counts, th.as_tensor(self._takeover[:n], device=counts.device), self._plan.handover)

    def outcome(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which envs reached the handover, which of all won from there, and at which step that was decided."""
        counts, is_failure, is_in_target = np.stack(self._flags[self._plan.handover :], 1)
        failed = counts & is_failure
        arrived = counts & ~failed & is_in_target
        won = arrived.any(0) if self._fit.has_target else ~failed.any(0)
        if self._fit.runs_on:
            won &= ~failed.any(0)
        decides = failed | (arrived & won)
        return counts[0], won, (decides.argmax(0) + 1) * decides.any(0)


class Rollouts:
    """Plays rounds on a port, until a share of the budget's env steps is spent. A job's first must be booked."""

    def __init__(
        self, port: Port, fit: Fit, budget: Budget, ledger: Ledger, max_steps: int | None, early_end: str | None
    ) -> None:
        self.port, self.ledger, self._fit, self._budget = port, ledger, fit, budget
        self._max_steps, self._early_end = max_steps, early_end

    def _rounds(
        self, job: str, share: float, players: list[Act], plans: Callable[[], Plan], keep: bool
    ) -> Iterator[_Play]:
        port, ledger, allowed, spent = self.port, self.ledger, max(share * self._budget.steps, 1), 0
        ledger.n_booked -= 1
        self._budget.begin(job, math.ceil(allowed))
        while spent < allowed:
            plan, n_episodes = plans(), port.n_envs
            play, last = _Play(self._fit, players, plan, port, keep, self._early_end), self._max_steps
            if plan.length is not None:
                last = min(plan.handover + plan.length, last or plan.handover + plan.length)
                if keep:
                    # Where the observations would not fit into a table, some envs sit the round out.
                    n_episodes = min(n_episodes, max(1, MOST_NUMBERS // (2 * last * self._fit.features.size)))
            if spent and min(last or math.inf, ledger.longest) * port.n_envs > ledger.spare:
                return
            with th.no_grad():
                run_episodes(port, play.act, None, n_episodes, last, watcher=play, early_end=self._early_end)
            ledger.expect(play.time)
            cost = (play.time + 1) * port.n_envs
            self._budget.bar.update(min(cost, math.ceil(allowed) - spent))
            spent += cost
            yield play

    def record(self, job: str, share: float, players: list[Act], plans: Callable[[], Plan]) -> Iterator[Round]:
        """Rounds with all their steps. Each plan must have a length."""
        return (play.recorded() for play in self._rounds(job, share, players, plans, keep=True))

    def trial(
        self, job: str, share: float, players: list[Act], values: list[Act], plans: Callable[[], Plan] = Plan
    ) -> Trial:
        """Only how the episodes ended, and what each of `values` said at the handover."""
        columns: list[list[np.ndarray]] = [[np.zeros(0, bool), np.zeros(0, int), *[np.zeros(0)] * len(values)]]
        longest = 0
        for play in self._rounds(job, share, players, plans, keep=False):
            longest = max(longest, play.time)
            if play.at_handover is not None:
                reached, won, decided_at = play.outcome()
                said = [value(play.at_handover).numpy(force=True) for value in values]
                columns.append([column[reached] for column in (won, decided_at, *said)])
        won, decided_at, *said = map(np.concatenate, zip(*columns, strict=True))
        return Trial(won, said, decided_at, longest)

    def starts(self, share: float, most: int) -> th.Tensor:
        """Starts alone, as rows. A reset is counted as five steps."""
        n_resets = math.ceil(min(share * self._budget.steps / 5, most) / self.port.n_envs)
        rows = [as_rows(self._fit.features.space, self.port.reset()) for _ in range(n_resets)]
        return th.cat(rows).to(self._fit.level.device)
