"""Soft actor-critic on nested targets, for any number of players."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch as th
from stable_baselines3 import SAC
from torch import nn

from safety_sb3 import kernels
from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3.engine import defaults
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.networks.actors import Player, join
from safety_sb3.networks.named_margins import per_margin
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.updates.plain import are_plain
from safety_sb3.updates.sac import SACUpdate, verdict
from safety_sb3.updates.soft_player import SoftPlayer

# Safe controllers are bang-bang. Left to meet SB3's entropy target, the temperature rises until it blunts them.
# With a target it is higher, or the controller settles on circling it.
_AVOID_TEMPERATURE, _REACH_TEMPERATURE = 0.0005, 0.003


class AbstractSAC(OffPolicyLearner, SAC):
    """SB3's SAC with one critic for all players. A subclass names the players.

    In a margin mode, entropy enters the actor's loss but never the critic's target, and the twin critics are
    averaged, since the bias of their minimum compounds as γ nears 1. Cumulative keeps SB3's soft target and minimum.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.
        env: The environment, of any kind, with Box actions.
        args: The further positional arguments of SB3's `SAC`.
        min_alpha: The lowest that the learned temperature may go. None or 0 for no bound. In a margin mode,
            temperatures are relative to the margin scale.
        max_alpha: The highest that the learned temperature may go. None or 0 for no bound. `"auto"` is 0.0005, or
            0.003 with a target, in a margin mode with the default `ent_coef`, and otherwise no bound.
        ctrl_update_period: Critic updates for each update of the actor. By default 2, and 1 for Cumulative.
        final_target_entropy: The control's target entropy moves to this in the course of training. A policy can then
            explore at first, and be precise in the end.
        kwargs: The keywords of SB3's `SAC`, and [those of every learner][learner-keywords].
    """

    algorithm = "SAC"
    _players: list[SoftPlayer]  # type: ignore[assignment]
    _target_twins: Callable[[Obs], Sequence[th.Tensor]] | None = None
    """During a round of updates, any shortcut that it has to the target critics' values of the mean actions."""

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        min_alpha: float | None = None,
        max_alpha: float | Literal["auto"] | None = "auto",
        ctrl_update_period: int | None = None,
        final_target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= (min_alpha or 0) <= (math.inf if max_alpha == "auto" else max_alpha or math.inf):
            raise ContractError(f"Pass 0 <= min_alpha <= max_alpha, not {min_alpha} and {max_alpha}.")
        require_counts(ctrl_update_period=ctrl_update_period)
        self.max_alpha: Any = max_alpha
        self.final_target_entropy = final_target_entropy
        self.min_alpha, self.ctrl_update_period = min_alpha, ctrl_update_period
        super().__init__(policy, env, *args, **kwargs)

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        settings = defaults.in_rounds(super().margin_defaults(env, given), given) | {
            "ent_coef": f"auto_{_AVOID_TEMPERATURE if self._mode.keeps_pessimism else _REACH_TEMPERATURE}",
            "tau": 0.15,
        }
        # min(g, V') turns the noise of a high rate into a steady fall.
        return defaults.preconditioned(settings, given, 1.5e-3 if self._mode.keeps_pessimism else 5e-3)

    def _can_learn_each_margin(self, given: dict[str, Any]) -> bool:
        hooks = ("train", "value_heads", "network_value", "network_q", "next_value", "sample_targets")
        return self._is_as_in(AbstractSAC, hooks) and given.get("replay_buffer_class") is None

    def _setup_model(self) -> None:
        self.ctrl_update_period = self.ctrl_update_period or (2 if self._configured_mode().is_margin else 1)
        if self.max_alpha == "auto":
            cap = {f"auto_{one}": one for one in (_AVOID_TEMPERATURE, _REACH_TEMPERATURE)}.get(str(self.ent_coef))
            self.max_alpha = cap if cap and (self.min_alpha or 0) <= cap else None
        super()._setup_model()
        self._players = [self._with_temperature(player) for player in self._players]

    def _with_temperature(self, player: Player) -> SoftPlayer:
        own = player.name, player.actor, player.columns, player.sign
        return SoftPlayer(*own, *self._temperature_of(player), bounds=(self.min_alpha, self.max_alpha))

    def _temperature_of(self, player: Player) -> tuple[th.Tensor, th.optim.Optimizer | None, float]:
        """Its tensor, its optimiser and its target entropy, which checkpoints keep under SB3's names."""
        tensor = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef
        return tensor, self.ent_coef_optimizer, float(self.target_entropy)

    def _update_periods(self) -> list[int]:
        """For each player, the critic updates for each of its own."""
        return [self.ctrl_update_period or 1]

    def _set_learning_rates(self) -> None:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer is not None])

    def value_heads(self) -> list[nn.Module]:
        return [*self.critic.q_networks, *self.critic_target.q_networks]

    def network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        return per_margin(verdict(self.critic(obs, actions), self._mode.is_margin))

    def next_value(self, next_obs: Obs) -> th.Tensor:
        if self._mode.is_margin:
            # The value of the controller that gets deployed. An entropy bonus here would move the zero level.
            if self._target_twins is not None:
                twins = self._target_twins(next_obs)
            else:
                twins = self.critic_target(next_obs, self._sample_actions(next_obs, deterministic=True))
            mean = verdict(twins, averages=True)
            if not self._mode.keeps_pessimism or self._value_units().edge is not None:
                return mean
            # min(g, V') turns noise into a steady fall. With no edge to stop at, the higher twin offsets that.
            return th.where(verdict(twins, averages=False) >= 0, th.stack(tuple(twins)).amax(dim=0), mean)
        actions, log_probs = zip(*(player.draw(next_obs) for player in self._players), strict=True)
        value = verdict(self.critic_target(next_obs, join(list(actions))), averages=False)
        for player, log_prob in zip(self._players, log_probs, strict=True):
            value = value - player.sign * player.temperature * log_prob.unsqueeze(1)
        return value

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_target_twins"]

    def _on_gamma_jump(self) -> None:
        for player in self._players:
            player.reset_temperature()

    def _has_plain_networks(self) -> bool:
        networks = self.critic, self.critic_target, *(player.actor for player in self._players)
        return type(self).network_q is AbstractSAC.network_q and are_plain(self.policy, *networks)

    def _compiled_networks(self) -> Any:
        fits, steps = self._has_plain_networks, self._n_updates
        return kernels.networks_for("sac", self.policy, self._players, fits, steps, self.batch_size)

    def _explorer(self) -> Callable[[Obs], th.Tensor]:
        networks = self._compiled_networks()
        return networks.explorer(self.policy) if networks else super()._explorer()

    def _make_update(self) -> SACUpdate:
        arguments = self.policy, self._players, self.network_q, self._mode.is_margin
        if networks := self._compiled_networks():
            return networks.update(*arguments)
        if not (is_plain := self._has_plain_networks()):
            self.policy.set_training_mode(True)
        return SACUpdate(*arguments, is_plain)

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        self._set_learning_rates()
        if (final := self.final_target_entropy) is not None:
            first = float(self.target_entropy)
            self._players[0].target_entropy = final + (first - final) * self._current_progress_remaining
        with swapped(self, _target_twins=(update := self._make_update()).target_twins):
            self._take_steps(update, gradient_steps, batch_size)

    def _take_steps(self, update: SACUpdate, gradient_steps: int, batch_size: int) -> None:
        periods, losses = dict(zip(self._players, self._update_periods(), strict=True)), {}
        for obs, actions, targets in self._batches(gradient_steps, batch_size, update.features):
            losses["critic_loss"] = update.fit_critics(obs, actions, targets)
            if due := [player for player, period in periods.items() if self._n_updates % period == 0]:
                losses["actor_loss"] = update.improve_actors(obs, due)
            if self._n_updates % self.target_update_interval == 0:
                update.move_targets(self.tau)
                for copy, original in zip(self.batch_norm_stats_target, self.batch_norm_stats, strict=True):
                    copy.data.copy_(original)
            self._n_updates += 1
        self._unlogged |= {name: th.as_tensor(loss) for name, loss in losses.items()}
        for player in self._players:
            self._unlogged["ent_coef" if player.sign > 0 else f"{player.name}_ent_coef"] = player.temperature
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
