"""DQN's gradient step with its gradients written out. The plain one is SB3's own."""

from typing import Any

import torch as th
from stable_baselines3.dqn.policies import QNetwork

from safety_sb3.updates.mlp import Mlp, are_fixed, feature_reader, is_plain, is_untouched, untracked
from safety_sb3.updates.stepper import Stepper


class FastDQNUpdate:
    """It serves one round of updates, and takes the output of `features` in place of observations."""

    def __init__(self, policy: Any, max_grad_norm: float) -> None:
        *hidden, head = policy.q_net.q_net
        self._network, self._stepper, self._max_grad_norm = Mlp(hidden, head), Stepper(policy.optimizer), max_grad_norm
        self.features = feature_reader(policy.q_net, policy)
        self._errors = th.zeros(1)

    @staticmethod
    def fits(policy: Any) -> bool:
        """Whether the Q-network is SB3's own, and plain."""
        net = policy.q_net
        is_stock = type(net) is QNetwork and are_fixed([net.features_extractor])
        return is_stock and is_plain(list(net.q_net)[:-1], net.q_net[-1]) and is_untouched(policy)

    def step(self, features: th.Tensor, actions: th.Tensor, targets: th.Tensor) -> None:
        """Descend SB3's Huber loss, whose slope is the clipped error."""
        with untracked():
            (q,) = self._network(features)
            self._errors = errors = q.gather(1, actions.long()) - targets
            self._network.backward(th.zeros_like(q).scatter_(1, actions.long(), errors.clamp(-1, 1) / len(q)))
        self._stepper.step(self._max_grad_norm)

    def loss(self) -> th.Tensor:
        """That of the last step, for the log."""
        return th.nn.functional.smooth_l1_loss(self._errors, th.zeros_like(self._errors))
