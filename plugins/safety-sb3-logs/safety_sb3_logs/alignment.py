"""Whether each cell of a CSV stands under its own name. A cell too few or too many moves all that follow it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.headers import Column

NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,\s]*+(?:[eE][-+\u2212]?\d++)?")
"""Loosely: whatever might be taken as a number."""


class Table(NamedTuple):
    """The rows that hold anything, each with its number in the file."""

    source: str
    separator: str
    header: list[Column]
    rows: list[tuple[str, ...]]
    numbers: list[int]

    def cells(self, i: int) -> list[str]:
        """A column, which is empty where a row ends before it."""
        return [row[i] if i < len(row) else "" for row in self.rows]

    def place(self, row: int, i: int) -> str:
        """Where a cell is, for a message."""
        name = self.header[i].name if i < len(self.header) else ""
        return f"{self.source}, row {self.numbers[row]}, column {name or i + 1}"

    @property
    def n_named(self) -> int:
        """The columns up to the last that has a name."""
        return next(i + 1 for i in reversed(range(len(self.header))) if self.header[i].name or self.header[i].kind)


def require_no_extra_cells(table: Table, last_used: int) -> None:
    """Refuse a row that is longer than the header, unless all that it has in excess is harmless."""
    rows, width, named = table.rows, len(table.header), table.n_named
    # Some programs end each row with a separator.
    is_habit = len({len(row) for row in rows}) == 1 and any("." in cell for row in rows for cell in row)
    for i, row in enumerate(rows):
        is_long = any(row[named:]) or (len(row) > width and not is_habit)
        if any(row[width:]) or (is_long and table.separator == "," and _may_be_split(table, row, last_used)):
            raise s3.ContractError(
                f"{table.place(i, width if any(row[width:]) else named)}: there are more cells than the header has "
                "names. With decimal commas, separate the columns by semicolons; otherwise name the column."
            )


def _may_be_split(table: Table, row: Sequence[str], last_used: int) -> bool:
    """Whether two cells could be one number with a decimal comma, which has pushed a number out of its column."""
    starts = (one.kind != "episode" for one in table.header[: last_used + 1])
    return any(NUMERIC.fullmatch(cell) for cell in row[last_used + 1 :]) and any(
        may_start and re.fullmatch(r"[-+\u2212]?\d+,\d+(?:[eE][-+]?\d+)?", ",".join(pair))
        for may_start, pair in zip(starts, pairwise(row), strict=False)
    )


def require_no_lost_cells(table: Table, last_used: int, is_last: np.ndarray) -> None:
    """Refuse a row that is shorter than the header, unless what it lacks can only be its last cells.

    A row that lacks another cell gets the next column's content as its last value. That goes unnoticed only if the
    content is a number, or if the value is a final action, which is ignored.
    """
    named = table.n_named
    if not (short := [i for i, row in enumerate(table.rows) if len(row) < named]):
        return
    following = [cell for row in table.rows for cell in row[last_used + 1 : named] if cell]
    suspects = short if any(map(NUMERIC.fullmatch, following)) else []
    if table.header[last_used].kind == "action" and any(np.array(table.cells(last_used), object)[is_last]):
        suspects = suspects or [i for i in short if is_last[i]]
    if suspects:
        raise s3.ContractError(
            f"{table.source}, row {table.numbers[suspects[0]]}: the row has fewer cells than the header, so its values "
            "may have moved left. Give it a cell for each column, with an empty one where it has no value."
        )
    if not following and last_used + 1 < named and len(short) == len(table.rows):
        raise s3.ContractError(
            f"{table.place(0, named - 1)}: no row reaches this column, so the header has a name too many, and it could "
            "be any of them. Take the name of the missing column out of the header."
        )
