"""PPO's sampling and gradients for Gaussian MLP policies."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from safety_sb3._observations import Obs
from safety_sb3.engine.players import Player, join
from safety_sb3.fast.mlp import Mlp, are_fixed, is_plain


class Gaussian:
    """One player's actor. It is valid while the parameters stay where they are; `log_std` is read on every call."""

    def __init__(self, policy: Any) -> None:
        self._mean = Mlp(list(policy.mlp_extractor.policy_net), policy.action_net)
        self._parameter, self._log_std = policy.log_std, policy.log_std.detach()
        box = getattr(policy, "action_box", None)
        self._box = None if box is None else (box.centre, box.half_width)
        self._constant = len(self._log_std) * math.log(2 * math.pi) / 2

    def _centres(self, features: th.Tensor) -> th.Tensor:
        (mean,) = self._mean(features)
        return mean if self._box is None else th.addcmul(self._box[0], mean, self._box[1])

    def _log_density(self, noise: th.Tensor) -> th.Tensor:
        return th.addcmul(self._log_std, noise, noise, value=0.5).sum(1).add_(self._constant).neg_()

    def sample(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Actions and their log-densities."""
        mean = self._centres(features)
        noise = th.randn_like(mean)
        return mean.addcmul_(noise, self._log_std.exp()), self._log_density(noise)

    def evaluate(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The actions' log-densities, and the entropy, which is the same in every state."""
        self._precision = self._log_std.neg().exp_()
        self._noise = (actions - self._centres(features)).mul_(self._precision)
        return self._log_density(self._noise), self._log_std.sum() + (self._constant + len(self._log_std) / 2)

    def backward(self, log_density_grad: th.Tensor, entropy_grad: float) -> None:
        """Set the gradients, given those at the two results of the last `evaluate`."""
        pull = self._noise * log_density_grad.unsqueeze(1)
        self._parameter.grad = (pull * self._noise).sum(0).sub_(log_density_grad.sum()).add_(entropy_grad)
        self._mean.backward(pull.mul_(self._precision if self._box is None else self._precision * self._box[1]))


class ActorsAndValue:
    """All networks of a PPO learner."""

    def __init__(self, players: list[Player]) -> None:
        self._policy = policy = players[0].actor
        self.actors = [Gaussian(player.actor) for player in players]
        self.value = Mlp(list(policy.mlp_extractor.value_net), policy.value_net)

    @staticmethod
    def fits(players: list[Player]) -> bool:
        """Whether the players' policies are SB3's own, and plain."""
        return all(
            type(policy) in (ActorCriticPolicy, MultiInputActorCriticPolicy)
            and type(policy.action_dist) is DiagGaussianDistribution
            and type(policy.mlp_extractor) is MlpExtractor
            and policy.log_std.requires_grad
            and are_fixed([policy.pi_features_extractor, policy.vf_features_extractor])
            and is_plain(list(policy.mlp_extractor.value_net), policy.value_net)
            and is_plain(
                list(policy.mlp_extractor.policy_net), policy.action_net, own_hooks=hasattr(policy, "action_box")
            )
            for policy in (player.actor for player in players)
        )

    def features(self, obs: Obs) -> th.Tensor:
        """What all of the networks take."""
        features = self._policy.extract_features(obs)
        return features[0] if isinstance(features, tuple) else features

    def sample(self, obs: Obs) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """The joint action, the values, and a column of log-densities for each player."""
        features = self.features(obs)
        actions, log_densities = zip(*(actor.sample(features) for actor in self.actors), strict=True)
        return join(list(actions)), self.value(features)[0], th.stack(log_densities, dim=1)
