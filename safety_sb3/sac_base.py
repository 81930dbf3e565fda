"""Soft actor-critic on nested targets, for any number of players."""

import math
from typing import Any, Literal

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.sac.policies import Actor
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.engine import defaults
from safety_sb3.engine.batching import AnyEnv, Batch
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import join
from safety_sb3.errors import ContractError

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
        if ctrl_update_period is not None and (ctrl_update_period < 1 or ctrl_update_period % 1):
            raise ContractError(f"ctrl_update_period={ctrl_update_period} is not a count. Pass 1 or more.")
        self.max_alpha: Any = max_alpha
        self.min_alpha, self.ctrl_update_period = min_alpha, ctrl_update_period
        super().__init__(policy, env, *args, **kwargs)

    def _margin_defaults(self, env: Batch, given: dict[str, Any]) -> dict[str, Any]:
        return {
            **defaults.replay(env, most_steps_per_update=64),
            **defaults.common(env, given, 3e-3),
            "tau": 0.05,
            "ent_coef": f"auto_{_COOL}",
            # Longer folds count the crashes of exploration against the controller.
            "n_steps": 1 if self._mode.keeps_pessimism else 3,
        }

    def _setup_model(self) -> None:
        super()._setup_model()
        self.ctrl_update_period = self.ctrl_update_period or (2 if self._mode.is_margin else 1)
        if self.max_alpha == "auto":
            self.max_alpha = _COOL if self.ent_coef == f"auto_{_COOL}" and (self.min_alpha or 0) <= _COOL else None
        if self.log_ent_coef is not None:
            self._first_log_ent_coef = self.log_ent_coef.item()
            self._bound_temperature()

    def _value_heads(self) -> list[nn.Module]:
        return [*self.critic.q_networks, *self.critic_target.q_networks]

    def _q(self, critic: nn.Module, obs: Obs, actions: th.Tensor) -> th.Tensor:
        """The twin critics' verdict, of shape `(n, 1)`."""
        twins = th.cat(critic(obs, actions), dim=1)
        return twins.mean(dim=1, keepdim=True) if self._mode.is_margin else twins.amin(dim=1, keepdim=True)

    def _network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        return self._q(self.critic, obs, actions).flatten()

    def _network_value(self, obs: Obs) -> th.Tensor:
        return self._network_q(obs, self._sample_actions(obs, deterministic=True))

    def _sample_actions(self, obs: Obs, deterministic: bool) -> th.Tensor:
        if deterministic:
            return join([player.actor.get_action_dist_params(obs)[0].tanh() for player in self._players])
        return self._draw(obs)[0]

    def _draw(self, obs: Obs) -> tuple[th.Tensor, th.Tensor]:
        """A reparametrised joint action, and its log-density with each player's share signed, of shape `(n, 1)`."""
        actions, log_probs = zip(*(_draw(player.actor, obs) for player in self._players), strict=True)
        signed = [player.sign * log_prob for player, log_prob in zip(self._players, log_probs, strict=True)]
        return join(list(actions)), sum(signed[1:], signed[0]).unsqueeze(1)

    def _next_value(self, next_obs: Obs) -> th.Tensor:
        if self._mode.is_margin:
            # The value of the controller that gets deployed. An entropy bonus here would move the zero level.
            return self._q(self.critic_target, next_obs, self._sample_actions(next_obs, deterministic=True))
        actions, log_prob = self._draw(next_obs)
        return self._q(self.critic_target, next_obs, actions) - self._temperature() * log_prob

    def _temperature(self) -> th.Tensor:
        return self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.detach().exp()

    def _bound_temperature(self) -> None:
        if self.log_ent_coef is not None and (self.min_alpha or self.max_alpha):
            self.log_ent_coef.data.clamp_(
                *(math.log(bound) if bound else None for bound in (self.min_alpha, self.max_alpha))
            )

    def _on_gamma_jump(self) -> None:
        if self.log_ent_coef is not None and self.ent_coef_optimizer is not None:
            self.log_ent_coef.data.fill_(self._first_log_ent_coef)
            self.ent_coef_optimizer.state.clear()
            self._bound_temperature()

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        self.policy.set_training_mode(True)
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer is not None])
        online: list[th.Tensor] = list(self.critic.parameters())
        target: list[th.Tensor] = list(self.critic_target.parameters())
        figures = {}
        for _ in range(gradient_steps):
            if self.use_sde:
                self.actor.reset_noise()
            batch = self._sample_targets(self.replay_buffer, batch_size)
            figures["critic_loss"] = self._update_critic(batch)
            if self._n_updates % (self.ctrl_update_period or 1) == 0:
                figures["actor_loss"] = self._update_actor(batch.observations)
            if self._n_updates % self.target_update_interval == 0:
                with th.no_grad():
                    th._foreach_lerp_(target, online, self.tau)
                    for copy, original in zip(self.batch_norm_stats_target, self.batch_norm_stats, strict=True):
                        copy.copy_(original)
            self._n_updates += 1
        self._unlogged |= figures | {"ent_coef": self._temperature()}
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _update_critic(self, batch: ReplayBufferSamples) -> th.Tensor:
        errors = th.cat(self.critic(batch.observations, batch.actions), dim=1) - batch.rewards
        return _descend(self.critic.optimizer, errors.square().sum() / (2 * len(errors)))

    def _update_actor(self, obs: Obs) -> th.Tensor:
        actions, log_prob = self._draw(obs)
        loss = (self._temperature() * log_prob - self._q(self.critic, obs, actions)).mean()
        if self.log_ent_coef is not None and self.ent_coef_optimizer is not None:
            self.log_ent_coef.grad = -(log_prob.detach().mean(0) + float(self.target_entropy))
            self.ent_coef_optimizer.step()
            self._bound_temperature()
        return _descend(self.actor.optimizer, loss)


def _descend(optimizer: th.optim.Optimizer, loss: th.Tensor) -> th.Tensor:
    """One step on the optimiser's own parameters; no other gradient is computed."""
    optimizer.zero_grad()
    loss.backward(inputs=[p for group in optimizer.param_groups for p in group["params"] if p.requires_grad])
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
