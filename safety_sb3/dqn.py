"""The DQN learners: SB3's update on finished targets, written out for a plain MLP."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from safety_sb3 import backups
from safety_sb3._observations import Obs
from safety_sb3.engine import defaults
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import OnePlayer
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.updates.mlp import Mlp, are_fixed, feature_reader, is_plain, is_untouched, untracked
from safety_sb3.updates.stepper import Stepper


class AbstractDQN(OnePlayer, OffPolicyLearner, DQN):
    """DQN in the mode given as `mode=`. Margin modes use the double estimator of van Hasselt et al. (AAAI 2016).

    It takes the parameters of SB3's `DQN`, and [those of every learner][safety_sb3.engine.learner.Learner].
    """

    algorithm = "DQN"
    SAVED_STATE: ClassVar[dict[str, str]] = {
        "exploration_rate": "exploration_rate",
        "vector_steps": "_n_calls",
    }

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        rate = 1.5e-3 if self._mode.keeps_pessimism else 3e-3
        return defaults.preconditioned(defaults.q_learning(env, given, tau=0.1), given, rate)

    def _by_hand(self) -> Mlp | None:
        """The Q-network with gradients of its own, if it is plain enough."""
        if type(self.q_net) is not QNetwork or not are_fixed([self.q_net.features_extractor]):
            return None
        *hidden, head = self.q_net.q_net
        return Mlp(hidden, head) if is_plain(hidden, head) and is_untouched(self.policy) else None

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        if (network := self._by_hand()) is None:
            super()._update(gradient_steps, batch_size)
            return
        self._update_learning_rate(self.policy.optimizer)
        stepper = Stepper(self.policy.optimizer)
        for features, actions, targets in self._batches(
            gradient_steps, batch_size, feature_reader(self.q_net, self.policy)
        ):
            with untracked():
                (q,) = network(features)
                errors = q.gather(1, actions.long()) - targets
                # The slope of SB3's Huber loss.
                slope = errors.clamp(-1, 1)
                network.backward(th.zeros_like(q).scatter_(1, actions.long(), slope / len(q)))
                self._unlogged["loss"] = (slope * (errors - slope / 2)).mean()
            stepper.step(self.max_grad_norm)
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def value_heads(self) -> list[nn.Module]:
        return [self.q_net, self.q_net_target]

    def network_value(self, obs: Obs) -> th.Tensor:
        return self.q_net(obs).amax(dim=1)

    def network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        return self.q_net(obs).gather(1, actions.long()).flatten()

    def next_value(self, next_obs: Obs) -> th.Tensor:
        q = self.q_net_target(next_obs)
        # The maximum of noisy estimates is too high, and in a margin mode too high means falsely safe.
        chooser = self.q_net(next_obs) if self._mode.is_margin else q
        return q.gather(1, chooser.argmax(dim=1, keepdim=True))


class SafetyDQN1P(AbstractDQN):
    """DQN that learns from which states failure can be avoided for ever. Parameters as for `AbstractDQN`."""

    mode = backups.AVOID


class ReachAvoidDQN1P(ReachAvoidMixin, AbstractDQN):
    """DQN that learns from which states the target can be reached safely. `AbstractDQN` with `terminal_type`."""


class CumulativeDQN1P(AbstractDQN):
    """Ordinary DQN with SB3's defaults, on the same envs and tools as the others. Parameters as for `AbstractDQN`."""

    mode = backups.CUMULATIVE
