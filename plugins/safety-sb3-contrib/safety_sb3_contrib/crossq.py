"""CrossQ: SAC with batch normalisation in place of target networks."""

from typing import Any

import torch as th
from sb3_contrib import CrossQ
from torch import nn

import safety_sb3 as s3


class AbstractCrossQ(s3.OnePlayer, s3.OffPolicyLearner, CrossQ):
    """CrossQ in the mode given as `mode=`, with the parameters of sb3-contrib's `CrossQ` and those of every learner.

    In a margin mode, no entropy enters the target, and the twin critics are averaged.
    """

    algorithm = "CrossQ"

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().margin_defaults(env, given)
        # Targets read the running statistics, so the batches' own must soon be corrected towards those.
        defaults["policy_kwargs"] |= {"renorm_warmup_steps": 100}
        # These defaults take few updates for each env step, so the actor cannot sit two of three out.
        return defaults | {"ent_coef": 0.0005, "policy_delay": 1}

    def control_actor(self) -> Any:
        return self.actor

    def value_heads(self) -> list[nn.Module]:
        return list(self.critic.q_networks)

    def network_q(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        self.critic.set_bn_training_mode(False)
        twins = th.cat(self.critic(obs, actions), dim=1)
        return twins.mean(dim=1) if self.learning_mode.is_margin else twins.amin(dim=1)

    def next_value(self, next_obs: Any) -> th.Tensor:
        self.actor.set_bn_training_mode(False)
        if self.learning_mode.is_margin:
            return self.network_q(next_obs, self.actor(next_obs, deterministic=True))[:, None]
        actions, log_prob = self.actor.action_log_prob(next_obs)
        temperature = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.exp()
        return (self.network_q(next_obs, actions) - temperature * log_prob)[:, None]
