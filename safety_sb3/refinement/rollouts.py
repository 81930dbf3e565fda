"""Real episodes for `refine`, played in rounds: each env plays one, and then all are reset."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, batch_length, to_device
from safety_sb3.networks.fitted import Fit, as_rows
from safety_sb3.refinement.budget import Budget
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.episodes import Watcher, run_episodes
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.ports import Port, Step
from safety_sb3.verify.drivers import Driver

_MOST_ENTRIES = 2**26
"""The observations' numbers that one round may record. Beyond that, some envs sit it out."""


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
    """The steps of a round, as tensors of shape `(steps, envs, ...)`. Observations are as `as_rows` gives them."""

    rows: th.Tensor
    actions: th.Tensor
    """As `Fit.encode` gives them."""
    arrivals: th.Tensor
    margins: th.Tensor
    """The named margins, or `g`. With a target, `l` follows."""
    counts: th.Tensor
    """Whether the step belongs to the env's episode."""
    lost: th.Tensor
    """Whether the env hid where the step arrived."""
    ends: th.Tensor
    """Whether the step fails, or the env ends there for another reason than time."""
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

    def __init__(self, fit: Fit, players: list[Act], plan: Plan, units: ActionUnits, n_envs: int) -> None:
        super().__init__(plan.driver if isinstance(plan.driver, Driver) else None)
        if isinstance(plan.driver, Driver) and plan.driver.shield is not None:
            plan.driver.shield.threshold = plan.threshold
        self._fit, self._players, self._plan, self._units = fit, players, plan, units
        self._widths = [math.prod(space.shape or ()) for space in fit.player_spaces]
        self.time, self.keeps_observations = 0, True
        self.at_handover: Obs = None
        self.steps: list[tuple[np.ndarray, ...]] = []
        self.observations: list[tuple[th.Tensor, ...]] = []
        device = units.device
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
                pushed = th.cat([plan.driver.proposals.to(actions), actions[:, self._widths[0] :]], 1)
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
        if self.time <= self._plan.handover and isinstance(self._plan.driver, Driver):
            self._plan.driver.remember(step)
        if self.time <= self._plan.handover:
            self._takeover[envs & self._is_foreign.cpu().numpy()] = self.time
        margins = step.g[:, None] if step.margins is None else step.margins
        if self._fit.has_target:
            margins = np.column_stack([margins, step.signals["l_x"]])
        if not self.keeps_observations:
            margins = np.column_stack([step.g, margins[:, -1]])
        self.steps.append((margins, envs.copy(), step.lost, (step.dones & ~step.timeouts) | (step.g < 0)))
        if self.keeps_observations:
            space, n = self._fit.features.space, self.n_playing
            before, after = (as_rows(space, one)[:n] for one in (obs, step.next_obs))
            self.observations.append((before, self._actions[:n], after))

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self.n_playing = int(envs.sum())
        return super().starts(envs, values)

    def recorded(self) -> Round:
        device, n = self._fit.level.device, self.n_playing
        rows, actions, arrivals = (th.stack(column).to(device) for column in zip(*self.observations, strict=True))
        margins, counts, lost, ends = (
            th.as_tensor(np.stack(column)[:, :n], device=device) for column in zip(*self.steps, strict=True)
        )
        encoded = self._fit.encode(actions.flatten(0, 1).split(self._widths, 1)).unflatten(0, actions.shape[:2])
        takeover = th.as_tensor(self._takeover[:n], device=device)
        return Round(rows, encoded, arrivals, margins, counts, lost, ends, takeover, self._plan.handover)

    def outcome(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which envs reached the handover, which of all won from there, and at which step that was decided."""
        margins, counts = (
            np.stack(column)[self._plan.handover :] for column in list(zip(*self.steps, strict=True))[:2]
        )
        failed = counts & (margins[..., 0] < 0)
        arrived = counts & ~failed & (margins[..., 1] >= 0) & self._fit.has_target
        won = arrived.any(0) if self._fit.has_target else ~failed.any(0)
        if self._fit.runs_on:
            won &= ~failed.any(0)
        decides = failed | (arrived & won)
        return counts[0], won, (decides.argmax(0) + 1) * decides.any(0)


class Rollouts:
    """Plays rounds on a port, until a share of the budget's env steps is spent. It always plays one."""

    def __init__(self, port: Port, fit: Fit, budget: Budget, max_steps: int | None) -> None:
        self.port, self._fit, self._budget, self._max_steps = port, fit, budget, max_steps

    def _rounds(
        self, job: str, share: float, players: list[Act], plans: Callable[[], Plan], keep: bool
    ) -> Iterator[_Play]:
        port, allowed, spent = self.port, share * self._budget.steps, 0
        self._budget.begin(job, math.ceil(allowed))
        while spent < allowed:
            plan, n_episodes = plans(), port.n_envs
            play = _Play(self._fit, players, plan, port.units, port.n_envs)
            play.keeps_observations, last = keep, self._max_steps
            if plan.length is not None:
                last = min(plan.handover + plan.length, last or math.inf)  # type: ignore[assignment]
                if keep:
                    n_episodes = min(n_episodes, max(1, _MOST_ENTRIES // (2 * last * self._fit.features.size)))  # type: ignore[operator]
            with th.no_grad():
                run_episodes(port, play.act, None, n_episodes, last, watcher=play)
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
