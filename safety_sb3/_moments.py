"""Running mean and variance on a device."""

import torch as th
from torch import nn


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen so far, with the attribute names of SB3's `RunningMeanStd`."""

    mean: th.Tensor
    var: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(shape, dtype=th.float64))
        self.register_buffer("var", th.ones(shape, dtype=th.float64))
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
