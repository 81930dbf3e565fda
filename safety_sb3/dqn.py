"""The DQN learners: SB3's update, handed finished targets."""

from typing import ClassVar

import torch as th
from stable_baselines3 import DQN
from torch import nn

from safety_sb3 import backups
from safety_sb3._observations import Obs
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import OnePlayer
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin

__all__ = ["AbstractDQN", "CumulativeDQN1P", "ReachAvoidDQN1P", "SafetyDQN1P"]


class AbstractDQN(OnePlayer, OffPolicyLearner, DQN):
    """DQN in the mode given as `mode=`. Margin modes use the double estimator of van Hasselt et al. (AAAI 2016).

    It takes the parameters of SB3's `DQN`, and [those of every learner][safety_sb3.engine.learner.Learner].
    """

    algorithm = "DQN"
    SAVED_STATE: ClassVar[dict[str, str]] = {
        "exploration_rate": "exploration_rate",
        "vector_steps": "_n_calls",
    }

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
