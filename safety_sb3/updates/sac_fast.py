"""SAC's gradients for MLP actors and critics."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor

from safety_sb3.networks.actors import Player, join
from safety_sb3.networks.named_margins import critic_gradient, weights_in_minimum
from safety_sb3.updates.mlp import Mlp, are_fixed, feature_reader, is_plain, is_untouched, untracked
from safety_sb3.updates.sac import Loss, SACUpdate, verdict
from safety_sb3.updates.soft_player import SoftPlayer, log_density


class SquashedGaussian:
    """One player's actor."""

    def __init__(self, actor: Any) -> None:
        self._net = Mlp(list(actor.latent_pi), actor.mu, actor.log_std)

    def draw(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Actions and their log-densities."""
        mean, raw = self._net(features)
        log_std, noise = raw.clamp(LOG_STD_MIN, LOG_STD_MAX), th.randn_like(mean)
        deviation = log_std.exp().mul_(noise)
        action = mean.add_(deviation).tanh_()
        self._kept = action, deviation, raw == log_std
        return action, log_density(noise, log_std, action)

    def backward(self, action_grad: th.Tensor, log_density_grad: th.Tensor) -> None:
        """Set the gradients, given those at the last `draw`'s actions and, one for all, at its log-densities."""
        action, deviation, is_free = self._kept
        slope = 1 - action.square()
        mean_grad = th.addcmul(action_grad, action / (slope + 1e-6), log_density_grad, value=2).mul_(slope)
        self._net.backward(mean_grad, deviation.mul_(mean_grad).sub_(log_density_grad).mul_(is_free))


class FastSACUpdate(SACUpdate):
    """The same step with its gradients written out. It takes the output of `features` in place of observations."""

    def _prepare(self) -> None:
        super()._prepare()
        critic, self.features = self.policy.critic, feature_reader(self.policy.critic, self.policy)
        self._actors = {player: SquashedGaussian(player.actor) for player in self.players}
        self._critics = [Mlp(list(net)[:-1], net[-1]) for net in critic.q_networks]

    @staticmethod
    def fits(players: Sequence[Player], policy: Any) -> bool:
        """Whether the networks are SB3's own, and plain."""
        actors, critic = [player.actor for player in players], policy.critic
        nets: list[Any] = list(getattr(critic, "q_networks", ()))
        return (
            type(critic) is ContinuousCritic
            and is_untouched(policy)
            and all(type(actor) is Actor and not actor.use_sde for actor in actors)
            and are_fixed(network.features_extractor for network in (*actors, critic))
            and all(is_plain(list(actor.latent_pi), actor.mu, actor.log_std) for actor in actors)
            and all(is_plain(list(net)[:-1], net[-1]) for net in nets)
        )

    def _twins(self, features: th.Tensor, actions: th.Tensor) -> list[th.Tensor]:
        x = th.cat([features, actions], dim=1)
        return [critic(x)[0] for critic in self._critics]

    def _differentiate_critic(self, obs: th.Tensor, actions: th.Tensor, targets: th.Tensor) -> Loss:
        with untracked():
            twins = self._twins(obs, actions)
            for critic, q in zip(self._critics, twins, strict=True):
                critic.backward(critic_gradient(q, targets) / len(targets))
        return partial(self._critic_loss, twins, targets)

    def _differentiate_actors(self, obs: th.Tensor, due: list[SoftPlayer]) -> Loss:
        with untracked():
            draws = {player: actor.draw(obs) for player, actor in self._actors.items()}
            entropies = [(player.learn_temperature(draws[player][1]), draws[player][1]) for player in due]
            twins = self._twins(obs, joint := join([action for action, _ in draws.values()]))
            n, width = joint.shape
            if twins[0].shape[1] > 1:
                q_grads = [weights_in_minimum(verdict(twins, averages=True)) / -(n * len(twins))] * len(twins)
            elif self.averages_twins:
                q_grads = [th.full_like(twins[0], -1 / (n * len(twins)))] * len(twins)
            else:
                lowest = th.stack(twins).argmin(dim=0)
                q_grads = [(lowest == i) / -n for i in range(len(twins))]
            first, *others = (critic.input_grad(grad) for critic, grad in zip(self._critics, q_grads, strict=True))
            grad = sum(others, first)[:, -width:]
            for player, (temperature, _) in zip(due, entropies, strict=True):
                own = grad[:, player.columns]
                self._actors[player].backward(own if player.sign > 0 else -own, temperature / n)
        return lambda: self._actor_loss(verdict(twins, self.averages_twins).squeeze(1), entropies)
