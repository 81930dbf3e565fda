"""Truncated quantile critics."""

from typing import Any

import torch as th
from sb3_contrib import TQC
from torch import nn

from safety_sb3_contrib.quantiles import QuantileLearner


class AbstractTQC(QuantileLearner, TQC):
    """TQC in the mode given as `mode=`, with the parameters of sb3-contrib's `TQC` and those of every learner.

    In a margin mode, no entropy enters the target, and no quantiles are dropped by default, since that bias compounds
    as γ nears 1. `ent_coef` is then relative to a fiftieth of the margin scale.
    """

    algorithm = "TQC"

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().margin_defaults(env, given)
        defaults["policy_kwargs"]["n_quantiles"] = 10
        return defaults | {"ent_coef": 0.0005 * self.sharpness, "top_quantiles_to_drop_per_net": 0}

    def control_actor(self) -> Any:
        return self.actor

    def value_heads(self) -> list[nn.Module]:
        return [*self.critic.q_networks, *self.critic_target.q_networks]

    def quantiles(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return self.critic(obs, actions).flatten(1)

    def greedy_actions(self, obs: Any) -> th.Tensor:
        return self.actor(obs, deterministic=True)

    def next_value(self, next_obs: Any) -> th.Tensor:
        kept = self.critic.quantiles_total - self.top_quantiles_to_drop_per_net * self.critic.n_critics
        if self.learning_mode.is_margin:
            actions, bonus = self.greedy_actions(next_obs), th.zeros((), device=self.device)
        else:
            actions, log_prob = self.actor.action_log_prob(next_obs)
            temperature = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.exp()
            bonus = -temperature * log_prob.unsqueeze(1)
        atoms = self.critic_target(next_obs, actions).flatten(1) / self.sharpness
        return atoms.sort(dim=1).values[:, :kept] + bonus
