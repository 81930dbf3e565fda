"""SAC's gradients for MLP actors and critics."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor

from safety_sb3.engine.players import Player
from safety_sb3.fast.mlp import Mlp, are_fixed, is_plain


def squashed(mean: th.Tensor, log_std: th.Tensor, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """A squashed Gaussian's action for standard normal `noise`, and its log-density, as in SB3."""
    action = th.addcmul(mean, log_std.exp(), noise).tanh()
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - (1 + 1e-6 - action.square()).log()
    return action, log_density.sum(dim=1)


class SquashedGaussian:
    """One player's actor."""

    def __init__(self, actor: Any) -> None:
        self._net = Mlp(list(actor.latent_pi), actor.mu, actor.log_std)

    def draw(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Actions and their log-densities."""
        mean, raw = self._net(features)
        log_std, noise = raw.clamp(LOG_STD_MIN, LOG_STD_MAX), th.randn_like(mean)
        action, log_density = squashed(mean, log_std, noise)
        self._kept = action, log_std, noise, raw == log_std
        return action, log_density

    def backward(self, action_grad: th.Tensor, log_density_grad: th.Tensor) -> None:
        """Set the gradients, given those at the last `draw`'s actions and, one for all, at its log-densities."""
        action, log_std, noise, is_free = self._kept
        slope = 1 - action.square()
        mean_grad = th.addcmul(action_grad, action / (slope + 1e-6), log_density_grad, value=2).mul_(slope)
        self._net.backward(mean_grad, log_std.exp().mul_(noise).mul_(mean_grad).sub_(log_density_grad).mul_(is_free))


class ActorsAndCritics:
    """The networks that a SAC learner trains. It is valid while their parameters stay where they are."""

    def __init__(self, players: list[Player], critic: Any) -> None:
        self.actors = [SquashedGaussian(player.actor) for player in players]
        self._critics = [Mlp(list(net)[:-1], net[-1]) for net in critic.q_networks]

    @staticmethod
    def fits(players: list[Player], critic: Any) -> bool:
        """Whether the networks are SB3's own, and plain."""
        actors = [player.actor for player in players]
        return (
            type(critic) is ContinuousCritic
            and all(type(actor) is Actor and not actor.use_sde for actor in actors)
            and are_fixed(network.features_extractor for network in (*actors, critic))
            and all(is_plain(list(actor.latent_pi), actor.mu, actor.log_std) for actor in actors)
            and all(is_plain(list(net)[:-1], net[-1]) for net in critic.q_networks)
        )

    def q(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """A column for each critic."""
        x = th.cat([features, actions], dim=1)
        return th.cat([critic(x)[0] for critic in self._critics], dim=1)

    def backward(self, q_grad: th.Tensor) -> None:
        """Set the critics' gradients, given those at the last `q`."""
        for critic, grad in zip(self._critics, q_grad.t().contiguous().unsqueeze(2), strict=True):
            critic.backward(grad)

    def input_grad(self, q_grad: th.Tensor) -> th.Tensor:
        """The gradient at the features and actions, side by side, given that at the last `q`."""
        columns = q_grad.t().contiguous().unsqueeze(2)
        first, *others = (critic.input_grad(grad) for critic, grad in zip(self._critics, columns, strict=True))
        return sum(others, first)
