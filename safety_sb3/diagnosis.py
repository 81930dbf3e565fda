"""What went wrong with a trained model, in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from safety_sb3 import backups
from safety_sb3._observations import Obs, batch_length, parts
from safety_sb3._percent import percent
from safety_sb3._torch import outside_inference_mode
from safety_sb3.controller import Controller, as_controller
from safety_sb3.errors import require_counts
from safety_sb3.learned import RefinedController
from safety_sb3.networks.privileged import without
from safety_sb3.refinement.randomness import misses_of, random_steps
from safety_sb3.registry import get_mode
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.episodes import Watcher, run_episodes
from safety_sb3.stepping.ports import Step
from safety_sb3.verify.contests import Contest, contest
from safety_sb3.verify.evaluation import evaluate
from safety_sb3.verify.report import EvaluationReport, rate

_FALSE_SAFE, _FALSE_UNSAFE = 0.1, 0.3
"""The shares of wrong claims that the lower end of a 95% interval must exceed."""
_STILL_RISING = 0.1
_OUT_OF_RANGE, _SHORTFALL, _FAILS = 0.01, 0.25, 0.01
"""For a filter: the shares of the steps, of the return and of the episodes that are worth a finding."""
_STEPS_PER_EPISODE, _FEWEST_STEPS, _MOST_STEPS = 100, 2000, 20_000
_WIDEST = 2048


@dataclass(frozen=True)
class Finding:
    """One thing that `diagnose` found. Print it for both sentences.

    Attributes:
        kind: `"none safe"`, `"all safe"`, `"no failure"`, `"no arrival"`, `"wrong value"`, `"still improving"` or
            `"random"`. For a filter, `"out of range"`, `"spoils the job"` or `"fails"`.
        text: What was seen.
        remedy: What to try.
    """

    kind: str
    text: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.text} {self.remedy}"


def diagnose(
    model: Any,
    env: AnyEnv,
    n_episodes: int = 200,
    seed: int | None = 0,
    *,
    max_ep_steps: int | None = None,
    nominal: Any = None,
) -> list[Finding]:
    """Look for the usual reasons why a model is of no use, in its training and in fresh episodes.

    It finds gross faults. An empty list is no guarantee: that is what `certify` is for.

    Args:
        model: A learner, a `Controller` or a `TwoStageController`. A Cumulative one gets no finding. Or a filter.
        env: An env of any kind, or its id. On a game, the model's own adversary plays.
        n_episodes: The episodes that its controller plays. For each, a hundred steps are taken at random too, up to
            20,000. With fewer than 20 episodes, it does not look for randomness.
        seed: Seeds the env.
        max_ep_steps: Ends episodes earlier than the env would.
        nominal: For a filter, the controller that drives behind it.

    Returns:
        The findings, the most basic first.
    """
    require_counts(n_episodes=n_episodes, max_ep_steps=max_ep_steps)
    if isinstance(model, SafetyFilter) or nominal is not None:
        # No finding calls anything safe, so only what is known to fail counts.
        ends = getattr(getattr(model, "certificate", None), "early_end", None) or "safe"
        report = evaluate(model, env, n_episodes, seed, max_ep_steps=max_ep_steps, nominal=nominal, early_end=ends)
        return [*_of_filter(report)]
    if not as_controller(model, "diagnose").mode.is_margin:
        return []
    with contest("diagnose", model, env, n_episodes, seed) as match:
        (act,), controller = match.against("auto"), match.controller
        episodes = run_episodes(match.open_port(controller.mode), act, match.value, n_episodes, max_ep_steps)
        findings = [*from_training(model), *_from_episodes(controller, episodes)]
        if not controller.needs_env:
            n_steps = min(n_episodes * _STEPS_PER_EPISODE, _MOST_STEPS)
            findings += [*_all_safe(match, episodes, n_steps), *_randomness(match, n_steps)]
    order = "no failure", "no arrival", "none safe", "all safe", "random", "still improving", "wrong value"
    return sorted(findings, key=lambda finding: order.index(finding.kind))


def _of_filter(report: EvaluationReport) -> Iterator[Finding]:
    if (share := report.interventions["range"]) > _OUT_OF_RANGE:
        yield Finding(
            "out of range",
            f"On {percent(share)} of the steps the driver was where the model knows nothing, and the fallback acted.",
            "Learn where the driver goes: protect does, and so does refine(model, env, nominal=driver).",
        )
    remedy = "Try a lower threshold or kappa, or let protect choose them."
    if report.task_shortfall is not None and report.task_shortfall > _SHORTFALL:
        text = f"While the driver alone was still safe, the filter cost {percent(report.task_shortfall)} of its return."
        yield Finding("spoils the job", text, remedy)
    elif report.task_shortfall is None and min(report.intervention_rate or 0, report.safe_rate_alone or 0) > 0.5:
        text = (
            f"It changed {percent(report.intervention_rate or 0)} of the steps of a driver that is mostly safe alone."
        )
        yield Finding("spoils the job", text, remedy)
    if report.false_safe_interval[0] > _FAILS:
        text = f"{percent(report.false_safe_rate)} of the episodes that began above its threshold failed."
        yield Finding("fails", text, "Raise the threshold until certify proves it, or let protect make the filter.")


def from_training(model: Any) -> Iterator[Finding]:
    """What a learner's own record of its episodes shows."""
    if (record := getattr(model, "_episode_record", None)) is None or not model.learning_mode.is_margin:
        return
    steps, counts, wins = np.reshape(record["curve"], (-1, 3)).T
    # With a target there is still something to learn where nothing can fail.
    if counts.sum() and not record["failures"] and model.learning_mode.arrived is None:
        yield Finding(
            "no failure",
            f"None of the {counts.sum():,} training episodes failed, so nothing showed where the safe set ends.",
            "Check that the reward is a margin, negative on failure, and start nearer to the limits: with_starts.",
        )
    is_refined = isinstance(controller := model.as_controller(), RefinedController)
    fifths = np.floor(5 * steps / max(controller.steps_learned, 1))
    (n, before), (m, last) = ((counts[fifths == i].sum(), wins[fifths == i].sum()) for i in (3, 4))
    # After refine, the controller in use may be another than the one that training left.
    if n and m and not is_refined and last / m - before / n > _STILL_RISING + 1.5 * math.sqrt(1 / n + 1 / m):
        yield Finding(
            "still improving",
            f"The controller was still improving: it won {percent(last / m)} of the episodes in the last fifth of "
            f"training, and {percent(before / n)} in the fifth before.",
            "Train for more steps.",
        )


def _from_episodes(controller: Controller, episodes: np.ndarray) -> Iterator[Finding]:
    called, won, n = controller.mode.certifies(episodes["start_value"]), episodes["won"], len(episodes)
    if controller.mode.arrived is not None and not episodes["arrived"].any():
        yield Finding(
            "no arrival",
            f"The controller reached the target in none of {n:,} episodes.",
            "Check that l_x is 0 or more in the target and rises towards it. Start some episodes near it, or allow "
            "longer ones.",
        )
    if not called.any():
        yield Finding(
            "none safe",
            f"None of {n:,} starts is valued at 0 or more, and the controller wins from {percent(won.mean())} of them.",
            "Train for more steps, or refine the model. If it wins from none, check the margins' signs with check_env, "
            "and start further from failure.",
        )
    false_safe, false_unsafe = rate(~won[called], 0.95), rate(~called[won], 0.95)
    remedy = "Fit it to rollouts with refine, and do not rely on its sign until certify has chosen a threshold."
    if false_safe[1][0] > _FALSE_SAFE:
        text = f"The value disagrees with rollouts: {percent(false_safe[0])} of the starts that it calls safe are lost."
        yield Finding("wrong value", text, remedy)
    elif called.any() and false_unsafe[1][0] > _FALSE_UNSAFE:
        text = f"The value disagrees with rollouts: it calls {percent(false_unsafe[0])} of the won starts unsafe."
        yield Finding("wrong value", text, remedy)


class _Doubts(Watcher):
    """Whether the value calls any state unsafe that it is shown."""

    def __init__(self, match: Contest) -> None:
        super().__init__()
        self._value: Any = match.value
        self._mode, self.has_any = match.controller.mode, False

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        self.has_any = self.has_any or not self._mode.certifies(self._value(obs).cpu().numpy()[envs]).all()


def _all_safe(match: Contest, episodes: np.ndarray, n_steps: int) -> Iterator[Finding]:
    """Starts may all be safe in truth. But then random actions should still lead to a state that is called unsafe."""
    if not match.controller.mode.certifies(episodes["start_value"]).all():
        return
    port, doubts = match.open_port(get_mode(backups.AVOID)), _Doubts(match)

    def act(obs: Obs) -> th.Tensor:
        return port.units.from_unit(port.units.uniform(batch_length(obs)))

    while episodes["won"].all() and not doubts.has_any and port.n_steps * port.n_envs < n_steps:
        run_episodes(port, act, None, port.n_envs, int(episodes["length"].max()), watcher=doubts)
    if not doubts.has_any and (episodes["won"].all() or rate(~episodes["won"], 0.95)[1][0] > _FALSE_SAFE / 2):
        seen = "and so is every state that random actions lead to" if episodes["won"].all() else "though some are lost"
        yield Finding(
            "all safe",
            f"All {len(episodes):,} starts are valued at 0 or more, {seen}.",
            "The value has no edge, so a filter would never step in. Train for more steps, and from wider starts.",
        )


def _randomness(match: Contest, n_steps: int) -> Iterator[Finding]:
    controller = match.controller
    space, has_memory = (
        without(controller.observation_space, controller.traits.critic_only),
        controller.traits.memory is not None,
    )
    is_known = controller.traits.risk is not None or (has_memory and isinstance(controller, RefinedController))
    is_too_wide = any(map(is_image_space, parts(space).values())) or spaces.flatdim(space) > _WIDEST
    if is_known or is_too_wide or n_steps < _FEWEST_STEPS:
        return
    steps = random_steps(match.open_port(get_mode(backups.AVOID)), space, n_steps)
    with outside_inference_mode(), th.enable_grad():
        share = misses_of(steps).share
    if share:
        history = "a longer history" if has_memory else "history="
        yield Finding(
            "random",
            f"The same observation and action lead to different outcomes: {percent(share)} of one entry's change in a "
            "step could not be predicted.",
            f"If a delay, sensor noise or a hidden parameter is the cause, learn with {history}. For what stays "
            "random, say how much to accept with refine(model, env, risk=0.05).",
        )
