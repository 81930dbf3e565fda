"""Soft actor-critic on nested targets, for any number of players."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.sac.policies import Actor
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.engine import defaults
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import Player, join
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.updates.mlp import untracked
from safety_sb3.updates.sac_fast import ActorsAndCritics, log_density
from safety_sb3.updates.stepper import Stepper
from safety_sb3.updates.temperature import Temperature

# Safe controllers are bang-bang. Left to meet SB3's entropy target, the temperature rises until it blunts them.
# With a target it is higher, or the controller settles on circling it.
_AVOID_TEMPERATURE, _REACH_TEMPERATURE = 0.0005, 0.003

Loss = Callable[[], th.Tensor]
"""Written-out gradients need no loss, so only a round's last is computed, for the log."""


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

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        settings = defaults.in_rounds(super().margin_defaults(env, given), given) | {
            "ent_coef": f"auto_{_AVOID_TEMPERATURE if self._mode.keeps_pessimism else _REACH_TEMPERATURE}",
            "tau": 0.15,
        }
        # min(g, V') turns the noise of a high rate into a steady fall.
        return defaults.preconditioned(settings, given, 1.5e-3 if self._mode.keeps_pessimism else 5e-3)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.ctrl_update_period = self.ctrl_update_period or (2 if self._mode.is_margin else 1)
        if self.max_alpha == "auto":
            caps = [
                cap
                for cap in (_AVOID_TEMPERATURE, _REACH_TEMPERATURE)
                if self.ent_coef == f"auto_{cap}" and (self.min_alpha or 0) <= cap
            ]
            self.max_alpha = caps[0] if caps else None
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
        return self._verdict(th.cat(critic(obs, actions), dim=1))

    def _verdict(self, twins: th.Tensor) -> th.Tensor:
        return twins.mean(dim=1, keepdim=True) if self._mode.is_margin else twins.amin(dim=1, keepdim=True)

    def network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        return self._q(self.critic, obs, actions).flatten()

    def _sample_actions(self, obs: Obs, deterministic: bool) -> th.Tensor:
        if deterministic:
            return super()._sample_actions(obs, deterministic)
        return join([_draw(player.actor, obs, with_density=False)[0] for player in self._players])

    def _greedy(self, player: Player, obs: Obs) -> th.Tensor:
        return player.actor.get_action_dist_params(obs)[0].tanh()

    def next_value(self, next_obs: Obs) -> th.Tensor:
        if self._mode.is_margin:
            # The value of the controller that gets deployed. An entropy bonus here would move the zero level.
            twins = th.cat(self.critic_target(next_obs, self._sample_actions(next_obs, deterministic=True)), dim=1)
            mean = twins.mean(dim=1, keepdim=True)
            if not self._mode.keeps_pessimism or self._value_units().edge is not None:
                return mean
            # min(g, V') turns noise into a steady fall. With no edge to stop at, the higher twin offsets that.
            return th.where(twins.amin(dim=1, keepdim=True) >= 0, twins.amax(dim=1, keepdim=True), mean)
        actions, log_probs = zip(*(_draw(player.actor, next_obs) for player in self._players), strict=True)
        value = self._q(self.critic_target, next_obs, join(list(actions)))
        for player, temperature, log_prob in zip(self._players, self._temperatures, log_probs, strict=True):
            value = value - player.sign * temperature() * log_prob.unsqueeze(1)
        return value

    def _on_gamma_jump(self) -> None:
        for temperature in self._temperatures:
            temperature.reset()

    def _by_hand(self) -> ActorsAndCritics | None:
        """The networks with gradients of their own, if they are plain enough."""
        is_plain = type(self).network_q is AbstractSAC.network_q and ActorsAndCritics.fits(self._players, self.policy)
        return ActorsAndCritics(self._players, self.policy) if is_plain else None

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        self._set_learning_rates()
        for temperature in self._temperatures:
            temperature.forget_stepper()
        networks, periods = self._by_hand(), self._update_periods()
        if networks is None:
            self.policy.set_training_mode(True)
        critic, actors = Stepper(self.critic.optimizer), [Stepper(player.actor.optimizer) for player in self._players]
        online: list[th.Tensor] = list(self.critic.parameters())
        target: list[th.Tensor] = list(self.critic_target.parameters())
        losses: dict[str, Loss] = {}
        for obs, actions, targets in self._batches(gradient_steps, batch_size, networks.features if networks else None):
            with nullcontext() if networks is None else untracked():
                losses["critic_loss"] = self._set_critic_gradients(obs, actions, targets, critic, networks)
            critic.step()
            if due := {i: actor for i, actor in enumerate(actors) if self._n_updates % periods[i] == 0}:
                with nullcontext() if networks is None else untracked():
                    losses["actor_loss"] = self._set_actor_gradients(obs, due, networks)
                for actor in due.values():
                    actor.step()
            if self._n_updates % self.target_update_interval == 0:
                with untracked():
                    th._foreach_lerp_(target, online, self.tau)
                    for copy, original in zip(self.batch_norm_stats_target, self.batch_norm_stats, strict=True):
                        copy.copy_(original)
            self._n_updates += 1
        self._unlogged |= {name: loss().detach() for name, loss in losses.items()}
        for player, temperature in zip(self._players, self._temperatures, strict=True):
            self._unlogged["ent_coef" if player.sign > 0 else f"{player.name}_ent_coef"] = temperature()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _set_critic_gradients(
        self, obs: Obs, actions: th.Tensor, targets: th.Tensor, stepper: Stepper, networks: ActorsAndCritics | None
    ) -> Loss:
        errors = [q - targets for q in (self.critic if networks is None else networks.q)(obs, actions)]

        def loss() -> th.Tensor:
            return th.cat(errors).square().sum() / (2 * len(targets))

        if networks is None:
            _differentiate(loss(), [stepper])
        else:
            networks.backward([error / targets.shape[0] for error in errors])
        return loss

    def _set_actor_gradients(self, obs: Obs, due: dict[int, Stepper], networks: ActorsAndCritics | None) -> Loss:
        """For the players that are due, from a single pass through the critic. Their temperatures learn too."""
        actions, entropies = [], {}
        for i, (player, temperature) in enumerate(zip(self._players, self._temperatures, strict=True)):
            if networks is None:
                with th.set_grad_enabled(i in due):
                    action, log_prob = _draw(player.actor, obs)
                # The same action with its gradient reversed, so that a minimiser descends the critic.
                action = action if player.sign > 0 else 2 * action.detach() - action
            else:
                action, log_prob = networks.actors[i].draw(obs)
            actions.append(action)
            if i in due:
                entropies[i] = temperature(), log_prob
                temperature.learn(log_prob)
        joint = join(actions)
        twins = [self.network_q(obs, joint)[:, None]] if networks is None else networks.q(obs, joint)

        def loss() -> th.Tensor:
            costs = [weight * log_prob for weight, log_prob in entropies.values()]
            return sum(costs, -self._verdict(th.cat(twins, dim=1)).flatten()).mean()

        if networks is None:
            _differentiate(loss(), list(due.values()))
            return loss
        n, width = joint.shape
        if self._mode.is_margin:
            q_grads = [th.full_like(twins[0], -1 / (n * len(twins)))] * len(twins)
        else:
            lowest = th.stack(twins).argmin(dim=0)
            q_grads = [(lowest == i) / -n for i in range(len(twins))]
        grad = networks.input_grad(q_grads)[:, -width:]
        for i, (weight, _) in entropies.items():
            own = grad[:, self._players[i].columns]
            networks.actors[i].backward(own if self._players[i].sign > 0 else -own, weight / n)
        return loss


def _differentiate(loss: th.Tensor, steppers: list[Stepper]) -> None:
    """Set the gradients of the steppers' own parameters, and compute no other."""
    for stepper in steppers:
        stepper.forget_gradients()
    if trained := [p for stepper in steppers for p in stepper.parameters if p.requires_grad]:
        loss.backward(inputs=trained)


def _draw(actor: Actor, obs: Obs, with_density: bool = True) -> tuple[th.Tensor, Any]:
    """`actor.action_log_prob`, without torch's distribution objects, whose argument checks wait for the device."""
    if actor.use_sde:
        return actor.action_log_prob(obs)
    mean, log_std, _ = actor.get_action_dist_params(obs)
    noise = th.randn_like(mean)
    action = th.addcmul(mean, log_std.exp(), noise).tanh()
    return action, log_density(noise, log_std, action) if with_density else None
