"""Train a fresh adversary against a frozen controller, and see what success is left."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from safety_sb3 import backups
from safety_sb3._observations import to_device
from safety_sb3._swap import swapped
from safety_sb3.engine.agents import acting
from safety_sb3.engine.learner import Learner
from safety_sb3.engine.players import Player
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.ppo_base import AbstractPPO
from safety_sb3.registry import get_mode
from safety_sb3.stepping import game
from safety_sb3.stepping.arena import arena, reseed
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv, policy_for
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.stepping.ports import Port, Step, open_port
from safety_sb3.stepping.user_normalizer import standardized
from safety_sb3.verify.evaluation import EvaluationReport, summarize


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


class _Attacker(AbstractPPO):
    """PPO whose one player is the disturbance. It learns the frozen controller's value, and descends it."""

    control: game.Act
    dim: int

    def _setup_model(self) -> None:
        with swapped(self, action_space=game.split_box(self.action_space, self.dim)[1]):
            super()._setup_model()

    def _check_players(self, env: BatchedEnv) -> None:
        """The frozen controller is the game's other player."""

    def _make_players(self) -> list[Player]:
        return [Player("dstb", self.policy, slice(None), -1.0)]

    def _step_envs(self, port: Port, actions: th.Tensor) -> tuple[Step, np.ndarray]:
        joint = game.together(self.control, lambda _: actions)(to_device(self._last_obs, port.device))
        return super()._step_envs(port, joint)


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
    progress_bar: bool = False,
    **ppo_kwargs: Any,
) -> AttackResult:
    """Train a new disturbance with PPO against a controller that does not change, and evaluate the two.

    Args:
        controller: A learner of one or two players, any other object with SB3's `predict`, or a function from a
            batch of NumPy observations to controls in the env's units. It acts deterministically.
        env: A game env of any kind, or its id. Many copies train faster.
        steps: The env steps for which the adversary is trained.
        n_episodes: The episodes of the evaluation.
        seed: Seeds the training; the evaluation's starts are drawn with another.
        ctrl_action_dim: How many leading entries of the action are the control; by default the env's attribute, or
            else the width of the controller's action.
        mode: What the adversary tries to spoil; by default the learner's mode, and otherwise `"safety"`.
        max_ep_steps: Ends the evaluation's episodes earlier than the env would.
        progress_bar: Whether to show the training's progress.
        ppo_kwargs: Keywords of `AbstractPPO` for the adversary.
    """
    require_counts(steps=steps, n_episodes=n_episodes, max_ep_steps=max_ep_steps)
    model = controller if isinstance(controller, Learner) else None
    if not (callable(controller) or hasattr(controller, "predict")):
        raise ContractError(f"A {type(controller).__name__} is no controller. Pass a model or a function.")
    mode = mode or (model.mode if model else backups.AVOID)
    statistics = model._wrapper_statistics() if model else None
    with arena(env, n_episodes, statistics, seed) as batch:
        own_space = getattr(getattr(controller, "policy", None), "action_space", None)
        if ctrl_action_dim is None and game.declared_control_dim(batch) is None and own_space is not None:
            ctrl_action_dim = int(np.prod(own_space.shape))
        dim = game.control_dim(batch, ctrl_action_dim)
        if model is not None:
            model._enter(batch, dim)
            control = model._own_acts(True, batch)[0]
        else:
            function = (
                (lambda obs: controller.predict(obs, deterministic=True)[0])
                if hasattr(controller, "predict")
                else controller
            )
            control = game.scripted(function, game.split_box(batch.action_space, dim)[0])
        settings = {"mode": mode, "seed": seed, "normalize_obs": True, **ppo_kwargs, "_init_setup_model": False}
        attacker = _Attacker(policy_for(batch), batch, **settings)
        attacker.control, attacker.dim = control, dim
        attacker._setup_model()
        attacker.learn(steps, progress_bar=progress_bar).policy.set_training_mode(False)
        reseed(batch, seed + 1_000_003)
        act, value = game.together(control, acting(attacker.policy)), model._certifier() if model else None
        episodes = run_episodes(open_port(batch, get_mode(mode)), act, value, n_episodes, max_ep_steps)

    def adversary(obs: Any) -> np.ndarray:
        return attacker._answer(obs, lambda raw: acting(attacker.policy)(standardized(raw, statistics)))

    return AttackResult(summarize(episodes, 0.95, model._mode if model else get_mode(mode)), adversary)
