"""SAC's gradients for MLP actors and critics."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor

from safety_sb3.engine.players import Player
from safety_sb3.updates.mlp import Mlp, are_fixed, feature_reader, is_plain, is_untouched

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


def log_density(noise: th.Tensor, log_std: th.Tensor, action: th.Tensor) -> th.Tensor:
    """Of the squashed Gaussian's `action` that standard normal `noise` gave, as in SB3."""
    squashing = (1 + 1e-6 - action.square()).log()
    return -(th.addcmul(log_std, noise, noise, value=0.5) + squashing).sum(dim=1) - _LOG_ROOT_TAU * noise.shape[1]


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


class ActorsAndCritics:
    """The networks that a SAC learner trains. It is valid while their parameters stay where they are."""

    def __init__(self, players: list[Player], policy: Any) -> None:
        critic, self.features = policy.critic, feature_reader(policy.critic, policy)
        self.actors = [SquashedGaussian(player.actor) for player in players]
        self._critics = [Mlp(list(net)[:-1], net[-1]) for net in critic.q_networks]

    @staticmethod
    def fits(players: list[Player], policy: Any) -> bool:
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

    def q(self, features: th.Tensor, actions: th.Tensor) -> list[th.Tensor]:
        """A column for each critic."""
        x = th.cat([features, actions], dim=1)
        return [critic(x)[0] for critic in self._critics]

    def backward(self, q_grads: list[th.Tensor]) -> None:
        """Set the critics' gradients, given those at the last `q`."""
        for critic, grad in zip(self._critics, q_grads, strict=True):
            critic.backward(grad)

    def input_grad(self, q_grads: list[th.Tensor]) -> th.Tensor:
        """The gradient at the features and actions, side by side, given those at the last `q`."""
        first, *others = (critic.input_grad(grad) for critic, grad in zip(self._critics, q_grads, strict=True))
        return sum(others, first)
