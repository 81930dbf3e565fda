"""The DQN learners: SB3's update on finished targets."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import DQN
from torch import nn

from safety_sb3 import backups
from safety_sb3._observations import Obs
from safety_sb3.engine import defaults
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import OnePlayer
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.updates.plain import are_plain, feature_reader, parameters_of


class AbstractDQN(OnePlayer, OffPolicyLearner, DQN):
    """DQN in the mode given as `mode=`. Margin modes use the double estimator of van Hasselt et al. (AAAI 2016).

    It takes the parameters of SB3's `DQN`, and [those of every learner][learner-keywords].
    """

    algorithm = "DQN"
    SAVED_STATE: ClassVar[dict[str, str]] = {
        "exploration_rate": "exploration_rate",
        "vector_steps": "_n_calls",
    }

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        rate = 1.5e-3 if self._mode.keeps_pessimism else 3e-3
        return defaults.preconditioned(defaults.q_learning(env, given, tau=0.1), given, rate)

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        if not are_plain(self.policy, self.q_net):
            super()._update(gradient_steps, batch_size)
            return
        # SB3's step, without its own pass through the target network and its wait for the device at each loss.
        optimizer, read = self.policy.optimizer, feature_reader(self.q_net, self.policy)
        self._update_learning_rate(optimizer)
        for features, actions, targets in self._batches(gradient_steps, batch_size, read):
            loss = nn.functional.smooth_l1_loss(self.q_net.q_net(features).gather(1, actions.long()), targets)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters_of(optimizer), self.max_grad_norm)
            optimizer.step()
            self._unlogged["loss"] = loss.detach()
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
