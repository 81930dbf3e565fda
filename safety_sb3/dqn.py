"""The DQN learners: SB3's update, handed finished targets."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import DQN
from torch import nn

from safety_sb3 import backups
from safety_sb3._observations import Obs
from safety_sb3.engine import defaults
from safety_sb3.engine.batching import Batch
from safety_sb3.engine.off_policy import OffPolicyLearner
from safety_sb3.engine.players import OnePlayer
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin

__all__ = ["AbstractDQN", "CumulativeDQN1P", "ReachAvoidDQN1P", "SafetyDQN1P"]


class AbstractDQN(OnePlayer, OffPolicyLearner, DQN):
    """DQN in the mode given as `mode=`. Margin modes use the double estimator of van Hasselt et al. (AAAI 2016).

    It takes the parameters of SB3's `DQN`, and [those of every learner][safety_sb3.engine.learner.Learner].
    """

    algorithm = "DQN"
    _STATE: ClassVar[dict[str, str]] = {
        "exploration_rate": "exploration_rate",
        "vector_steps": "_n_calls",
    }

    def _margin_defaults(self, env: Batch, given: dict[str, Any]) -> dict[str, Any]:
        replay = defaults.replay(env, most_steps_per_update=32)
        # SB3 moves the target network by env steps. Move it once for each round of updates, by what they add up to.
        target = {
            "target_update_interval": replay["train_freq"] * env.num_envs,
            "tau": 1 - (1 - 0.05) ** replay["gradient_steps"],
        }
        return {
            **replay,
            **({} if "target_update_interval" in given else target),
            **defaults.common(env, given, 2e-3),
            "exploration_fraction": 0.3,
            "exploration_final_eps": 0.1,
        }

    def _value_heads(self) -> list[nn.Module]:
        return [self.q_net, self.q_net_target]

    def _network_value(self, obs: Obs) -> th.Tensor:
        return self.q_net(obs).amax(dim=1)

    def _network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        return self.q_net(obs).gather(1, actions.long()).flatten()

    def _next_value(self, next_obs: Obs) -> th.Tensor:
        q = self.q_net_target(next_obs)
        # The maximum of noisy estimates is too high, and in a margin mode too high means falsely safe.
        chooser = self.q_net(next_obs) if self._mode.is_margin else q
        return q.gather(1, chooser.argmax(dim=1, keepdim=True))

    def _sample_actions(self, obs: Obs, deterministic: bool) -> th.Tensor:
        greedy = super()._sample_actions(obs, deterministic=True)
        if deterministic:
            return greedy
        explores = th.rand(greedy.shape, device=self.device) < self.exploration_rate
        return th.where(explores, self._units.uniform(len(greedy)), greedy)


class SafetyDQN1P(AbstractDQN):
    """DQN that learns from which states failure can be avoided for ever. Parameters as for `AbstractDQN`."""

    mode = backups.AVOID


class ReachAvoidDQN1P(ReachAvoidMixin, AbstractDQN):
    """DQN that learns from which states the target can be reached safely. `AbstractDQN` with `terminal_type`."""


class CumulativeDQN1P(AbstractDQN):
    """Ordinary DQN with SB3's defaults, on the same envs and tools as the others. Parameters as for `AbstractDQN`."""

    mode = backups.CUMULATIVE
