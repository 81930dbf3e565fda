"""PPO's sampling and gradient step (Schulman et al., 2017), by autograd, for any number of players."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution

from safety_sb3._observations import Obs, flat
from safety_sb3.networks.actors import Player, join
from safety_sb3.networks.named_margins import critic_loss
from safety_sb3.storage.rollout import Minibatch, ModeRolloutBuffer, with_final_advantages
from safety_sb3.updates.plain import feature_reader, parameters_of

FIGURES = ("loss", "value_loss", "policy_gradient_loss", "entropy_loss", "approx_kl", "clip_fraction")
Heads = Callable[[Obs], tuple[th.Tensor, th.Tensor]]
"""From a step's observations to the mean joint action and the values."""
_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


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
    is_plain: bool
    """Plain networks share their features, and skip torch's distributions, whose checks wait for the device."""

    def minibatches(self, buffer: ModeRolloutBuffer, size: int | None, standardizes: bool) -> Iterator[Any]:
        """One epoch's, for `differentiate`: with final advantages, and with `live` as weights whose mean is 1."""
        policy = self.players[0].actor
        for drawn in buffer.get(size):
            batch = with_final_advantages(drawn, standardizes)
            live = None if batch.live is None else batch.live / batch.live.mean().clamp(min=1e-8)
            inputs = feature_reader(policy, policy)(batch.observations) if self.is_plain else batch.observations
            played = inputs, batch.actions, batch.old_values, batch.old_log_prob
            yield Minibatch(*played, batch.advantages, batch.returns, live, batch.policy_mask)

    def differentiate(self, batch: Minibatch) -> th.Tensor:
        """Set the gradients. Returns `FIGURES`."""
        policy, values, terms, losses, priors = self.players[0].actor, None, [], [], []
        for player, entropy_weight in self.entropy_weights.items():
            estimate, log_prob, entropy, gaussian = self._evaluate(player, batch)
            values = estimate if player.actor is policy else values
            terms.append(own := self._terms(player, batch, log_prob, -log_prob if entropy is None else entropy))
            losses.append(own[0].add(own[1], alpha=entropy_weight))
            if self.prior_weight and gaussian is not None:
                priors.append(self.prior_weight * _prior_divergence(player.actor, gaussian, batch.policy_mask))
        if values is None:
            values = _values(policy, batch.observations) if self.is_plain else policy.predict_values(batch.observations)
        value_loss = self._value_loss(flat(values), batch)
        loss = sum(losses, self.value_weight * value_loss)
        for player in self.players:
            player.optimizer.zero_grad()
        if loss.requires_grad:
            sum(priors, loss).backward()
        return th.cat([th.stack([loss, value_loss]), th.stack(terms).mean(0)]).detach()

    def step(self) -> None:
        """Follow the gradients."""
        for player in self.players:
            th.nn.utils.clip_grad_norm_(parameters_of(player.optimizer), self.max_grad_norm)
            player.optimizer.step()

    def _evaluate(self, player: Player, batch: Minibatch) -> tuple[Any, th.Tensor, Any, Any]:
        """SB3's `evaluate_actions`, and a Gaussian's means and deviations. All but the log-densities may be None."""
        actor, actions = player.actor, batch.actions[:, player.columns]
        if self.is_plain:
            mean, std = _means(actor, batch.observations), actor.log_std.exp()
            entropy = (actor.log_std + (_LOG_ROOT_TAU + 0.5)).sum()
            return None, _log_density((actions - mean) / std, actor.log_std), entropy, (mean, std)
        if isinstance(actor.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        values, log_prob, entropy = actor.evaluate_actions(batch.observations, actions)
        normal = actor.action_dist.distribution if type(actor.action_dist) is DiagGaussianDistribution else None
        return values, log_prob, entropy, normal and (normal.mean, normal.stddev)

    def _terms(self, player: Player, batch: Minibatch, log_prob: th.Tensor, entropy: th.Tensor) -> th.Tensor:
        """One player's share of the last four `FIGURES`. A minimiser's advantage is negated."""
        i, mask = self.players.index(player), batch.policy_mask
        log_ratio = log_prob - batch.old_log_prob.reshape(len(log_prob), -1)[:, i]
        # Play against an archived disturbance is not the current disturbance's own.
        gain = batch.advantages * (player.sign * (batch.live if i and batch.live is not None else 1.0))
        ratio = log_ratio.exp()
        surrogate = th.minimum(gain * ratio, gain * ratio.clamp(1 - self.clip, 1 + self.clip))
        change = ratio.detach() - 1
        rows = [-surrogate, -entropy.expand(len(change)), change - log_ratio.detach(), change.abs() > self.clip]
        # The surrogate has the mask already, in its advantages.
        return th.stack(rows if mask is None else [rows[0], *(row * mask for row in rows[1:])]).mean(1)

    def _value_loss(self, values: th.Tensor, batch: Minibatch) -> th.Tensor:
        """For values with a column for each named margin, or one."""
        if self.value_clip is not None:
            old = flat(batch.old_values)
            values = old + (values - old).clamp(-self.value_clip, self.value_clip)
        # Play against an archived disturbance is easier than the game, so the value does not learn from it.
        return 2 * (critic_loss(values, flat(batch.returns)) * (1.0 if batch.live is None else batch.live)).mean()


def plain_heads(players: list[Player]) -> Heads:
    """For plain networks."""
    policy = players[0].actor
    read = feature_reader(policy, policy)

    def heads(obs: Obs) -> tuple[th.Tensor, th.Tensor]:
        features = read(obs)
        return join([_means(player.actor, features) for player in players]), _values(policy, features)

    return heads


def gaussian_sampler(players: list[Player], heads: Heads, n_steps: int, n_envs: int, hold: int) -> Callable[..., Any]:
    """For one rollout: from observations to the joint action, the values, and each player's log-densities.

    Each draw is kept for `hold` steps, since in a fast loop noise that changes at every step averages out.
    """
    deviations, densities = [], []
    for log_std in (player.actor.log_std.detach() for player in players):
        # Step by step, so that a seed gives the noise that it gives in SB3.
        draws = [log_std.new_empty(n_envs, len(log_std)).normal_() for _ in range(0, n_steps, hold)]
        noise = th.stack([draws[step // hold] for step in range(n_steps)])
        deviations.append(noise * log_std.exp())
        densities.append(_log_density(noise, log_std))
    steps = zip(th.cat(deviations, dim=2), th.stack(densities, dim=2), strict=True)

    def sample(obs: Obs) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        (means, values), (deviation, log_densities) = heads(obs), next(steps)
        return means + deviation, values, log_densities

    return sample


def _means(actor: Any, features: th.Tensor) -> th.Tensor:
    return actor.action_net(actor.mlp_extractor.policy_net(features))


def _values(policy: Any, features: th.Tensor) -> th.Tensor:
    return policy.value_net(policy.mlp_extractor.value_net(features))


def _log_density(noise: th.Tensor, log_std: th.Tensor) -> th.Tensor:
    return -th.addcmul(log_std + _LOG_ROOT_TAU, noise, noise, value=0.5).sum(-1)


def _prior_divergence(actor: Any, gaussian: tuple[th.Tensor, th.Tensor], mask: th.Tensor | None) -> th.Tensor:
    """The mean KL divergence of an actor's Gaussians from N(0, 1) in the unit box, but for a constant."""
    box = getattr(actor, "action_box", None)
    centre, half_width = (0, 1) if box is None else (box.centre, box.half_width)
    mean, std = (gaussian[0] - centre) / half_width, gaussian[1] / half_width
    each = ((mean.square() + std.square()) / 2 - std.log()).sum(1)
    return (each if mask is None else each * mask).mean()
