"""Callbacks that steer training."""

import math
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from safety_sb3.errors import ContractError


class StdCapCallback(BaseCallback):
    """Keeps the exploration noise of PPO or A2C at or below a bound, for every rollout and at the end of training.

    Where the margin is flat, nothing stops an entropy bonus from inflating the noise, and an on-policy value then
    describes a controller much clumsier than the deployed one.

    Args:
        max_std: The highest standard deviation, in the action's units. With gSDE it bounds each entry of the
            exploration matrix.
        verbose: SB3's verbosity level.
    """

    def __init__(self, max_std: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        if not max_std > 0:
            raise ContractError(f"max_std={max_std} is not a standard deviation. Pass a positive number.")
        self.max_std = max_std

    def _cap(self) -> None:
        parameters: list[Any] = [p for name, p in self.model.policy.named_parameters() if name.endswith("log_std")]
        if not parameters:
            raise ContractError(
                f"{type(self.model).__name__} has no log_std parameter to cap. StdCapCallback is for PPO and A2C "
                "with Box actions; bound SAC's noise with max_alpha."
            )
        for log_std in parameters:
            log_std.data.clamp_(max=math.log(self.max_std))

    _on_training_start = _on_rollout_start = _on_training_end = _cap

    def _on_step(self) -> bool:
        return True
