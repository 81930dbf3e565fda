"""SAC's gradient step (Haarnoja et al., 2018), by autograd, for any number of players."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch as th
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

from safety_sb3._observations import Obs
from safety_sb3._torch import foreach
from safety_sb3.networks.actors import join
from safety_sb3.networks.named_margins import critic_loss, per_margin, soft_minimum
from safety_sb3.updates.plain import feature_reader, parameters_of
from safety_sb3.updates.soft_player import SoftPlayer, squashed_draw


def verdict(twins: Sequence[th.Tensor], averages: bool) -> th.Tensor:
    """The mean or the minimum of the critics' outputs, which have a column for each named margin, or one."""
    stacked = th.stack(tuple(twins), dim=2)
    return stacked.mean(dim=2) if averages else stacked.amin(dim=2)


@dataclass
class SACUpdate:
    """It serves one round of updates. `q` is what the actors climb or descend."""

    policy: Any
    players: list[SoftPlayer]
    q: Callable[[Obs, th.Tensor], th.Tensor]
    averages_twins: bool
    is_plain: bool
    """Plain networks take the output of `features` in place of observations."""

    def __post_init__(self) -> None:
        self.features = feature_reader(self.policy.critic, self.policy) if self.is_plain else None
        self.target_twins: Callable[[Obs], Sequence[th.Tensor]] | None = None

    def fit_critics(self, obs: Obs, actions: th.Tensor, targets: th.Tensor) -> th.Tensor | float:
        """One step towards the targets. Returns the loss."""
        twins = self._twins(obs, actions) if self.is_plain else self.policy.critic(obs, actions)
        loss = th.cat([critic_loss(q, targets) for q in twins]).sum() / len(targets)
        return _descend(loss, [self.policy.critic.optimizer])

    def improve_actors(self, obs: Obs, due: list[SoftPlayer]) -> th.Tensor | float:
        """One step for the actors that are due, and for their temperatures. Returns the loss."""
        actions, entropy_terms = [], []
        for player in self.players:
            with th.set_grad_enabled(player in due):
                action, log_prob = _draw(player.actor, obs) if self.is_plain else player.draw(obs)
            # The same action with its gradient reversed, so that one pass through the critic serves a minimiser too.
            actions.append(action if player.sign > 0 else 2 * action.detach() - action)
            if player in due:
                entropy_terms.append(player.learn_temperature(log_prob) * log_prob)
        joint = join(actions)
        q = per_margin(verdict(self._twins(obs, joint), self.averages_twins)) if self.is_plain else self.q(obs, joint)
        # With a column for each named margin, an actor learns from all that are near the lowest.
        loss = sum(entropy_terms, -(soft_minimum(q) if q.ndim == 2 else q)).mean()
        return _descend(loss, [player.optimizer for player in due])

    @th.no_grad()
    def move_targets(self, tau: float) -> None:
        """Polyak averaging."""
        foreach("lerp_", *self._target_and_online, tau)

    @cached_property
    def _target_and_online(self) -> list[list[th.Tensor]]:
        return [list(critic.parameters()) for critic in (self.policy.critic_target, self.policy.critic)]

    def _twins(self, features: th.Tensor, actions: th.Tensor) -> list[th.Tensor]:
        inputs = th.cat([features, actions], dim=1)
        return [network(inputs) for network in self.policy.critic.q_networks]


def _draw(actor: Any, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    latent = actor.latent_pi(features)
    return squashed_draw(actor.mu(latent), actor.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX))


def _descend(loss: th.Tensor, optimizers: list[th.optim.Optimizer]) -> th.Tensor:
    """Step the optimisers, and compute no gradient but those of their own parameters."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    if trained := [p for optimizer in optimizers for p in parameters_of(optimizer) if p.requires_grad]:
        loss.backward(inputs=trained)
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()
