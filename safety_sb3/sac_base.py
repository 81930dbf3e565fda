"""Soft actor-critic on nested targets, for any number of players."""

import math
from typing import Any, Literal

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.sac.policies import Actor
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.engine.batching import AnyEnv, Batch
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import join
from safety_sb3.engine.temperature import Temperature
from safety_sb3.errors import ContractError, require_counts

__all__ = ["AbstractSAC"]

# Safe controllers are bang-bang. Left to meet SB3's entropy target, the temperature rises until it blunts them.
_COOL = 0.0005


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
        max_alpha: The highest that the learned temperature may go. None or 0 for no bound. `"auto"` is 0.0005 in a
            margin mode with the default `ent_coef`, and otherwise no bound.
        ctrl_update_period: Critic updates for each update of the actor. By default 2, and 1 for Cumulative.
        kwargs: The keywords of SB3's `SAC`, and [those of every learner][safety_sb3.engine.learner.Learner].
    """

    algorithm = "SAC"

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        min_alpha: float | None = None,
        max_alpha: float | Literal["auto"] | None = "auto",
        ctrl_update_period: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= (min_alpha or 0) <= (math.inf if max_alpha == "auto" else max_alpha or math.inf):
            raise ContractError(f"Pass 0 <= min_alpha <= max_alpha, not {min_alpha} and {max_alpha}.")
        require_counts(ctrl_update_period=ctrl_update_period)
        self.max_alpha: Any = max_alpha
        self.min_alpha, self.ctrl_update_period = min_alpha, ctrl_update_period
        super().__init__(policy, env, *args, **kwargs)

    def margin_defaults(self, env: Batch, given: dict[str, Any]) -> dict[str, Any]:
        return super().margin_defaults(env, given) | {"ent_coef": f"auto_{_COOL}"}

    def _setup_model(self) -> None:
        super()._setup_model()
        self.ctrl_update_period = self.ctrl_update_period or (2 if self._mode.is_margin else 1)
        if self.max_alpha == "auto":
            self.max_alpha = _COOL if self.ent_coef == f"auto_{_COOL}" and (self.min_alpha or 0) <= _COOL else None
        self._temperatures = self._make_temperatures()

    def _make_temperatures(self) -> list[Temperature]:
        """One for each player."""
        tensor = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef
        bounds = self.min_alpha, self.max_alpha
        return [Temperature(tensor, self.ent_coef_optimizer, float(self.target_entropy), bounds)]

    def _update_periods(self) -> list[int]:
        """For each player, the critic updates for each of its own."""
        return [self.ctrl_update_period or 1]

    def _set_learning_rates(self) -> None:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer is not None])

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_temperatures"]

    def value_heads(self) -> list[nn.Module]:
        return [*self.critic.q_networks, *self.critic_target.q_networks]

    def _q(self, critic: nn.Module, obs: Obs, actions: th.Tensor) -> th.Tensor:
        """The twin critics' verdict, of shape `(n, 1)`."""
        twins = th.cat(critic(obs, actions), dim=1)
        return twins.mean(dim=1, keepdim=True) if self._mode.is_margin else twins.amin(dim=1, keepdim=True)

    def network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        return self._q(self.critic, obs, actions).flatten()

    def _sample_actions(self, obs: Obs, deterministic: bool) -> th.Tensor:
        if deterministic:
            return join([player.actor.get_action_dist_params(obs)[0].tanh() for player in self._players])
        return join([_draw(player.actor, obs)[0] for player in self._players])

    def next_value(self, next_obs: Obs) -> th.Tensor:
        if self._mode.is_margin:
            # The value of the controller that gets deployed. An entropy bonus here would move the zero level.
            twins = th.cat(self.critic_target(next_obs, self._sample_actions(next_obs, deterministic=True)), dim=1)
            mean = twins.mean(dim=1, keepdim=True)
            if not self._mode.keeps_pessimism:
                return mean
            # min(g, V') turns noise into a steady fall. The higher twin offsets that, but may not change a sign.
            return th.where(twins.amin(dim=1, keepdim=True) >= 0, twins.amax(dim=1, keepdim=True), mean)
        actions, log_probs = zip(*(_draw(player.actor, next_obs) for player in self._players), strict=True)
        value = self._q(self.critic_target, next_obs, join(list(actions)))
        for player, temperature, log_prob in zip(self._players, self._temperatures, log_probs, strict=True):
            value = value - player.sign * temperature() * log_prob.unsqueeze(1)
        return value

    def _on_gamma_jump(self) -> None:
        for temperature in self._temperatures:
            temperature.reset()

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        self.policy.set_training_mode(True)
        self._set_learning_rates()
        online: list[th.Tensor] = list(self.critic.parameters())
        target: list[th.Tensor] = list(self.critic_target.parameters())
        for _ in range(gradient_steps):
            self._reset_noise()
            batch = self.sample_targets(self.replay_buffer, batch_size)
            self._unlogged["critic_loss"] = self._update_critic(batch)
            due = [self._n_updates % period == 0 for period in self._update_periods()]
            if any(due):
                self._unlogged["actor_loss"] = self._update_actors(batch.observations, due)
            if self._n_updates % self.target_update_interval == 0:
                with th.no_grad():
                    th._foreach_lerp_(target, online, self.tau)
                    for copy, original in zip(self.batch_norm_stats_target, self.batch_norm_stats, strict=True):
                        copy.copy_(original)
            self._n_updates += 1
        for player, temperature in zip(self._players, self._temperatures, strict=True):
            self._unlogged["ent_coef" if player.sign > 0 else f"{player.name}_ent_coef"] = temperature()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _update_critic(self, batch: ReplayBufferSamples) -> th.Tensor:
        errors = th.cat(self.critic(batch.observations, batch.actions), dim=1) - batch.rewards
        return _descend([self.critic.optimizer], errors.square().sum() / (2 * len(errors)))

    def _update_actors(self, obs: Obs, due: list[bool]) -> th.Tensor:
        """One step for each player that is due, from a single pass through the critic."""
        actions, entropy_costs, optimizers = [], [], []
        for player, temperature, learns in zip(self._players, self._temperatures, due, strict=True):
            with th.set_grad_enabled(learns):
                action, log_prob = _draw(player.actor, obs)
            # The same action with its gradient reversed, so that a minimiser descends the critic.
            actions.append(action if player.sign > 0 else 2 * action.detach() - action)
            if learns:
                entropy_costs.append(temperature() * log_prob)
                optimizers.append(player.actor.optimizer)
                temperature.learn(log_prob)
        return _descend(optimizers, sum(entropy_costs, -self.network_q(obs, join(actions))).mean())


def _descend(optimizers: list[th.optim.Optimizer], loss: th.Tensor) -> th.Tensor:
    """One step on the optimisers' own parameters; no other gradient is computed."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward(inputs=[p for group in groups for p in group["params"] if p.requires_grad])
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


def _draw(actor: Actor, obs: Obs) -> tuple[th.Tensor, th.Tensor]:
    """`actor.action_log_prob`, without torch's distribution objects, whose argument checks wait for the device."""
    if actor.use_sde:
        return actor.action_log_prob(obs)
    mean, log_std, _ = actor.get_action_dist_params(obs)
    noise = th.randn_like(mean)
    action = th.addcmul(mean, log_std.exp(), noise).tanh()
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - (1 + 1e-6 - action.square()).log()
    return action, log_density.sum(dim=1)
