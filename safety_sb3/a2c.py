"""The A2C learners: SB3's update on nested returns."""

from typing import Any

from stable_baselines3 import A2C

from safety_sb3 import backups
from safety_sb3.engine import defaults
from safety_sb3.engine.on_policy import OnPolicyLearner
from safety_sb3.engine.players import OnePlayer
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin
from safety_sb3.stepping.batching import BatchedEnv


class AbstractA2C(OnePlayer, OnPolicyLearner, A2C):
    """A2C in the mode given as `mode=`.

    It takes the parameters of SB3's `A2C`, and [those of every learner][learner-keywords].
    """

    algorithm = "A2C"

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        return {
            **defaults.actor_critic(env, given),
            "n_steps": max(4, 32 // env.num_envs),
            "gae_lambda": 0.9,
            "normalize_advantage": True,
            "use_rms_prop": "rms_prop_eps" in given,
        }


class SafetyA2C1P(AbstractA2C):
    """A2C that learns from which states failure can be avoided for ever. Parameters as for `AbstractA2C`."""

    mode = backups.AVOID


class ReachAvoidA2C1P(ReachAvoidMixin, AbstractA2C):
    """A2C that learns from which states the target can be reached safely. `AbstractA2C` with `terminal_type`."""


class CumulativeA2C1P(AbstractA2C):
    """Ordinary A2C with SB3's defaults, on the same envs and tools as the others. Parameters as for `AbstractA2C`."""

    mode = backups.CUMULATIVE
