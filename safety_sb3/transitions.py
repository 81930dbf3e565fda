"""The store of real steps that models of the dynamics are fitted to."""

from typing import Any, NamedTuple

import torch as th

from safety_sb3._arrays import Array
from safety_sb3.errors import ContractError

MOST_NUMBERS = 2**26
"""In one table: 256 MB of float32."""
_KEPT = 0.75
"""The share of a full table's rows that stay. Fewer would waste its room, and more would mean copying it often."""


class TransitionBatch(NamedTuple):
    """Steps in the env's units, as arrays or tensors with a row for each.

    Attributes:
        obs: The flat observation before the step. `refine` writes categories one-hot.
        action: The flat action, with any disturbance.
        next_obs: Where the step arrived, before any reset.
        margins: A column for each named margin there, or one for `g`.
        signals: A column for each of the mode's signals there: `l` in reach-avoid, and none in safety.
        ends: Whether the step fails, or the env ends there for another reason than time.
        lost: Whether the env hid where the step arrived, so that `next_obs` means nothing.
        episode: A number that the steps of one episode share.
    """

    obs: Array
    action: Array
    next_obs: Array
    margins: Array
    signals: Array
    ends: Array
    lost: Array
    episode: Array

    def take(self, rows: Any) -> "TransitionBatch":
        """Some of the steps.

        Args:
            rows: A mask, indices or a slice.
        """
        return TransitionBatch(*(column[rows] for column in self))


class Table:
    """Columns of equal length, in bounded memory. When it is full, it thins old and new rows alike."""

    def __init__(self, most_rows: int, most_numbers: float = MOST_NUMBERS) -> None:
        self._most_rows, self._most_numbers, self._share = most_rows, most_numbers, 1.0
        self._chunks: list[list[th.Tensor]] = []
        self._n_rows = 0

    def __len__(self) -> int:
        return self._n_rows

    def add(self, *columns: th.Tensor) -> None:
        """Append rows."""
        self._append(list(columns), self._share)
        width = sum(column.shape[1:].numel() for column in columns)
        while self._n_rows > self._most_rows or self._n_rows * width > self._most_numbers:
            chunks, self._chunks, self._n_rows = self._chunks, [], 0
            self._share *= _KEPT
            while chunks:
                self._append(chunks.pop(), _KEPT)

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


class Transitions:
    """Real steps, in bounded memory. Once it is full, each step that was added has the same chance of being in it.

    Args:
        most_rows: The most steps that it holds.
        most_numbers: The most numbers, over all its columns.
    """

    def __init__(self, most_rows: int = 500_000, most_numbers: float = MOST_NUMBERS) -> None:
        if not (most_rows >= 1 and most_numbers >= 1):
            raise ContractError(f"Pass most_rows and most_numbers of 1 or more, not {most_rows} and {most_numbers}.")
        self._table = Table(most_rows, most_numbers)
        self._widths: list[tuple[int, ...]] = []

    def __len__(self) -> int:
        return len(self._table)

    def add(self, batch: TransitionBatch) -> None:
        """Store a copy of some steps.

        Args:
            batch: Each of its columns is as wide as in the first batch.
        """
        *tables, ends, lost, episode = (th.as_tensor(column).detach().clone() for column in batch)
        # Flags of 0 and 1 would index rows where they should mask them.
        columns = [*tables, ends.bool(), lost.bool(), episode]
        shapes = [tuple(column.shape) for column in columns]
        widths = self._widths or [*((table.shape[1:].numel(),) for table in tables), (), (), ()]
        if shapes != (expected := [(len(columns[0]), *width) for width in widths]):
            raise ContractError(f"The batch's columns have the shapes {shapes}. Pass {expected}.")
        self._widths = widths
        self._table.add(*columns)

    def batch(self) -> TransitionBatch:
        """All that it holds, in the order of adding until it was first full. The tensors are its own, not copies."""
        if not self._widths:
            raise ContractError("These Transitions are empty. Add a batch first.")
        return TransitionBatch(*self._table.columns())
