"""Train a fresh adversary against a frozen controller, and see what success is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from safety_sb3 import backups
from safety_sb3.controller import memory_of, outer_statistics, require_spaces
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.modes import TWO_STAGE_GOALS
from safety_sb3.questions import TrainedPlayer, controls
from safety_sb3.registry import get_mode
from safety_sb3.stepping import game
from safety_sb3.stepping.arena import arena, reseed
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.stepping.ports import open_port
from safety_sb3.verify.contests import Contest
from safety_sb3.verify.report import EvaluationReport, summarize


@dataclass(frozen=True)
class AttackResult:
    """What `best_response_attack` found. A stronger adversary may exist, so the success left is an upper estimate.

    Attributes:
        report: The controller's `EvaluationReport` against the adversary.
        adversary: The trained adversary, as a function from a batch of observations to disturbances, for
            `evaluate` and `FixedDisturbance`.
    """

    report: EvaluationReport
    adversary: Callable[[Any], np.ndarray]

    @property
    def success_rate(self) -> float:
        """The controller's success rate that is left."""
        return self.report.success_rate


def new_attacker(*args: Any, **settings: Any) -> Any:
    """A `ppo_adversary.Adversary`. It is the one learner that a tool needs, so it is imported only then."""
    from safety_sb3.ppo_adversary import Adversary

    return Adversary(*args, **settings)


def best_response_attack(
    controller: Any,
    env: AnyEnv,
    steps: int = 500_000,
    n_episodes: int = 1000,
    seed: int = 0,
    *,
    ctrl_action_dim: int | None = None,
    mode: str | None = None,
    max_ep_steps: int | None = None,
    early_end: str | None = None,
    progress_bar: bool = False,
    **ppo_kwargs: Any,
) -> AttackResult:
    """Train a new disturbance with PPO against a controller that does not change, and evaluate the two.

    Args:
        controller: A learner, a `Controller`, any other object with SB3's `predict`, or a function from a
            batch of NumPy observations to controls in the env's units. It acts deterministically.
        env: A game env of any kind, or its id. Many copies train faster.
        steps: The env steps for which the adversary is trained.
        n_episodes: The episodes of the evaluation.
        seed: Seeds the training; the evaluation's starts are drawn with another.
        ctrl_action_dim: How many leading entries of the action are the control; by default the env's attribute, or
            else the width of the controller's action.
        mode: What the adversary tries to spoil; by default the learner's mode, and otherwise `"safety"`.
        max_ep_steps: Ends the evaluation's episodes earlier than the env would.
        early_end: As in `evaluate`.
        progress_bar: Whether to show the training's progress.
        ppo_kwargs: Keywords of `AbstractPPO` for the adversary.
    """
    require_counts(steps=steps, n_episodes=n_episodes, max_ep_steps=max_ep_steps)
    model = controller.as_controller() if hasattr(controller, "as_controller") else None
    if not (callable(controller) or hasattr(controller, "predict")):
        raise ContractError(f"A {type(controller).__name__} is not a controller. Pass a model or a function.")
    judge = get_mode(mode or (model.mode if model else backups.AVOID))
    with arena(env, n_episodes, model and outer_statistics(model), seed) as batch:
        own_space = getattr(model or getattr(controller, "policy", None), "action_space", None)
        if ctrl_action_dim is None and game.declared_control_dim(batch) is None and own_space is not None:
            ctrl_action_dim = int(np.prod(own_space.shape))
        dim = game.control_dim(batch, ctrl_action_dim)
        controlled, value, memory = game.split(batch.action_space, dim)[0], None, memory_of(model)
        if model is not None:
            require_spaces(model, batch, controlled)
            match = Contest(model, batch)
            control, value = match.control, match.value
        elif hasattr(controller, "predict"):
            control = game.scripted(lambda obs: controller.predict(obs, deterministic=True)[0], controlled)
        else:
            control = game.scripted(controller, controlled)
        # Nothing learns in a two-stage goal. Keeping the controller from a safe arrival spoils it.
        goal = backups.REACH_AVOID if judge.name in TWO_STAGE_GOALS else judge.name
        settings = {"mode": goal, "seed": seed, "normalize_obs": True, **ppo_kwargs}
        attacker = (
            new_attacker(control, dim, batch, memory, **settings)
            .learn(steps, progress_bar=progress_bar)
            .as_controller()
        )
        reseed(batch, seed + 1_000_003)
        act = game.together(control, partial(controls, attacker.for_env(batch)))
        port = open_port(batch, judge, memory)
        episodes = run_episodes(port, act, value, n_episodes, max_ep_steps, early_end=early_end)
        adversary = TrainedPlayer(attacker.snapshot(), controls)
    report = summarize(episodes, 0.95, model.mode if model else judge, port.margin_names)
    return AttackResult(replace(report, early_end=early_end), adversary)
