"""Gradient descent as every fit here does it, and the table that holds their data."""

from collections.abc import Iterable

import torch as th

from safety_sb3.updates.soap import Soap

BATCH = 512
_MOST_ENTRIES = 2**26
"""The numbers in one table: 256 MB."""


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


class Table:
    """Columns of equal length, in bounded memory. When it is full, it thins old and new rows alike."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows, self._share = most_rows, 1.0
        self._chunks: list[list[th.Tensor]] = []
        self._n_rows = 0

    def __len__(self) -> int:
        return self._n_rows

    def add(self, *columns: th.Tensor) -> None:
        """Append rows."""
        self._append(list(columns), self._share)
        width = sum(column.shape[1:].numel() for column in columns)
        while self._n_rows > min(self._most_rows, _MOST_ENTRIES // width):
            chunks, self._chunks, self._n_rows = self._chunks, [], 0
            self._share *= 0.75
            while chunks:
                self._append(chunks.pop(), 0.75)

    def _append(self, columns: list[th.Tensor], share: float) -> None:
        if share < 1:
            kept = (th.rand(len(columns[0])) < share).nonzero()[:, 0].to(columns[0].device)
            columns = [column[kept] for column in columns]
        self._chunks.append(columns)
        self._n_rows += len(columns[0])

    def columns(self) -> list[th.Tensor]:
        """All rows."""
        if len(self._chunks) > 1:
            self._chunks = [[th.cat(pieces) for pieces in zip(*self._chunks, strict=True)]]
        return self._chunks[0]


def some_rows(column: th.Tensor, n: int = BATCH) -> th.Tensor:
    """`n` random indices into a column."""
    return th.randint(len(column), (n,), device=column.device)


def nearness(value: th.Tensor, width: float) -> th.Tensor:
    """A weight that is 1 at the safe set's edge and half of that at `width` from it."""
    return 1 / (1 + (value / width).square())


def quantile_loss(error: th.Tensor, quantile: float, rounding: float) -> th.Tensor:
    """For each entry of prediction minus label, a loss that is least at that quantile. It is rounded near 0."""
    size = th.nn.functional.smooth_l1_loss(error, th.zeros_like(error), reduction="none", beta=rounding)
    return size if quantile == 0.5 else size * th.where(error > 0, 2 * (1 - quantile), 2 * quantile)
