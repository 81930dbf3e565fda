"""Gradient descent as every fit here does it."""

from collections.abc import Callable, Iterable

import torch as th

from safety_sb3.updates.soap import Soap

BATCH = 512
"""The networks are so small that a smaller batch would save little time."""


class Descent:
    """SOAP, with a learning rate that warms up, holds, and falls to nothing at the end."""

    def __init__(self, parameters: Iterable[th.Tensor], rate: float, momentum: float = 0.95) -> None:
        self._parameters, self._rate, self._n_steps = list(parameters), rate, 0
        self._optimizer = Soap(self._parameters, rate, (momentum, 0.99))

    def step(self, loss: th.Tensor, progress: float) -> None:
        """One step down `loss`, at a share `progress` of the run."""
        self._n_steps += 1
        self._optimizer.param_groups[0]["lr"] = self._rate * min(self._n_steps / 20, 1, 1.5 * (1 - progress) + 0.005)
        self._optimizer.zero_grad()
        loss.backward(inputs=self._parameters)
        self._optimizer.step()


def some_rows(column: th.Tensor, n: int = BATCH) -> th.Tensor:
    """`n` random indices into a column."""
    return th.randint(len(column), (n,), device=column.device)


@th.no_grad()
def in_batches(function: Callable[..., th.Tensor], *columns: th.Tensor, size: int = 1024) -> th.Tensor:
    """The function of many rows, so few at a time that its layers stay in the cache."""
    return th.cat([function(*batch) for batch in zip(*(column.split(size) for column in columns), strict=True)])


def nearness(value: th.Tensor, width: float) -> th.Tensor:
    """A weight that is 1 at the safe set's edge and half of that at `width` from it."""
    return 1 / (1 + (value / width).square())


def quantile_loss(error: th.Tensor, quantile: float, rounding: float) -> th.Tensor:
    """For each entry of prediction minus label, a loss that is least at that quantile. It is rounded near 0."""
    size = th.nn.functional.smooth_l1_loss(error, th.zeros_like(error), reduction="none", beta=rounding)
    return size if quantile == 0.5 else size * th.where(error > 0, 2 * (1 - quantile), 2 * quantile)
