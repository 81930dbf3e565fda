"""Proximal policy optimisation on nested returns, for any number of players."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.utils import explained_variance, update_learning_rate

from safety_sb3 import kernels
from safety_sb3.engine import defaults
from safety_sb3.engine.on_policy import OnPolicyLearner
from safety_sb3.errors import ContractError
from safety_sb3.gamma_anneal import GammaSchedule, up_to
from safety_sb3.networks.actors import Player
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.ports import Port
from safety_sb3.storage.rollout import ModeRolloutBuffer
from safety_sb3.updates.plain import are_plain
from safety_sb3.updates.ppo import FIGURES, PPOUpdate, gaussian_sampler, plain_heads

_KL = FIGURES.index("approx_kl")


class AbstractPPO(OnPolicyLearner, PPO):
    """SB3's PPO with one value for all players. A subclass names the players.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.
        env: The environment, of any kind.
        args: The further positional arguments of SB3's `PPO`.
        adaptive_lr: Whether the learning rate follows the policy's change instead of a schedule. It starts at
            `learning_rate`, and is reconsidered after each epoch.
        desired_kl: The rate falls when the KL divergence is above twice this, and rises when it is below half.
        lr_bounds: The lowest and the highest adaptive rate.
        adaptive_lr_factor: The factor by which the rate changes.
        value_lambda: λ for the value's targets, so that `gae_lambda` serves the advantages alone. By default
            `gae_lambda` if that is given or the mode is Cumulative, and otherwise near 1.
        prior_coef: The weight of a Gaussian actor's KL divergence from a unit Gaussian on its action box. It keeps the
            actor exploring near the bounds, where clipping would hide its noise. By default 0.06 with a target,
            0.02 without, and 0 for Cumulative. Discrete and gSDE actors have no such term.
        focus_on_boundary: Whether an epoch draws states that are valued near 0 more often than others, in place of
            each once. By default on in a margin mode without a target, where episodes linger deep inside the set.
        kwargs: The keywords of SB3's `PPO`, and [those of every learner][learner-keywords].
    """

    algorithm = "PPO"
    SAVED_STATE: ClassVar[dict[str, str]] = {"adapted_learning_rate": "_adapted_lr"}
    _LATER_KEYWORDS = ("value_lambda", "prior_coef", "focus_on_boundary")
    _AVOID_RATE = 1.2e-3
    """SOAP's rate without a target. min(g, V') turns the noise of a high one into a steady fall."""
    _adapted_lr: float | None = None

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        adaptive_lr: bool = False,
        desired_kl: float = 0.01,
        lr_bounds: tuple[float, float] = (1e-5, 1e-2),
        adaptive_lr_factor: float = 1.5,
        value_lambda: float | None = None,
        prior_coef: float | None = None,
        focus_on_boundary: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if adaptive_lr and not (desired_kl > 0 and 0 < lr_bounds[0] <= lr_bounds[1] and adaptive_lr_factor >= 1):
            raise ContractError(
                f"An adaptive rate needs desired_kl > 0, lr_bounds with 0 < lowest <= highest and adaptive_lr_factor "
                f">= 1, but got {desired_kl}, {lr_bounds} and {adaptive_lr_factor}."
            )
        self.adaptive_lr, self.desired_kl = adaptive_lr, desired_kl
        self.lr_bounds, self.adaptive_lr_factor = lr_bounds, adaptive_lr_factor
        if not (0 <= (value_lambda or 0) <= 1 and (prior_coef or 0) >= 0):
            raise ContractError(
                f"Pass 0 <= value_lambda <= 1 and prior_coef >= 0, not {value_lambda} and {prior_coef}."
            )
        self.value_lambda, self.prior_coef, self.focus_on_boundary = value_lambda, prior_coef, focus_on_boundary
        super().__init__(policy, env, *args, **kwargs)
        self._finds_time_scale &= value_lambda is None

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        settings, is_avoid = super().margin_defaults(env, given), self._mode.keeps_pessimism
        settings["prior_coef"] = 0.02 if is_avoid else 0.06
        if "gae_lambda" not in given:
            # Short returns say which action was better. Long ones show up a loop that never arrives.
            settings |= {"gae_lambda": 0.6, "value_lambda": 0.9 if is_avoid else 1.0}
        settings |= {"focus_on_boundary": is_avoid, "n_epochs": settings["n_epochs"] + (-1 if is_avoid else 1)}
        return defaults.preconditioned(settings, given, self._AVOID_RATE if is_avoid else 1e-2)

    def _can_learn_each_margin(self, given: dict[str, Any]) -> bool:
        hooks = ("train", "collect_rollouts", "value_heads", "network_value")
        return self._is_as_in(AbstractPPO, hooks) and given.get("rollout_buffer_class") is None

    def _default_schedule(self, start: float) -> GammaSchedule | bool:
        # The value is that of a noisy policy, which fails sooner or later. A shorter sight offsets that.
        return up_to(0.999, start, 0.5) if self._mode.keeps_pessimism else super()._default_schedule(start)

    def _start_rollout(self) -> Port:
        self.rollout_buffer.value_lambda = self.value_lambda and self.value_lambda ** (1 / self._time_scale)
        self.rollout_buffer.focus_on_boundary = bool(self.focus_on_boundary)
        return super()._start_rollout()

    def _has_plain_networks(self) -> bool:
        return not self._needs_env and are_plain(self.policy, *(player.actor for player in self._players))

    def _compiled_networks(self) -> Any:
        if type(self.rollout_buffer).get is not ModeRolloutBuffer.get:
            return None
        size = self.batch_size or self.n_steps * self.n_envs
        steps = self._n_updates * -(-self.n_steps * self.n_envs // size)
        return kernels.networks_for("ppo", self.policy, self._players, self._has_plain_networks, steps, size)

    def _sampler(self, n_steps: int) -> Callable[..., tuple[th.Tensor, th.Tensor, th.Tensor]]:
        networks = self._compiled_networks()
        if not (networks or self._has_plain_networks()):
            return super()._sampler(n_steps)
        heads = networks.heads(self._players) if networks else plain_heads(self._players)
        return gaussian_sampler(self._players, heads, n_steps, self.n_envs, self._time_scale)

    def _make_update(self) -> PPOUpdate:
        networks = self._compiled_networks()
        return (networks.update if networks else PPOUpdate)(
            self._players,
            self._entropy_weights(),
            clip=self._scheduled(self.clip_range),
            value_clip=None if self.clip_range_vf is None else self._scheduled(self.clip_range_vf),
            value_weight=self.vf_coef,
            prior_weight=self.prior_coef or 0,
            max_grad_norm=self.max_grad_norm,
            is_plain=bool(networks) or self._has_plain_networks(),
        )

    def _update(self) -> None:
        self.policy.set_training_mode(True)
        self._set_learning_rate()
        update = self._make_update()
        with self.rollout_buffer.unchanged():
            for left in reversed(range(self.n_epochs)):
                figures, finished = self._epoch(update)
                self._n_updates += 1
                if self.adaptive_lr:
                    self._set_learning_rate(kl=th.stack(figures)[:, _KL].mean().item())
                if not finished or not left:
                    self._record(figures)
                    break

    def _epoch(self, update: PPOUpdate) -> tuple[list[th.Tensor], bool]:
        """One pass over the rollout. Returns each minibatch's figures, and False if `target_kl` cut it short."""
        figures = []
        for batch in update.minibatches(self.rollout_buffer, self.batch_size, self.normalize_advantage):
            figures.append(update.differentiate(batch))
            if self.target_kl is not None and figures[-1][_KL] > 1.5 * self.target_kl:
                return figures, False
            update.step()
        return figures, True

    def _entropy_weights(self) -> dict[Player, float]:
        """For each player whose actor learns from this rollout."""
        return dict.fromkeys(self._players, self.ent_coef)

    def _scheduled(self, schedule: Any) -> float:
        return schedule(self._current_progress_remaining)

    def _set_learning_rate(self, kl: float | None = None) -> None:
        if not self.adaptive_lr:
            self._update_learning_rate(self.policy.optimizer)
            return
        rate = self._adapted_lr or self.lr_schedule(1.0)
        if kl is not None and kl > 2 * self.desired_kl:
            rate /= self.adaptive_lr_factor
        elif kl is not None and kl < self.desired_kl / 2:
            rate *= self.adaptive_lr_factor
        self._adapted_lr = min(max(rate, self.lr_bounds[0]), self.lr_bounds[1])
        update_learning_rate(self.policy.optimizer, self._adapted_lr)
        self.logger.record("train/learning_rate", self._adapted_lr)

    def _record(self, figures: list[th.Tensor]) -> None:
        for name, figure in zip(FIGURES, th.stack(figures).mean(0).tolist(), strict=True):
            self.logger.record(f"train/{name}", figure)
        buffer = self.rollout_buffer
        values, returns = (
            th.as_tensor(column).cpu().numpy()[buffer.usable].ravel() for column in (buffer.values, buffer.returns)
        )
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/clip_range", self._scheduled(self.clip_range))
