"""The DQN learners: SB3's update on finished targets, written out for a plain MLP."""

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
from safety_sb3.updates.dqn_fast import FastDQNUpdate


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
        if not FastDQNUpdate.fits(self.policy):
            super()._update(gradient_steps, batch_size)
            return
        self._update_learning_rate(self.policy.optimizer)
        update = FastDQNUpdate(self.policy, self.max_grad_norm)
        for batch in self._batches(gradient_steps, batch_size, update.features):
            update.step(*batch)
        self._unlogged["loss"] = update.loss()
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
