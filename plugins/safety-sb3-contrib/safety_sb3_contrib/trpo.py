"""Trust region policy optimisation."""

from typing import Any

from sb3_contrib import TRPO

import safety_sb3 as s3


class AbstractTRPO(s3.OnePlayer, s3.OnPolicyLearner, TRPO):
    """TRPO in the mode given as `mode=`, with the parameters of sb3-contrib's `TRPO` and those of every learner."""

    algorithm = "TRPO"

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().margin_defaults(env, given)
        return defaults | {"n_critic_updates": defaults["n_epochs"], "cg_max_steps": 10}
