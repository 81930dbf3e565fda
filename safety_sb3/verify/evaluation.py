"""Play episodes with a controller, and report how often it stays safe, wins, and was wrongly sure to."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3 import backups
from safety_sb3._observations import Obs, flat
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.shield.provenance import describe_player
from safety_sb3.stepping import game
from safety_sb3.stepping.arena import arena, derived_seed, reseed
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.episodes import Watcher, run_episodes
from safety_sb3.stepping.ports import Port, Step
from safety_sb3.stepping.task_rewards import task_rewards
from safety_sb3.verify import independence
from safety_sb3.verify.contests import BareContest, contest
from safety_sb3.verify.drivers import Driver
from safety_sb3.verify.report import EvaluationReport, summarize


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
    early_end: str | None = None,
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
        nominal: For a filter, the controller that drives behind it, as in `certify`. It also plays alone, on the
            same starts. The filter's counts go on.
        early_end: What it means when the env ends an episode with `g >= 0`, before its time limit and outside any
            target: `"safe"` or `"failure"`; by default what a filter's certificate says. With neither, it refuses such
            an episode. In reach-avoid that is lost anyway, and counts as a failure.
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
        early_end = early_end or getattr(shield.certificate, "early_end", None)
        # The driver alone must meet the same starts.
        seed = int(np.random.randint(2**30)) if seed is None else seed
    reports, level = [], 0.0 if shield is None else shield.start_level
    with _players(model, nominal, env, n_episodes, seed, adversary, deterministic) as players:
        judge = get_mode(mode or (players.valued_in if players.driver is None else backups.AVOID))

        against = describe_player(adversary) if players.n_controls < get_action_dim(players.env.action_space) else None
        if against == "auto":
            against = "learned" if players.has_own_adversary else "none"

        def new_round(played: int) -> Obs:
            reseed(port.env, (seed or 0) + played, globally=derived_seed(seed or 0, played))
            return port.reset()

        def play(act: game.Act, meter: _Meter) -> np.ndarray:
            if seed is not None:
                reseed(players.env, seed)
            rounds = None if shield is None else new_round
            return run_episodes(port, act, players.value, n_episodes, max_ep_steps, rounds, meter, early_end)

        for act, act_alone in zip_longest(players.acts, players.acts_alone):
            port, alone, safe_alone = players.open_port(judge), None, None
            if act_alone is not None:
                alone = _Meter(port, players.driver_alone, players.n_controls, n_episodes)
                safe_alone = float(play(act_alone, alone)["safe"].mean())
            episodes = play(act, meter := _Meter(port, players.driver, players.n_controls, n_episodes, alone))
            report = summarize(episodes, confidence, players.valued_in, port.margin_names, level or 0.0)
            report = replace(report, adversary=against, safe_rate_alone=safe_alone, early_end=early_end)
            reports.append(replace(report, **meter.figures()))
    worst = min(reports, key=lambda report: report.success_rate if judge.is_margin else report.mean_return)
    if cause := _dependence(episodes):
        warnings.warn(f"The rates have no intervals. {cause}", stacklevel=2)
        return replace(worst, safe_interval=(0.0, 1.0), success_interval=(0.0, 1.0), false_safe_interval=(0.0, 1.0))
    return worst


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
    has_own_adversary: bool = False
    driver_alone: Driver | None = None
    acts_alone: Sequence[game.Act] = ()


@contextmanager
def _players(
    model: Any, nominal: Any, env: AnyEnv, n_episodes: int, seed: int | None, adversary: Any, deterministic: bool
) -> Iterator[_Players]:
    shield, model = (None, model) if nominal is None else (model, model.controller)
    if hasattr(model, "as_controller"):
        with contest("evaluate", model, env, n_episodes, seed, deterministic) as match:
            driver = None if shield is None else Driver(nominal, shield, match.env)
            acts, own = match.against(adversary, None if driver is None else driver.act), match.controller
            players = _Players(
                match.env, match.open_port, acts, get_action_dim(own.action_space), driver, match.value, own.mode
            )
            players = replace(players, has_own_adversary=own.disturbance_space is not None)
            if shield is not None and not (isinstance(nominal, str) and nominal == "hostile"):
                (alone := Driver(nominal, shield, match.env)).shield = None
                # Behind the filter an action that is not finite is replaced. Alone it counts as zero.
                acts = match.against(adversary, lambda obs: alone.act(obs).nan_to_num(0.0))
                players = replace(players, driver_alone=alone, acts_alone=acts)
            yield players
    else:
        with arena(env, n_episodes, None, seed) as batch:
            driver, bare = Driver(model, None, batch), BareContest(batch)
            n_controls = game.declared_control_dim(batch) or get_action_dim(batch.action_space)
            yield _Players(batch, bare.open_port, bare.against(adversary, driver.act), n_controls, driver)


class _Meter(Watcher):
    """Measures the task's return, how the control changes, and what a filter does to it, beside `alone`."""

    def __init__(
        self, port: Port, driver: Driver | None, n_controls: int, n: int, alone: "_Meter | None" = None
    ) -> None:
        super().__init__(driver)
        self._port, self._driver, self._n_controls, self._alone = port, driver, n_controls, alone
        self._last: Any = None
        self._change, self._n_changes, self._n_begun = 0.0, 0, 0
        self._ids, self._causes = np.zeros(port.n_envs, int), self._counted()
        self.returns, self._shared_returns, self._lengths = np.zeros((3, n))
        self.failed_at = np.full(n, np.inf)

    def _counted(self) -> dict[str, int]:
        return {} if self._driver is None or self._driver.shield is None else self._driver.shield.counts.by_cause()

    def follow(self, playing: np.ndarray) -> None:
        super().follow(playing)
        self._goes_on = np.zeros_like(playing)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._goes_on &= ~envs
        self._ids[envs] = self._n_begun + np.arange(envs.sum())
        self._n_begun += int(envs.sum())
        return super().starts(envs, values)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        super().stepped(obs, step, envs)
        controls = flat(step.executed_action)[:, : self._n_controls].cpu().numpy()
        if (counted := envs & self._goes_on).any():
            self._change += float(np.abs(controls - self._last)[counted].mean(1).sum())
            self._n_changes += int(counted.sum())
        self._last, self._goes_on = controls, envs.copy()
        ids, failed = self._ids[envs], self._port.mode.failed(step.g)
        kept = task_rewards(self._port.env, step)
        rewards = (kept if self._port.mode.is_margin else np.where(np.isnan(kept), step.g, kept))[envs]
        self.returns[ids] += rewards
        self._lengths[ids] += 1
        self.failed_at[ids] = np.where(failed[envs], self._lengths[ids], np.inf)
        if self._alone is not None:
            self._shared_returns[ids] += rewards * (self._lengths[ids] <= self._alone.failed_at[ids])

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"action_change": self._change / max(self._n_changes, 1)}
        driver, alone = self._driver, self._alone
        if has_task := np.isfinite(self.returns).all():
            figures["task_return"] = float(self.returns.mean())
        if alone is not None and has_task:
            figures["task_return_alone"], size = float(alone.returns.mean()), np.abs(alone.returns).mean()
            figures["task_shortfall"] = float((alone.returns - self._shared_returns).mean() / size) if size else 0.0
        if driver is not None and driver.shield is not None:
            figures["intervention_rate"] = driver.n_interventions / driver.n_steps
            figures["switch_rate"] = driver.n_switches / driver.n_steps
            counts = {cause: count - self._causes[cause] for cause, count in self._counted().items()}
            figures["interventions"] = {cause: count / int(self._lengths.sum()) for cause, count in counts.items()}
        return figures


def _dependence(episodes: np.ndarray) -> str | None:
    episodes = episodes[np.argsort(episodes["env"], kind="stable")]
    envs = episodes["env"]
    rounds = np.arange(len(envs)) - np.searchsorted(envs, envs)
    marks = {"starts": episodes["start_value"], "episodes": episodes["total"]}
    return next(filter(None, (independence.repeats(one, envs, rounds, what) for what, one in marks.items())), None)
