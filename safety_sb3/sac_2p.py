"""The two-player SAC learners: two actors with their own temperatures, and one critic over the joint action."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import update_learning_rate

from safety_sb3 import backups
from safety_sb3.engine.defaults import LateDecay
from safety_sb3.engine.two_players import TwoPlayers
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.networks.actors import Player
from safety_sb3.policies import TwoPlayerCnnPolicy, TwoPlayerMultiInputPolicy, TwoPlayerSACPolicy
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin
from safety_sb3.sac_base import AbstractSAC
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv

_OPPONENT_STEPS = 100
"""How many steps an env keeps an archived opponent for."""


class AbstractSAC2P(TwoPlayers, AbstractSAC):
    """Two-player SAC in the mode given as `mode=`. The control climbs the critic and the disturbance descends it.

    With a league, a quarter of the envs (a single env: a quarter of the time) meet archived disturbances. The critic's
    target always assumes the current one. `target_entropy` is the control's; the disturbance gets as much per entry.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"`, or `TwoPlayerSACPolicy` or a subclass.
        env: A game env of any kind.
        args: The further positional arguments of SB3's `SAC`.
        dstb_update_period: Critic updates for each update of the disturbance; by default `ctrl_update_period`.
        critic_learning_rate: The critic's learning rate or schedule; by default `learning_rate`.
        ent_coef_lr: That of the control's temperature; by default `learning_rate`.
        dstb_ent_coef_lr: That of the disturbance's temperature; by default the control's.
        lr_schedule: Whether the three networks' rates decay in steps. The model keeps it as `lr_step_decay`.
        lr_period: The env steps between decays, summed over all envs.
        lr_decay: The factor of each decay.
        lr_end: The rate below which they do not decay.
        kwargs: The keywords of `AbstractSAC`, and
            [those of every two-player learner][learner-keywords].
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": TwoPlayerSACPolicy,
        "CnnPolicy": TwoPlayerCnnPolicy,
        "MultiInputPolicy": TwoPlayerMultiInputPolicy,
    }
    SETTING_ATTRIBUTES = AbstractSAC.SETTING_ATTRIBUTES | {"lr_schedule": "lr_step_decay"}
    _opponent_period = -1

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        dstb_update_period: int | None = None,
        critic_learning_rate: float | Schedule | None = None,
        ent_coef_lr: float | Schedule | None = None,
        dstb_ent_coef_lr: float | Schedule | None = None,
        lr_schedule: bool = False,
        lr_period: int = 100_000,
        lr_decay: float = 0.5,
        lr_end: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        require_counts(dstb_update_period=dstb_update_period, lr_period=lr_period)
        if not isinstance(lr_schedule, bool):
            raise ContractError(f"lr_schedule={lr_schedule!r} must be True or False. Pass a schedule as learning_rate.")
        if not (0 < lr_decay <= 1 and lr_end >= 0):
            raise ContractError(f"Pass 0 < lr_decay <= 1 and lr_end >= 0, not {lr_decay} and {lr_end}.")
        if isinstance(policy, type) and not issubclass(policy, TwoPlayerSACPolicy):
            raise ContractError(f"{policy.__name__} has one actor. Pass 'MlpPolicy', or subclass TwoPlayerSACPolicy.")
        self.dstb_update_period, self.critic_learning_rate = dstb_update_period, critic_learning_rate
        self.ent_coef_lr, self.dstb_ent_coef_lr = ent_coef_lr, dstb_ent_coef_lr
        self.lr_step_decay, self.lr_period, self.lr_decay, self.lr_end = lr_schedule, lr_period, lr_decay, lr_end
        super().__init__(policy, env, *args, **kwargs)

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        settings = super().margin_defaults(env, given)
        if self.use_leaderboard:
            # A longer fold would count the mistakes of weaker opponents in the control's favour.
            settings["n_steps"] = 1
        if self.lr_step_decay and isinstance(settings["learning_rate"], LateDecay):
            settings["learning_rate"] = settings["learning_rate"].rate
        return settings

    def _setup_networks(self) -> None:
        if self.target_entropy == "auto":
            self.target_entropy = -float(self.ctrl_action_dim)
        super()._setup_networks()
        self.dstb_actor = self.policy.dstb_actor
        self.dstb_log_ent_coef = self.dstb_ent_coef_optimizer = None
        if self.log_ent_coef is not None:
            self.dstb_log_ent_coef = self.log_ent_coef.detach().clone().requires_grad_()
            self.dstb_ent_coef_optimizer = th.optim.Adam([self.dstb_log_ent_coef], lr=self.lr_schedule(1))

    def _make_policy(self, *args: Any, **kwargs: Any) -> Any:
        return super()._make_policy(*args, **kwargs | {"ctrl_action_dim": self.ctrl_action_dim})

    def actors(self) -> tuple[Any, Any]:
        return self.actor, self.dstb_actor

    def _temperature_of(self, player: Player) -> tuple[th.Tensor, th.optim.Optimizer | None, float]:
        tensor, _, target = control = super()._temperature_of(player)
        if player.sign > 0:
            return control
        own = tensor if self.dstb_log_ent_coef is None else self.dstb_log_ent_coef
        return own, self.dstb_ent_coef_optimizer, target * player.actor.action_space.shape[0] / self.ctrl_action_dim

    def _update_periods(self) -> list[int]:
        (period,) = super()._update_periods()
        return [period, self.dstb_update_period or period]

    def _setup_model(self) -> None:
        super()._setup_model()
        self._apply_rates()

    def _set_learning_rates(self) -> None:
        self._apply_rates()
        self.logger.record("train/learning_rate", self.actor.optimizer.param_groups[0]["lr"])

    def _apply_rates(self) -> None:
        base = self.lr_schedule(self._current_progress_remaining)
        decay = self.lr_decay ** (self._steps_learned // self.lr_period) if self.lr_step_decay else 1.0
        networks = (
            (self.actor, None),
            (self.dstb_actor, self.dstb_learning_rate),
            (self.critic, self.critic_learning_rate),
        )
        for network, own in networks:
            rate = self._rate(own, base)
            update_learning_rate(network.optimizer, max(rate * decay, min(rate, self.lr_end)))
        if self.ent_coef_optimizer is not None and self.dstb_ent_coef_optimizer is not None:
            rate = self._rate(self.ent_coef_lr, base)
            update_learning_rate(self.ent_coef_optimizer, rate)
            update_learning_rate(self.dstb_ent_coef_optimizer, self._rate(self.dstb_ent_coef_lr, rate))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "dstb_actor", "_opponent_period"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        if self.dstb_log_ent_coef is None:
            return state_dicts, variables
        return [*state_dicts, "dstb_ent_coef_optimizer"], [*variables, "dstb_log_ent_coef"]

    def _step_cost(self) -> float:
        updates = self.n_envs if self.gradient_steps < 0 else self.gradient_steps / self.train_freq[0]  # type: ignore[index]
        return 1 + 6 * updates

    def _archived_slices(self) -> list[slice] | None:
        period = self._steps_learned // (self.n_envs * _OPPONENT_STEPS)
        if period == self._opponent_period:
            return None
        self._opponent_period = period
        return [] if self.n_envs == 1 and period % 4 != 3 else [slice(max(1, self.n_envs // 4))]


class SafetySAC2P(AbstractSAC2P):
    """Learns from which states failure can be avoided whatever the disturbance does."""

    mode = backups.AVOID


class ReachAvoidSAC2P(ReachAvoidMixin, AbstractSAC2P):
    """Learns from which states the target can be reached safely whatever the disturbance does."""


class CumulativeSAC2P(AbstractSAC2P):
    """The zero-sum game on an ordinary reward, with SB3's defaults."""

    mode = backups.CUMULATIVE
