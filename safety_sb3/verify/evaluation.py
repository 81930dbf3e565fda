"""Play episodes with a controller, and report how often it stays safe, wins, and was wrongly sure to."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3 import backups
from safety_sb3._observations import Obs, flat
from safety_sb3._percent import exact_percent, percent
from safety_sb3.controller import memory_of
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.shield.certificate import trend
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping import game
from safety_sb3.stepping.arena import arena, reseed
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.episodes import Watcher, failed_late, run_episodes
from safety_sb3.stepping.ports import Port, Step, open_port
from safety_sb3.verify import independence
from safety_sb3.verify.binomial import upper_bound
from safety_sb3.verify.contests import contest, with_adversary
from safety_sb3.verify.drivers import Driver

Interval = tuple[float, float]


@dataclass(frozen=True)
class EvaluationReport:
    """What `evaluate` found. Intervals are exact (Clopper-Pearson) and two-sided. Print it for a table.

    Attributes:
        n_episodes: The number of episodes played.
        confidence: The confidence of each interval.
        safe_rate: The share of episodes in which `g` was never negative.
        safe_interval: Its interval.
        success_rate: The share that was won: in reach-avoid, by reaching the target before any failure; otherwise by
            staying safe.
        success_interval: Its interval.
        n_certified: The number of episodes whose start the model valued `>= 0`, or `> 0` in a strict mode; for a
            filter, at or above its threshold. A Cumulative model and a plain function certify none.
        false_safe_rate: The share of those that was not won. 0 if there were none.
        false_safe_interval: Its interval; (0, 1) if there were none.
        lowest_margin: The lowest `g` of all episodes.
        mean_lowest_margin: The mean over episodes of their lowest `g`.
        mean_length: The mean number of steps.
        mean_return: The mean sum of rewards. It ranks Cumulative learners, and says little about margins.
        failures_by_margin: If the env names its margins, how many episodes failed on each, the most frequent first.
            A step that breaks several counts for the lowest.
        n_late_failures: The failures from certified starts that came in the second half of the longest episode. If
            there are any, expect more in a longer run.
        action_change: The mean size of the change in an entry of the control from one step to the next.
        intervention_rate: The share of the steps on which the filter changed the proposal; None without a filter.
        switch_rate: The share of the steps on which it began or ceased to.
    """

    n_episodes: int
    confidence: float
    safe_rate: float
    safe_interval: Interval
    success_rate: float
    success_interval: Interval
    n_certified: int
    false_safe_rate: float
    false_safe_interval: Interval
    lowest_margin: float
    mean_lowest_margin: float
    mean_length: float
    mean_return: float
    failures_by_margin: dict[str, int] = field(default_factory=dict, hash=False)
    n_late_failures: int = 0
    action_change: float | None = None
    intervention_rate: float | None = None
    switch_rate: float | None = None

    def __str__(self) -> str:
        def row(name: str, rate: float, interval: Interval) -> str:
            return f"{name:<14}{percent(rate):>7}  [{percent(interval[0])}, {percent(interval[1])}]"

        limits = [f"{name} ({count})" for name, count in self.failures_by_margin.items()]
        if len(limits) > 6:
            limits[5:] = [f"and {len(limits) - 5} others"]
        false_safe = row("false safe", self.false_safe_rate, self.false_safe_interval)
        return "\n".join(
            [
                f"{self.n_episodes} episodes, {exact_percent(self.confidence)} intervals",
                row("safe", self.safe_rate, self.safe_interval),
                row("success", self.success_rate, self.success_interval),
                f"{false_safe}  of {self.n_certified} starts valued as wins",
                f"{'lowest margin':<14}{self.lowest_margin:7.3g}",
                *([f"{'failed on':<14}{', '.join(limits)}"] if limits else []),
                *([f"{'over time':<14}{trend(self.n_late_failures)}"] if self.n_late_failures else []),
                *self._filter_rows(),
            ]
        )

    def _filter_rows(self) -> list[str]:
        if self.intervention_rate is None or self.switch_rate is None:
            return []
        return [
            f"{'intervened':<14}{percent(self.intervention_rate):>7}  of the steps",
            f"{'switched':<14}{percent(self.switch_rate):>7}  of the steps",
            f"{'action change':<14}{self.action_change:7.3g}  a step",
        ]


def evaluate(
    model: Any,
    env: AnyEnv,
    n_episodes: int = 1000,
    seed: int | None = None,
    *,
    adversary: Any = "auto",
    deterministic: bool = True,
    max_ep_steps: int | None = None,
    confidence: float = 0.95,
    mode: str | None = None,
    nominal: Any = None,
) -> EvaluationReport:
    """Play a controller, or a driver behind a filter, from the env's own starts.

    Each env plays a share of the episodes that is fixed in advance, so short episodes are not favoured. An episode
    counts up to its first failure, its end or `max_ep_steps`: the rates say nothing of what happens later.

    Args:
        model: Any learner, a `Controller` or a `TwoStageController`; a filter; or another controller, such as a
            function from a batch of NumPy observations to controls. A one-player model can be played on a game whose
            control is its action.
        env: An env of any kind, or its id. If the model was trained behind `VecNormalize` or `TensorVecNormalize`,
            those statistics are applied exactly once, whether or not this env has such a wrapper.
        n_episodes: The number of episodes.
        seed: Seeds the env and the policy's noise, to make the result repeatable.
        adversary: On a game, who plays the disturbance. `"none"` or None: zero, or the nearest to it that the box
            allows. `"random"`: uniform at each step. `"learned"`: the model's own. `"worst"`: each one in the model's
            league, of which the lowest result is reported. Also a constant array, another two-player model, or a
            function from a batch of NumPy observations to disturbances in the env's units. `"auto"` is `"learned"`
            for a two-player model, and otherwise `"none"`.
        deterministic: Whether to play the most likely action.
        max_ep_steps: Ends episodes earlier than the env would. An env without a time limit needs it.
        confidence: The confidence of each interval.
        mode: The mode by which episodes are judged; by default the model's own, and Safety for a filter or a function.
        nominal: For a filter, the controller that drives behind it, as in `certify`. The filter's counts go on.
    """
    if n_episodes < 1 or (max_ep_steps is not None and max_ep_steps < 1) or not 0 < confidence < 1:
        raise ContractError(
            "Pass n_episodes >= 1, max_ep_steps >= 1 or None, and 0 < confidence < 1, "
            f"not {n_episodes}, {max_ep_steps} and {confidence}."
        )
    shield = model if isinstance(model, SafetyFilter) else None
    if (shield is None) != (nominal is None):
        raise ContractError(
            "A filter is evaluated with a controller behind it. Pass both, as evaluate(shield, env, nominal=driver)."
        )
    if shield is not None:
        shield.on_trial().require_ready()
    reports, level = [], 0.0 if shield is None else getattr(shield.certificate, "start_level", shield.threshold)
    with _players(model, nominal, env, n_episodes, seed, adversary, deterministic) as players:
        judge = get_mode(mode or (players.valued_in if players.driver is None else backups.AVOID))
        for act in players.acts:
            if seed is not None:
                reseed(players.env, seed)
            port, meter = players.open_port(judge), _Meter(players.driver, players.n_controls)
            episodes = run_episodes(port, act, players.value, n_episodes, max_ep_steps, watcher=meter)
            report = summarize(episodes, confidence, players.valued_in, port.margin_names, level)
            reports.append(replace(report, **meter.figures()))
    _warn_of_dependence(episodes)
    return min(reports, key=lambda report: report.success_rate if judge.is_margin else report.mean_return)


@dataclass(frozen=True)
class _Players:
    env: BatchedEnv
    open_port: Callable[[Mode], Port]
    acts: list[game.Act]
    """The joint policies, one for each adversary."""
    n_controls: int
    driver: Driver | None
    value: game.Act | None = None
    valued_in: Mode = field(default_factory=lambda: get_mode(backups.AVOID))


@contextmanager
def _players(
    model: Any, nominal: Any, env: AnyEnv, n_episodes: int, seed: int | None, adversary: Any, deterministic: bool
) -> Iterator[_Players]:
    shield, model = (None, model) if nominal is None else (model, model.controller)
    if hasattr(model, "as_controller"):
        with contest("evaluate", model, env, n_episodes, seed, deterministic) as match:
            driver = None if shield is None else Driver(nominal, shield, match.env)
            acts, own = match.against(adversary, None if driver is None else driver.act), match.controller
            yield _Players(
                match.env, match.open_port, acts, get_action_dim(own.action_space), driver, match.value, own.mode
            )
    else:
        with arena(env, n_episodes, None, seed) as batch:
            driver = Driver(model, None, batch)
            n_controls = game.declared_control_dim(batch) or get_action_dim(batch.action_space)
            opener = partial(open_port, batch, memory=memory_of(adversary))
            yield _Players(batch, opener, [with_adversary(driver.act, batch, adversary)], n_controls, driver)


class _Meter(Watcher):
    """Measures how the control changes, and what a filter does to it."""

    def __init__(self, driver: Driver | None, n_controls: int) -> None:
        super().__init__(driver)
        self._driver, self._n_controls, self._change, self._n_changes = driver, n_controls, 0.0, 0
        self._last: Any = None

    def follow(self, playing: np.ndarray) -> None:
        super().follow(playing)
        self._goes_on = np.zeros_like(playing)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._goes_on &= ~envs
        return super().starts(envs, values)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        super().stepped(obs, step, envs)
        controls = flat(step.executed_action)[:, : self._n_controls].cpu().numpy()
        if (counted := envs & self._goes_on).any():
            self._change += float(np.abs(controls - self._last)[counted].mean(1).sum())
            self._n_changes += int(counted.sum())
        self._last, self._goes_on = controls, envs.copy()

    def figures(self) -> dict[str, Any]:
        figures, driver = {"action_change": self._change / max(self._n_changes, 1)}, self._driver
        if driver is not None and driver.shield is not None:
            figures["intervention_rate"] = driver.n_interventions / driver.n_steps
            figures["switch_rate"] = driver.n_switches / driver.n_steps
        return figures


def _warn_of_dependence(episodes: np.ndarray) -> None:
    episodes = episodes[np.argsort(episodes["env"], kind="stable")]
    envs = episodes["env"]
    rounds = np.arange(len(envs)) - np.searchsorted(envs, envs)
    for marks, what in ((episodes["start_value"], "starts"), (episodes["total"], "episodes")):
        if cause := independence.repeats(marks, envs, rounds, what):
            warnings.warn(f"The intervals are too narrow. {cause}", stacklevel=3)
            return


def summarize(
    episodes: np.ndarray, confidence: float, valued_in: Mode, margin_names: tuple[str, ...], level: float = 0.0
) -> EvaluationReport:
    """The report on a runner's episode records, whose start values are those of a learner in the mode `valued_in`."""
    certified = valued_in.certifies(episodes["start_value"] - level)
    broken = Counter(margin_names[i] for i in episodes["limit"][~episodes["safe"]] if margin_names)
    return EvaluationReport(
        len(episodes),
        confidence,
        *rate(episodes["safe"], confidence),
        *rate(episodes["won"], confidence),
        int(certified.sum()),
        *rate(~episodes["won"][certified], confidence),
        lowest_margin=float(episodes["lowest"].min()),
        mean_lowest_margin=float(episodes["lowest"].mean()),
        mean_length=float(episodes["length"].mean()),
        mean_return=float(episodes["total"].mean()),
        failures_by_margin=dict(broken.most_common()),
        n_late_failures=int(failed_late(episodes[certified], episodes["length"].max()).sum()),
    )


def rate(hits: np.ndarray, confidence: float) -> tuple[float, Interval]:
    """The share of hits, and its two-sided interval."""
    k, n, tail = int(hits.sum()), len(hits), (1 - confidence) / 2
    return k / max(n, 1), (1 - float(upper_bound(n - k, n, tail)), float(upper_bound(k, n, tail)))
