"""Quantile regression DQN."""

from typing import Any, ClassVar

import torch as th
from sb3_contrib import QRDQN
from torch import nn

from safety_sb3_contrib.quantiles import QuantileLearner


class AbstractQRDQN(QuantileLearner, QRDQN):
    """QRDQN in the mode given as `mode=`, with the parameters of sb3-contrib's `QRDQN` and those of every learner.

    In a margin mode, the online network picks the next action and the target network values it.
    """

    algorithm = "QRDQN"
    SAVED_STATE: ClassVar[dict[str, str]] = {"exploration_rate": "exploration_rate", "vector_steps": "_n_calls"}

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().margin_defaults(env, given)
        # Unless the optimiser is named, sb3-contrib replaces its keywords.
        defaults["policy_kwargs"] |= {"n_quantiles": 20, "optimizer_class": th.optim.Adam}
        return defaults

    def value_heads(self) -> list[nn.Module]:
        return [self.quantile_net, self.quantile_net_target]

    def quantiles(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return _of_actions(self.quantile_net(obs), actions)

    def greedy_actions(self, obs: Any) -> th.Tensor:
        return self.quantile_net(obs).mean(dim=1).argmax(dim=1, keepdim=True)

    def next_value(self, next_obs: Any) -> th.Tensor:
        atoms = self.quantile_net_target(next_obs) / self.sharpness
        actions = self.greedy_actions(next_obs) if self.learning_mode.is_margin else atoms.mean(dim=1).argmax(dim=1)
        return _of_actions(atoms, actions)


def _of_actions(atoms: th.Tensor, actions: th.Tensor) -> th.Tensor:
    return atoms.take_along_dim(actions.long().reshape(-1, 1, 1), dim=2).squeeze(2)
