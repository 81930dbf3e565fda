"""PPO with invalid action masking."""

from typing import Any, ClassVar

import torch as th
from sb3_contrib import MaskablePPO

import safety_sb3 as s3


class AbstractMaskablePPO(s3.OnePlayer, s3.OnPolicyLearner, MaskablePPO):  # type: ignore[misc]
    """MaskablePPO in the mode given as `mode=`, with the parameters of sb3-contrib's and those of every learner.

    The env has a method `action_masks()`; a tensor env's returns a row for each env. The masks hold in training and
    in `safety_sb3.evaluate`, unless the last `learn` had `use_masking=False`. Pass them to `predict` yourself.
    """

    algorithm = "MaskablePPO"
    SAVED_STATE: ClassVar[dict[str, str]] = {"use_masking": "use_masking"}
    use_masking = True

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        self.use_masking = use_masking
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

    def actor_inputs(self, env: Any) -> dict[str, th.Tensor | None]:
        if not self.use_masking:
            return {"action_masks": None}
        is_tensor_env = isinstance(env, s3.TensorVecEnv)
        if not (hasattr(env, "action_masks") if is_tensor_env else env.has_attr("action_masks")):
            raise s3.ContractError(
                "The env has no method action_masks. Add one, as sb3-contrib's ActionMasker does, or train with "
                "learn(..., use_masking=False)."
            )
        groups = s3.action_masks(env)
        masks, is_open = th.cat(groups, dim=1).to(self.device), th.stack([one.any(dim=1) for one in groups]).all(dim=0)
        if not is_open.all():
            # sb3-contrib would choose among the forbidden actions.
            i = int(is_open.int().argmin())
            raise s3.ContractError(f"In env {i}, the mask {masks[i].tolist()} allows no action. End the episode there.")
        return {"action_masks": masks}
