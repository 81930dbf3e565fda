"""Real episodes for `protect`: the driver plays, behind a filter or not, and every step is kept."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, map_parts, take_rows, to_device
from safety_sb3.networks.fitted import Fit, as_rows
from safety_sb3.protection.modelling import StepModel
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping import game
from safety_sb3.stepping.episodes import Watcher, blame_nearest_limit, refuse_early_end, run_episodes
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.ports import BROKEN, Port, Step
from safety_sb3.stepping.task_rewards import task_rewards
from safety_sb3.transitions import TransitionBatch
from safety_sb3.verify.drivers import Driver

_LONGEST_PUSH, _TRACED = 12, 16
_STARTS, _MOST_RESETS, _RESET_SECONDS = 2000, 250, 20
_CURIOSITY = 0.03
"""At each step at which the model doubts what the fallback would do, the chance that the fallback shows it."""
_TREMOR = 0.15
"""The deviation of the noise on every action while exploring, in the unit box. It shows what each entry does."""


@dataclass(frozen=True)
class Jostle:
    """How exploring episodes leave the driver's path. Each rate is for a step."""

    pushes: float
    handovers: float = 0.0
    length: int = 0
    """The steps for which the fallback then drives."""


@dataclass
class Drive:
    """A row for each episode."""

    start_value: np.ndarray
    failed: np.ndarray
    lost: np.ndarray
    """Those of the failed that the simulator lost."""
    length: np.ndarray
    timed_out: np.ndarray
    lowest: np.ndarray
    """Each margin's lowest, in the env's units."""
    task_return: np.ndarray
    """NaN if the env keeps no reward of its own."""
    change: np.ndarray
    """The sum over its steps of the squared change to the proposal, in the unit box."""
    causes: dict[str, int]
    """The filter's interventions by their cause."""
    traces: list[list[tuple[float, bool]]]
    """For the first episode of each of a few envs, each step's margin and whether the filter stepped in."""

    @property
    def intervention_rate(self) -> float:
        """The share of the steps on which the filter stepped in."""
        return sum(self.causes.values()) / int(self.length.sum())

    @property
    def score(self) -> float:
        """What a filter is chosen by: the task's return, or else how little it changes the driver's actions."""
        is_known = np.isfinite(self.task_return).all()
        return float(self.task_return.mean() if is_known else -self.change.sum() / self.length.sum())


class Track:
    """An env, the driver, and the model that keeps all steps that they took."""

    def __init__(self, port: Port, driver: Any, fit: Fit, model: StepModel, early_end: str | None) -> None:
        self.port, self.driver, self.fit, self.model, self.early_end = port, driver, fit, model, early_end
        self.n_episodes = 0

    def starts(self) -> th.Tensor:
        """Some of the env's starts, as flat rows. A reset takes no step, and episodes alone show few of them."""
        batches, end = [self.port.reset()], time.monotonic() + _RESET_SECONDS
        while len(batches) < min(_STARTS / self.port.n_envs, _MOST_RESETS) and time.monotonic() < end:
            batches.append(self.port.reset())
        for obs in batches:
            self.fit.features.seen.update(obs)
        return th.cat([as_rows(self.fit.features.space, obs) for obs in batches]).to(self.fit.level.device)

    def drive(
        self, n: int, longest: int, shield: SafetyFilter | None, value: Act | None, jostle: Jostle | None = None
    ) -> Drive:
        """Play `n` episodes of at most `longest` steps."""
        # The drivers that have only a name need a filter. Without one, both act at random.
        nominal = (
            game.scripted("random", self.fit.player_spaces[0])
            if shield is None and isinstance(self.driver, str)
            else self.driver
        )
        play = _Play(self, driver := Driver(nominal, shield, self.port.env, is_quick=True), n, jostle)
        if driver.shield is not None:
            driver.shield.reset_counts()
        try:
            with th.no_grad():
                episodes = run_episodes(self.port, play.act, value, n, longest, watcher=play)
        finally:
            self.n_episodes += play.n_begun
            play.flush()
        # The runner lists them as they end, and within one env that is the order in which they began.
        episodes, mine = episodes[np.argsort(episodes["env"], kind="stable")], np.argsort(play.envs, kind="stable")
        failed = ~episodes["safe"] | play.crashed[mine]
        causes = {} if driver.shield is None else driver.shield.counts.by_cause()
        own = {"lowest": play.lowest[mine], "task_return": play.returns[mine], "change": play.change[mine]}
        recorded = {name: episodes[name] for name in ("start_value", "length", "timed_out")}
        return Drive(
            **recorded, **own, failed=failed, lost=episodes["lowest"] == BROKEN, causes=causes, traces=play.traces
        )


class _Play(Watcher):
    def __init__(self, track: Track, driver: Driver, n: int, jostle: Jostle | None) -> None:
        super().__init__(driver)
        self._track, self._driver, self._jostle, port = track, driver, jostle, track.port
        self._ids, self.n_begun, self._waiting = np.zeros(port.n_envs, int), 0, list[tuple[Any, ...]]()
        self.envs, self.crashed, self._ages = np.zeros(n, int), np.zeros(n, bool), np.zeros(port.n_envs, int)
        self.returns, self.change = np.zeros((2, n))
        self.traces: list[list[tuple[float, bool]]] = [[] for _ in range(min(n, port.n_envs, _TRACED))]
        self.lowest = np.full((n, len(port.margin_names) or 1), np.inf)
        self._push, self._pushed, self._handed = self._drawn(), *th.zeros(2, port.n_envs, 1, device=port.device)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._ids[envs] = new = self.n_begun + np.arange(envs.sum())
        self.envs[new], self.n_begun, self._ages[envs] = np.flatnonzero(envs), self.n_begun + len(new), 0
        self._pushed[envs] = self._handed[envs] = 0
        return super().starts(envs, values)

    def _drawn(self) -> th.Tensor:
        """Random actions for some entries, and NaN for the others. The box's faces are drawn too."""
        units = self._track.port.units
        drawn = units.uniform(self._track.port.n_envs).float()
        drawn = units.from_unit((1.3 * drawn).clamp(-1, 1)) if units.is_box else drawn
        return th.where(th.rand_like(drawn) < 0.4 + th.rand_like(drawn[:, :1]), drawn, th.nan)

    def act(self, obs: Obs) -> th.Tensor:
        fit, units, device = self._track.fit, self._track.port.units, self._track.port.device
        seen = to_device(obs, fit.level.device)
        self._controls = controls = self._driver.act(obs).to(device)
        others = [fit.act(1, seen).to(controls)] if len(fit.player_spaces) > 1 else []
        if (jostle := self._jostle) is not None and jostle.handovers:
            fallback = fit.act(0, seen)
            doubt = self._track.model.doubt(
                fit.features(seen), fit.encode([fallback, *(one.to(fallback) for one in others)])
            )
            begins = th.rand_like(self._handed) < jostle.handovers + _CURIOSITY * (doubt[:, None] > 1).to(device)
            self._handed = th.where(begins & (self._handed <= 0), jostle.length, self._handed - 1)
            controls = th.where(self._handed > 0, fallback.to(controls), controls)
        # Without a filter, an action that is not finite counts as zero, as in `evaluate`.
        actions = th.cat([controls, *others], 1).nan_to_num(0.0)
        if jostle is not None:
            begins = (th.rand_like(self._pushed) < jostle.pushes) & (self._pushed <= 0)
            self._push = th.where(begins, self._drawn(), self._push)
            self._pushed = th.where(begins, _LONGEST_PUSH ** th.rand_like(self._pushed), self._pushed - 1)
            actions = th.where((self._pushed > 0) & self._push.isfinite(), self._push, actions)
            if units.is_box:
                actions = actions + _TREMOR * units.half_width * th.randn_like(actions)
        self._actions = units.clip(actions)
        return self._actions

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        super().stepped(obs, step, envs)
        track, rows = self._track, np.flatnonzero(envs)
        ids, margins = self._ids[rows], (step.g[:, None] if step.margins is None else step.margins)[rows]
        self._ages[rows] += 1
        if (is_early := (step.dones & ~step.timeouts & (step.g >= 0))[rows]).any():
            if track.early_end is None:
                refuse_early_end(self._ages[rows][is_early][0])
            if track.early_end == "failure":
                self.crashed[ids[is_early]] = True
                blame_nearest_limit(margins, is_early)
        for i in ids[ids < len(self.traces)].tolist():
            self.traces[i].append((float(step.g[i]), bool(self._driver.intervened[i])))
        if not (is_sound := ~step.broken[rows]).any():
            return
        rows, ids, margins = rows[is_sound], ids[is_sound], margins[is_sound]
        self.lowest[ids] = np.minimum(self.lowest[ids], margins)
        self.returns[ids] += task_rewards(track.port.env, step)[rows]
        if self._driver.intervened[rows].any():
            units = track.fit.units(0)
            asked, given = (
                units.to_unit(units.clip(one.to(units.device))) for one in (self._driver.proposals, self._controls)
            )
            gap = (asked - given).square().mean(1) if units.is_box else (asked != given).float().mean(1)
            self.change[ids] += gap.nan_to_num().cpu().numpy()[rows]
        ends = (step.dones & ~step.timeouts | (step.g < 0))[rows]
        tensors = (take_rows(one, rows) for one in (obs, self._actions, step.next_obs))
        self._waiting.append((*tensors, margins, ends, step.lost[rows], ids + track.n_episodes))
        if len(self._waiting) * len(envs) > 50_000:
            self.flush()

    def flush(self) -> None:
        """Move the steps so far into the store."""
        if not self._waiting:
            return
        fit, (obs, actions, next_obs, *columns) = self._track.fit, zip(*self._waiting, strict=True)
        before, after = (map_parts(lambda *rows: th.cat(rows), *one) for one in (obs, next_obs))
        fit.features.seen.update(before)
        margins, *flags = (th.as_tensor(np.concatenate(column)) for column in columns)
        rows = as_rows(fit.features.space, before), th.cat(actions).float(), as_rows(fit.features.space, after)
        batch = *rows, margins, margins[:, :0], *flags
        self._track.model.transitions.add(TransitionBatch(*(column.to(fit.level.device) for column in batch)))
        self._waiting = []
