"""A CSV that another program wrote, whose columns the user names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs import alignment, csv_file, headers, row_order
from safety_sb3_logs.alignment import Table
from safety_sb3_logs.log import Log, check_rows, last_rows
from safety_sb3_logs.numerals import as_numbers
from safety_sb3_logs.resampling import Plan, Series, margins, resample

_NANOSECONDS = {"s": 1e9, "ms": 1e6, "us": 1e3, "µs": 1e3, "ns": 1.0}
_NAN = re.compile(r"^[-+]?nan$", re.IGNORECASE)
_UNIT = re.compile(r"\s*(?:\[(?![0-9]+\])[^\[\]]*\]|\((?![0-9]+\))[^()]*\))$")


@dataclass
class OwnColumns:
    """The keywords of `read_log` that name columns."""

    obs: Any
    action: Any
    g: Any
    l: Any
    episode: str | None
    time: str | None
    time_unit: str | None
    rate: float | None
    max_age: float | None

    def __post_init__(self) -> None:
        for key in ("obs", "action", "g", "l"):
            if isinstance(given := getattr(self, key), str):
                setattr(self, key, [given])
            elif not callable(given) and key != "l" and (given is None or not len(given)):
                raise s3.ContractError(f"{key} is missing. To use a file's own columns, name obs, action and g.")
        if self.time_unit not in (None, *_NANOSECONDS):
            raise s3.ContractError(f"time_unit={self.time_unit!r} is unknown. Pass s, ms, us or ns.")
        if not ((self.rate is None or 0 < self.rate <= 1e6) and (self.max_age is None or self.max_age > 0)):
            raise s3.ContractError(f"rate={self.rate} and max_age={self.max_age} must be positive hertz and seconds.")

    def read(self, text: str, source: str, decimal: str | None) -> Log:
        """The log in a file's text."""
        given = {key: one for key, one in {"g": self.g, "l": self.l}.items() if one is not None}
        plan = Plan(source, self.rate or 1, self.obs, self.action, given, {})
        wanted = [*plan.names, *(one for one in (self.episode, self.time) if one is not None)]
        table, names = csv_file.foreign_table(text, source, lambda cells: _missing(cells, wanted))
        at = {name: _position(names, name, source) for name in wanted}
        kinds = dict.fromkeys(at.values(), "obs") | {at[name]: "action" for name in self.action}
        if self.episode is not None or _matches(names, "episode"):
            kinds[label := _position(names, self.episode or "episode", source)] = "episode"
        else:
            label = None
        table.header[:] = [one._replace(kind=kinds.get(i, "")) for i, one in enumerate(table.header)]
        alignment.require_no_extra_cells(table, max(kinds))
        episode = np.zeros(len(table.rows), int) if label is None else csv_file.labels_in(table, label)
        alignment.require_no_lost_cells(table, max(kinds), last_rows(episode))
        clock = None if self.time is None else at[self.time]
        table, episode, times, clock = row_order.arranged(table, episode, clock, decimal, splits=self.rate is None)
        cells = {at[name]: [_NAN.sub("", cell) for cell in table.cells(at[name])] for name in plan.names}
        numbers = as_numbers(cells, table.separator, decimal, table.place)[0]
        columns = {name: numbers[at[name]] for name in plan.names}
        if self.rate is not None:
            if clock is None or times is None:
                raise s3.ContractError(f"rate needs the time, and {source} has no column of that name. Pass time=.")
            times = (times - np.nanmin(times)) * self._nanoseconds(table, names[clock], clock)
            ages = {} if self.max_age is None else dict.fromkeys(plan.names, self.max_age)
            return resample(_stretches(episode, times, columns), replace(plan, max_age=ages), [*self.obs, *self.action])
        check_rows(episode, columns, self.action, lambda row, name: table.place(row, at.get(name, label or 0)))
        obs = np.column_stack([columns[name] for name in self.obs])
        found = {key: _margin(one, obs, columns, key) for key, one in given.items()}
        action = np.column_stack([columns[name] for name in self.action])
        return Log(episode, obs, action, **found, names=(*self.obs, *self.action))

    def _nanoseconds(self, table: Table, name: str, i: int) -> float:
        if not alignment.NUMERIC.fullmatch(next(cell for cell in table.cells(i) if cell)):
            return 1e9
        written = re.search(r"[\W_]([nuµm]?s)\W*$", name.lower())
        if (unit := self.time_unit or (written and written[1])) is None:
            raise s3.ContractError(
                f"{table.source}: the column {name} does not give its unit. Pass time_unit: s, ms, us (as PX4) or ns."
            )
        return _NANOSECONDS[unit]


def _margin(given: Sequence[str] | Callable[..., Any], obs: np.ndarray, columns: dict[str, Any], key: str) -> Any:
    return margins(given, obs, key) if callable(given) else np.min([columns[name] for name in given], 0)


def _stretches(episode: np.ndarray, times: np.ndarray, columns: dict[str, np.ndarray]) -> list[dict[str, Series]]:
    """An empty cell is no message, as in a file that has a row for each message of several topics."""

    def series(rows: np.ndarray, column: np.ndarray) -> Series:
        rows = rows[~np.isnan(times[rows] + column[rows])]
        return Series(times[rows], column[rows, None], np.diff(times[rows], prepend=-1) > 0, True)

    blocks = np.split(np.arange(len(times)), np.flatnonzero(last_rows(episode))[:-1] + 1)
    return [{name: series(rows, column) for name, column in columns.items()} for rows in blocks]


def _matches(cells: Sequence[str], name: str) -> list[int]:
    """By the exact name, or else in any letter case, or else without the unit after it."""
    spellings: list[Callable[[str], str]] = [str, lambda text: headers.column(text.lstrip("#% ")).name]
    spellings.append(lambda text: spellings[1](_UNIT.sub("", text)))
    for spell, wanted in zip(spellings, (name, spellings[1](name), spellings[1](name)), strict=True):
        if found := [i for i, cell in enumerate(cells) if spell(cell) == wanted]:
            return found
    return []


def _missing(cells: Sequence[str], wanted: Sequence[str]) -> list[str]:
    return [name for name in wanted if not _matches(cells, name)]


def _position(cells: Sequence[str], name: str, source: str) -> int:
    if len(found := _matches(cells, name)) > 1:
        raise s3.ContractError(f"{source} has {len(found)} columns that could be {name}. Give each its own name.")
    return found[0]
