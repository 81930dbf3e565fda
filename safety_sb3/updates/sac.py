"""SAC's gradient step (Haarnoja et al., 2018), by autograd, for any number of players."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch as th

from safety_sb3._observations import Obs
from safety_sb3._torch import foreach
from safety_sb3.networks.actors import join
from safety_sb3.networks.named_margins import critic_loss, soft_minimum
from safety_sb3.updates.mlp import untracked
from safety_sb3.updates.soft_player import SoftPlayer
from safety_sb3.updates.stepper import Stepper

Loss = Callable[[], th.Tensor]
"""Written-out gradients need no loss, so only a round's last is computed, for the log."""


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

    def __post_init__(self) -> None:
        self.features: Callable[[Obs], th.Tensor] | None = None
        self.target_twins: Callable[[Obs], Sequence[th.Tensor]] | None = None
        self.losses: dict[str, Loss] = {}
        self._prepare()

    def _prepare(self) -> None:
        self._critic = Stepper(self.policy.critic.optimizer)
        self._online, self._target = list(self.policy.critic.parameters()), list(self.policy.critic_target.parameters())
        for player in self.players:
            player.prepare()

    def step(self, obs: Obs, actions: th.Tensor, targets: th.Tensor, due: list[SoftPlayer]) -> None:
        """Fit the critics to the targets, and then improve the actors that are due and their temperatures."""
        self.losses["critic_loss"] = self._differentiate_critic(obs, actions, targets)
        self._critic.step()
        if due:
            self.losses["actor_loss"] = self._differentiate_actors(obs, due)
        for player in due:
            player.stepper.step()

    def move_targets(self, tau: float) -> None:
        """Polyak averaging."""
        with untracked():
            foreach("lerp_", self._target, self._online, tau)

    def _differentiate_critic(self, obs: Obs, actions: th.Tensor, targets: th.Tensor) -> Loss:
        loss = self._critic_loss(self.policy.critic(obs, actions), targets)
        return _differentiate(loss, [self._critic])

    def _differentiate_actors(self, obs: Obs, due: list[SoftPlayer]) -> Loss:
        actions, entropies = [], []
        for player in self.players:
            with th.set_grad_enabled(player in due):
                action, log_prob = player.draw(obs)
            # The same action with its gradient reversed, so that one pass through the critic serves a minimiser too.
            actions.append(action if player.sign > 0 else 2 * action.detach() - action)
            if player in due:
                entropies.append((player.learn_temperature(log_prob), log_prob))
        loss = self._actor_loss(self.q(obs, join(actions)), entropies)
        return _differentiate(loss, [player.stepper for player in due])

    @staticmethod
    def _critic_loss(twins: Sequence[th.Tensor], targets: th.Tensor) -> th.Tensor:
        return th.cat([critic_loss(q, targets) for q in twins]).sum() / len(targets)

    @staticmethod
    def _actor_loss(q: th.Tensor, entropies: list[tuple[th.Tensor, th.Tensor]]) -> th.Tensor:
        """With a column of `q` for each named margin, an actor learns from all that are near the lowest."""
        q = soft_minimum(q) if q.ndim == 2 else q
        return sum((temperature * log_prob for temperature, log_prob in entropies), -q).mean()


def _differentiate(loss: th.Tensor, steppers: list[Stepper]) -> Loss:
    """Set the gradients of the steppers' own parameters, and compute no other."""
    for stepper in steppers:
        stepper.forget_gradients()
    if trained := [p for stepper in steppers for p in stepper.parameters if p.requires_grad]:
        loss.backward(inputs=trained)
    return loss.detach
