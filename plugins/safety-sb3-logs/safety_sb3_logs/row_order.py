"""What a CSV's time column says of its rows: their order, and where some are lost."""

import re
import warnings
from datetime import UTC, datetime
from unicodedata import normalize

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.alignment import NUMERIC, Table
from safety_sb3_logs.log import last_rows
from safety_sb3_logs.numerals import as_numbers
from safety_sb3_logs.resampling import GAP, usual_step

_UNIT = r"(?:[\W_]+(?:in_)?(?:[nuµm]?s|[nuµm]?secs?|(?:nano|micro|milli)?seconds|utc)\W*)?"
_TIME = re.compile(rf"[\W_]*(?:(?:sim|ros|log|elapsed|date)[\W_]?)?(?:time_?(?:stamp)?|stamp|zeit){_UNIT}")
_PERHAPS_TIME = re.compile(rf"(?:t|ts|elapsed|secs?|seconds|date|(?:time_?)?step|tick|frame|sample){_UNIT}")
_ON_THE_CLOCK = re.compile(r"(?:(\d{1,2}):)?(\d{1,2}):(\d\d(?:[.,]\d+)?)\s*([ap]m)?", re.IGNORECASE)
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")
_DAY = 86_400


def arranged(
    table: Table, episode: np.ndarray, clock: int | None, decimal: str | None, splits: bool = True
) -> tuple[Table, np.ndarray, np.ndarray | None, int | None]:
    """The table and its episodes in the order of time, the rows' times, and their column, which may be given."""
    if clock is None and (clock := _time_column(table, decimal)) is None:
        return table, episode, None, None
    table, order, times = _in_order(table, episode, clock, decimal)
    return table, _split_at_gaps(table, episode[order], times, clock) if splits else episode[order], times, clock


def _time_column(table: Table, decimal: str | None) -> int | None:
    """The first that is named so. A `T` or a `step` may be anything, and counts only if it is evenly spaced."""
    names = {i: one.name for i, one in enumerate(table.header) if not one.kind and any(table.cells(i))}
    if found := [i for i, name in names.items() if _TIME.fullmatch(name)]:
        return found[0]
    for i in (i for i, name in names.items() if _PERHAPS_TIME.fullmatch(name)):
        if (times := _times_in(table, i, decimal)) is not None:
            steps = abs(np.diff(times[~np.isnan(times)]))
            if (usual := usual_step(steps)) and np.mean(abs(steps - usual) <= usual / 4) >= 0.5:
                return i
    return None


def _times_in(table: Table, i: int, decimal: str | None) -> np.ndarray | None:
    """A column of numbers, or of dates or times of day in seconds; NaN where it is empty. None if it is other text."""
    cells = ["" if cell.lower() == "nan" else cell for cell in table.cells(i)]
    if all(map(_is_number, filter(None, cells))):
        others = "\n".join(cell for row in table.rows[:100] for cell in row if NUMERIC.fullmatch(cell))
        return as_numbers({i: cells}, table.separator, decimal, table.place, others)[0][i]
    try:
        dates = [datetime.fromisoformat(cell) if cell else None for cell in cells]
        return np.array([one.replace(tzinfo=one.tzinfo or UTC).timestamp() if one else np.nan for one in dates])
    except ValueError:
        matches = [_ON_THE_CLOCK.search(cell) for cell in cells if cell]
    if not all(matches):
        return None
    # Without the date, whose day and month may stand in either order.
    times = np.full(len(cells), np.nan)
    times[np.array(cells, object) != ""] = np.unwrap([_seconds(*one.groups()) for one in matches if one], period=_DAY)
    return times


def _is_number(cell: str) -> bool:
    return bool(NUMERIC.fullmatch(plain := normalize("NFKC", cell))) and not _DOTTED_DATE.fullmatch(plain)


def _seconds(hours: str | None, minutes: str, seconds: str, half: str | None) -> float:
    hour = int(hours or 0) % 12 + 12 * (half.lower() == "pm") if half else int(hours or 0)
    return 3600 * hour + 60 * int(minutes) + float(seconds.replace(",", "."))


def _in_order(table: Table, episode: np.ndarray, i: int, decimal: str | None) -> tuple[Table, np.ndarray, np.ndarray]:
    """The table with each episode oldest first and no row twice, the rows' places before that, and their times."""
    if (times := _times_in(table, i, decimal)) is None:
        cells = table.cells(i)
        row = next((k for k, cell in enumerate(cells) if cell and not (_is_number(cell) or ":" in cell)), 0)
        raise s3.ContractError(
            f"{table.place(row, i)}: {cells[row][:40]!r} is no time like the others, so the rows' order is unknown. "
            "Write seconds or 2026-01-31 12:00:00.5, or rename the column if it is not the time."
        )
    blocks, turned = np.split(np.arange(len(times)), np.flatnonzero(last_rows(episode))[:-1] + 1), []
    for k, rows in enumerate(blocks):
        known = rows[~np.isnan(times[rows])]
        steps = np.diff(times[known])
        if (steps < 0).any() and (steps > 0).any():
            row = known[1 + np.argmax(steps * steps[steps != 0][0] < 0)]
            raise s3.ContractError(
                f"{table.place(row, i)}: time turns round within an episode. Sort the rows by time, or give each run "
                "its own episode, or rename the column if it is not the time."
            )
        if (steps < 0).any():
            blocks[k] = rows[::-1]
            turned.append(k)
    if turned and str(episode[0]).zfill(20) > str(episode[blocks[turned[-1]][0]]).zfill(20):
        blocks[: turned[-1] + 1] = blocks[turned[-1] :: -1]
    order = np.concatenate(blocks)
    steps = np.diff(times[order])[~last_rows(episode[order])[:-1]]
    if not _is_coarse(steps):
        pairs = zip(order[:-1].tolist(), order[1:].tolist(), np.diff(times[order]) == 0, strict=True)
        order = order[[True, *(not (is_tie and table.rows[a] == table.rows[b]) for a, b, is_tie in pairs)]]
    kept = table._replace(rows=[table.rows[k] for k in order], numbers=[table.numbers[k] for k in order])
    return kept, order, times[order]


def _is_coarse(steps: np.ndarray) -> bool:
    """Whether the clock ticks more slowly than rows come."""
    return (steps == 0).sum() > (steps > 0).sum() / 2


def _split_at_gaps(table: Table, episode: np.ndarray, times: np.ndarray, i: int) -> np.ndarray:
    """The episodes' labels, with a new one after each step that is much longer or shorter than usual."""
    steps = np.where(last_rows(episode)[:-1], np.nan, np.diff(times))
    usual = usual_step(steps)
    # The slack keeps rounding from deciding a step of exactly one and a half.
    is_gap = (steps > GAP * usual * (1 + 1e-6)) | ((steps < usual * (GAP - 1 - 1e-6)) & (not _is_coarse(steps)))
    if not len(gaps := np.flatnonzero(is_gap) + 1):
        return episode
    warnings.warn(
        f"{table.place(gaps[0], i)}: the step is {steps[gaps[0] - 1]:.6g}, and usually {usual:.6g}, so a new episode "
        f"begins there ({len(gaps):,} in all).",
        stacklevel=1,
    )
    episode, ends = episode.copy(), np.flatnonzero(last_rows(episode)) + 1
    first_free = episode.max() + 1 if episode.dtype.kind == "i" else None
    stops = np.minimum(ends[np.searchsorted(ends, gaps, "right")], np.append(gaps[1:], len(episode)))
    for k, (gap, stop) in enumerate(zip(gaps, stops, strict=True)):
        episode[gap:stop] = f"{episode[gap]} from row {table.numbers[gap]}" if first_free is None else first_free + k
    return episode
