"""PPO's gradient step (Schulman et al., 2017), by autograd, for any number of players."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution

from safety_sb3._observations import flat
from safety_sb3.networks.actors import Player
from safety_sb3.networks.named_margins import critic_loss
from safety_sb3.storage.rollout import Minibatch, ModeRolloutBuffer, with_final_advantages
from safety_sb3.updates.stepper import Stepper

FIGURES = ("loss", "value_loss", "policy_gradient_loss", "entropy_loss", "approx_kl", "clip_fraction")


@dataclass
class PPOUpdate:
    """It serves the epochs of one rollout. The first player's policy holds the value, which always learns."""

    players: list[Player]
    entropy_weights: dict[Player, float]
    """For each player that learns from this rollout."""
    clip: float
    value_clip: float | None
    value_weight: float
    prior_weight: float
    max_grad_norm: float

    def __post_init__(self) -> None:
        self._steppers = [Stepper(player.optimizer) for player in self.players]

    def minibatches(self, buffer: ModeRolloutBuffer, size: int | None, standardizes: bool) -> Iterator[Any]:
        """One epoch's, for `differentiate`: with final advantages, and with `live` as weights whose mean is 1."""
        for drawn in buffer.get(size):
            batch = with_final_advantages(drawn, standardizes)
            live = None if batch.live is None else batch.live / batch.live.mean().clamp(min=1e-8)
            played = batch.observations, batch.actions, batch.old_values, batch.old_log_prob
            yield Minibatch(*played, batch.advantages, batch.returns, live, batch.policy_mask)

    def differentiate(self, batch: Minibatch, with_figures: bool) -> th.Tensor | None:
        """Set the gradients. Returns `FIGURES`, at least if they are asked for."""
        policy, values, terms, priors = self.players[0].actor, None, {}, []
        mask = batch.policy_mask
        for player in self.entropy_weights:
            actions = batch.actions[:, player.columns]
            if isinstance(player.actor.action_space, spaces.Discrete):
                actions = actions.long().flatten()
            estimate, log_prob, entropy = player.actor.evaluate_actions(batch.observations, actions)
            values = estimate if player.actor is policy else values
            log_ratio, _, surrogate = self._surrogate(player, batch, log_prob)
            terms[player] = self._terms(surrogate, -log_prob if entropy is None else entropy, log_ratio, mask)
            if self.prior_weight and type(player.actor.action_dist) is DiagGaussianDistribution:
                priors.append(self.prior_weight * prior_divergence(player.actor, mask))
        values = policy.predict_values(batch.observations) if values is None else values
        loss, figures = self._loss(terms, self._clipped(values, batch), batch)
        self._forget_gradients()
        if loss.requires_grad:
            sum(priors, loss).backward()
        return figures

    def step(self) -> None:
        """Follow the gradients."""
        for stepper in self._steppers:
            stepper.step(self.max_grad_norm)

    def _forget_gradients(self) -> None:
        for stepper in self._steppers:
            stepper.forget_gradients()

    def _surrogate(self, player: Player, batch: Minibatch, log_prob: th.Tensor) -> tuple[th.Tensor, ...]:
        """The log of the ratio r, then `r A`, and `min(r A, clip(r) A)`. A minimiser's advantage A is negated."""
        i = self.players.index(player)
        log_ratio = log_prob - batch.old_log_prob.reshape(len(log_prob), -1)[:, i]
        # Play against an archived disturbance is not the current disturbance's own.
        gain = batch.advantages * (player.sign * (batch.live if i and batch.live is not None else 1.0))
        unclipped = gain * (ratio := log_ratio.exp())
        return log_ratio, unclipped, th.minimum(unclipped, gain * ratio.clamp(1 - self.clip, 1 + self.clip))

    def _clipped(self, values: th.Tensor, batch: Minibatch) -> th.Tensor:
        """The values, with a column for each named margin or one, within `value_clip` of the old ones."""
        if self.value_clip is None:
            return flat(values)
        return flat(batch.old_values) + (flat(values) - flat(batch.old_values)).clamp(-self.value_clip, self.value_clip)

    def _terms(self, surrogate: th.Tensor, entropy: th.Tensor, log_ratio: th.Tensor, mask: Any) -> th.Tensor:
        """One player's share of the last four `FIGURES`."""
        change = log_ratio.detach().exp() - 1
        rows = [-surrogate, -entropy.expand(len(change)), change - log_ratio.detach(), change.abs() > self.clip]
        # The surrogate has the mask already, in its advantages.
        return th.stack(rows if mask is None else [rows[0], *(row * mask for row in rows[1:])]).mean(1)

    def _loss(self, terms: dict[Player, th.Tensor], values: th.Tensor, batch: Minibatch) -> tuple[th.Tensor, th.Tensor]:
        """The loss without the priors, and `FIGURES`."""
        # Play against an archived disturbance is easier than the game, so the value does not learn from it.
        value_loss = 2 * (critic_loss(values, flat(batch.returns)) * (1.0 if batch.live is None else batch.live)).mean()
        actor_losses = [own[0].add(own[1], alpha=self.entropy_weights[player]) for player, own in terms.items()]
        loss = sum(actor_losses, self.value_weight * value_loss)
        return loss, th.cat([th.stack([loss, value_loss]), th.stack(list(terms.values())).mean(0)]).detach()


def prior_divergence(policy: Any, mask: th.Tensor | None = None) -> th.Tensor:
    """The mean KL divergence of a policy's latest Gaussians from N(0, 1) in the unit box, but for a constant."""
    normal, box = policy.action_dist.distribution, getattr(policy, "action_box", None)
    centre, half_width = (0, 1) if box is None else (box.centre, box.half_width)
    mean, std = (normal.mean - centre) / half_width, normal.stddev / half_width
    each = ((mean.square() + std.square()) / 2 - std.log()).sum(1)
    return (each if mask is None else each * mask).mean()
