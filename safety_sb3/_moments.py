"""Running mean and variance on a device."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from safety_sb3._torch import widest_float


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen so far, with the attribute names of SB3's `RunningMeanStd`."""

    mean: th.Tensor
    var: th.Tensor

    def __init__(self, shape: tuple[int, ...], device: th.device) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(shape, dtype=widest_float(device), device=device))
        self.register_buffer("var", th.ones_like(self.mean))
        self.count = 0.0

    def update(self, batch: th.Tensor) -> None:
        """Merge a batch of rows in, by the pairwise formula of Chan, Golub and LeVeque."""
        self.count += len(batch)
        weight = len(batch) / self.count
        var, mean = th.var_mean(batch.to(self.mean), dim=0, correction=0)
        shift = mean - self.mean
        self.mean.add_(shift, alpha=weight)
        self.var.lerp_(var, weight).addcmul_(shift, shift, value=weight * (1 - weight))

    # The count is a Python number, so that an update reads nothing back from the device.
    def get_extra_state(self) -> th.Tensor:
        return th.tensor(self.count, dtype=th.float64)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.count = float(state)


def never_varied(moments: dict[str, Any]) -> np.ndarray:
    """Which entries of a normalising wrapper's `mean` and `var`, after `count` rows, were constant but for rounding."""
    mean, var, count = np.asarray(moments["mean"]), np.asarray(moments["var"]), moments["count"]
    # SB3 starts from 1e-4 rows of mean 0 and variance 1, and this is what remains of them.
    prior, rounding = (1 + mean**2) * 1e-4 / max(count, 1), 1e-13 * mean**2
    return np.asarray((var <= rounding) | (np.abs(var - prior) <= rounding + 1e-3 * prior))
