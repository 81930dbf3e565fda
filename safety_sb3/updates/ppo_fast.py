"""PPO's sampling and gradients for Gaussian MLP policies."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from safety_sb3._observations import Obs, flat, map_parts
from safety_sb3._torch import foreach
from safety_sb3.networks.actors import Player
from safety_sb3.networks.named_margins import critic_gradient
from safety_sb3.storage.rollout import Minibatch
from safety_sb3.updates.mlp import Mlp, are_fixed, feature_reader, is_plain, is_untouched, untracked
from safety_sb3.updates.ppo import PPOUpdate

Sampler = Callable[[Obs], tuple[th.Tensor, th.Tensor, th.Tensor]]
"""From a step's observations to the joint action, the values, and a column of log-densities for each player."""
_PIECE = 2048
"""The rows whose activations still fit in a CPU's cache."""


def _in_pieces(differentiate: Callable[[Any], Any], batch: Any, parameters: list[th.Tensor]) -> Any:
    """Set the gradients of a mean loss, and give its figures, as `differentiate(batch)` would, a piece at a time."""
    n = len(batch.returns)
    if n < 2 * _PIECE or not batch.returns.is_cpu:
        return differentiate(batch)
    totals: list[Any] = []
    for start in range(0, n, _PIECE):
        rows = itemgetter(slice(start, start + _PIECE))
        figures = differentiate(batch._make(None if field is None else map_parts(rows, field) for field in batch))
        learning = [p for p in parameters if p.grad is not None]
        terms: list[Any] = [p.grad for p in learning] + ([] if figures is None else [figures])
        totals = totals or [th.zeros_like(term) for term in terms]
        foreach("add_", totals, terms, alpha=min(_PIECE, n - start) / n)
    for parameter, total in zip(learning, totals, strict=False):
        parameter.grad = total
    return None if figures is None else totals[-1]


class Gaussian:
    """One player's actor. It is valid while the parameters stay where they are."""

    def __init__(self, policy: Any) -> None:
        self._net = Mlp(list(policy.mlp_extractor.policy_net), policy.action_net)
        self._parameter, self._log_std = policy.log_std, policy.log_std.detach()
        box = getattr(policy, "action_box", None)
        self._box = None if box is None else (box.centre, box.half_width)
        self._constant = len(self._log_std) * math.log(2 * math.pi) / 2

    def mean(self, features: th.Tensor) -> th.Tensor:
        """In the env's units."""
        (self._unit_mean,) = (mean,) = self._net(features)
        return mean if self._box is None else th.addcmul(self._box[0], mean, self._box[1])

    def _log_density(self, noise: th.Tensor) -> th.Tensor:
        return th.addcmul(self._log_std, noise, noise, value=0.5).sum(-1).add_(self._constant).neg_()

    def deviations(self, n_steps: int, n_envs: int, hold: int) -> tuple[th.Tensor, th.Tensor]:
        """What a rollout adds to the means, and the log-densities, which do not depend on those.

        Each draw is kept for `hold` steps, since in a fast loop noise that changes at every step averages out.
        """
        # Step by step, so that a seed gives the noise that it gives in SB3.
        draws = [th.randn(n_envs, len(self._log_std), device=self._log_std.device) for _ in range(0, n_steps, hold)]
        noise = th.stack([draws[step // hold] for step in range(n_steps)])
        return noise * self._log_std.exp(), self._log_density(noise)

    def evaluate(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The actions' log-densities, and the entropy, which is the same in every state."""
        self._precision = self._log_std.neg().exp_()
        self._noise = (actions - self.mean(features)).mul_(self._precision)
        return self._log_density(self._noise), self._log_std.sum() + (self._constant + len(self._log_std) / 2)

    def backward(self, log_density_grad: th.Tensor, entropy_grad: float, prior_grad: float, mask: Any) -> None:
        """Set the gradients, given those at the two results of the last `evaluate` and at its `prior_divergence`."""
        precision = self._precision if self._box is None else self._precision * self._box[1]
        pull = self._noise * log_density_grad.unsqueeze(1)
        means, share = (self._unit_mean, 1.0) if mask is None else (self._unit_mean * mask[:, None], mask.mean())
        spread = (pull * self._noise).sum(0).sub_(log_density_grad.sum()).add_((entropy_grad - prior_grad) * share)
        self._parameter.grad = spread.add_(precision.pow(-2) * share, alpha=prior_grad)
        self._net.backward(pull.mul_(precision).add_(means, alpha=prior_grad / len(pull)))


class ActorsAndValue:
    """All networks of a PPO learner."""

    def __init__(self, players: list[Player]) -> None:
        policy = players[0].actor
        self.features = feature_reader(policy, policy)
        self.actors = [Gaussian(player.actor) for player in players]
        self.value = Mlp(list(policy.mlp_extractor.value_net), policy.value_net)

    @staticmethod
    def fits(players: list[Player]) -> bool:
        """Whether the players' policies are SB3's own, and plain."""
        return is_untouched(players[0].actor) and all(
            type(policy) in (ActorCriticPolicy, MultiInputActorCriticPolicy)
            and type(policy.action_dist) is DiagGaussianDistribution
            and type(policy.mlp_extractor) is MlpExtractor
            and are_fixed([policy.pi_features_extractor, policy.vf_features_extractor])
            and is_plain(list(policy.mlp_extractor.value_net), policy.value_net)
            and is_plain(list(policy.mlp_extractor.policy_net), policy.action_net)
            for policy in (player.actor for player in players)
        )

    def noise(self, n_steps: int, n_envs: int, hold: int) -> tuple[th.Tensor, th.Tensor]:
        """What a rollout adds to the mean joint action, and a column of log-densities for each player."""
        deviations, densities = zip(*(actor.deviations(n_steps, n_envs, hold) for actor in self.actors), strict=True)
        return th.cat(deviations, dim=2), th.stack(densities, dim=2)

    def sampler(self, n_steps: int, n_envs: int, hold: int = 1) -> Sampler:
        """For the steps of one rollout."""
        draws = zip(*self.noise(n_steps, n_envs, hold), strict=True)

        def sample(obs: Obs) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
            with untracked():
                features, (deviation, log_density) = self.features(obs), next(draws)
                means = [actor.mean(features) for actor in self.actors]
                mean = th.cat(means, dim=1) if means[1:] else means[0]
                return mean + deviation, self.value(features)[0], log_density

        return sample


class FastPPOUpdate(PPOUpdate):
    """The same step with its gradients written out, for networks that `ActorsAndValue` fits."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._networks = ActorsAndValue(self.players)

    def differentiate(self, batch: Minibatch, with_figures: bool) -> th.Tensor | None:
        self._forget_gradients()
        with untracked():
            parameters = [parameter for stepper in self._steppers for parameter in stepper.parameters]
            return _in_pieces(partial(self._differentiate_piece, with_figures=with_figures), batch, parameters)

    def _differentiate_piece(self, batch: Minibatch, with_figures: bool) -> th.Tensor | None:
        networks, n, terms = self._networks, len(batch.returns), {}
        features = networks.features(batch.observations)
        for player, entropy_weight in self.entropy_weights.items():
            actor = networks.actors[self.players.index(player)]
            log_prob, entropy = actor.evaluate(features, batch.actions[:, player.columns])
            log_ratio, unclipped, surrogate = self._surrogate(player, batch, log_prob)
            actor.backward(
                unclipped.mul_(unclipped == surrogate).div_(-n), -entropy_weight, self.prior_weight, batch.policy_mask
            )
            if with_figures:
                terms[player] = self._terms(surrogate, entropy, log_ratio, batch.policy_mask)
        (values,) = networks.value(features)
        clipped, weights = self._clipped(values, batch), 1.0 if batch.live is None else batch.live[:, None]
        if self.value_clip is not None:
            weights = weights * ((values - flat(batch.old_values)).abs() <= self.value_clip)
        networks.value.backward(critic_gradient(clipped, flat(batch.returns)) * (2 * self.value_weight / n * weights))
        return self._loss(terms, clipped, batch)[1] if with_figures else None
