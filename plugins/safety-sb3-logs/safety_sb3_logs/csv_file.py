"""Logs as CSV, as programs and spreadsheets save it."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs import alignment, headers, row_order
from safety_sb3_logs.alignment import Table
from safety_sb3_logs.headers import Column
from safety_sb3_logs.log import Log, check_rows, last_rows
from safety_sb3_logs.numerals import as_numbers

MAX_COLUMNS = 20_000
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_ABOVE_HEADER = 100
_WANTED = (
    "A log has the columns episode, obs_*, action_*, g and optionally l. To use others, name them with obs=, action= "
    "and g= in read_log, or with: safety-sb3 logs convert FILE --obs NAME --action NAME --g NAME --out LOG"
)
Missing = Callable[[Sequence[str]], list[str]]
"""From a line's cells to the wanted columns that it lacks."""
_LOOKS_USEFUL = re.compile(r"(?:observation|act|actions)(?:[\W_\d].*)?|[gl]_x|[gl]\.\d+")


class Layout(NamedTuple):
    """How a file is written, so that rows can be added in kind."""

    width: int
    positions: list[int]
    """Of the episode, and then of each of the log's columns."""
    separator: str = ","
    decimal: str = "."
    newline: str = "\n"
    ends_in_quote: bool = False


def read(text: str, source: str, decimal: str | None) -> tuple[Log, Layout, list[str]]:
    """The log, its layout, and notes on whatever was not plain."""
    first, separator, names, records, ends_in_quote = _parsed(
        text, source, lambda cells: headers.missing(headers.columns(cells)), _WANTED
    )
    headers.require_distinct(names, header := headers.columns(names), f"{source}, row {first}")
    table, n_skipped = _table(header, records, separator, source, len(text))

    at = {kind: headers.positions(names, table.header, kind) for kind in (*headers.NEEDED, "l")}
    has_empty_target = bool(at["l"]) and not any(table.cells(at["l"][0]))
    used = [*at["episode"], *at["obs"], *at["action"], *at["g"], *([] if has_empty_target else at["l"])]
    log, mark, clock = _log(table, used, decimal)
    filled = {i for row in table.rows for i, cell in enumerate(row) if cell} if len(used) < len(names) else set()
    ignored = [table.header[i].name or "(unnamed)" for i in sorted(filled.difference(used, [clock]))]
    if useful := [name for name in ignored if _LOOKS_USEFUL.fullmatch(name)]:
        warnings.warn(
            f"{source}: the columns {', '.join(useful)} are ignored. To use them, name them obs_*, action_*, g or l.",
            stacklevel=1,
        )
    n_short = sum(map(table.n_named.__gt__, map(len, table.rows)))
    notes = {
        f"the header is in row {first}, and what is above it is skipped": first > 1,
        f"its columns are separated by {_SEPARATORS[separator]}": separator != ",",
        "it has decimal commas": mark == ",",
        f"some rows lack their last cells ({n_short})": n_short,
        f"rows that are empty, or hold comments, units or totals, are skipped ({n_skipped})": n_skipped,
        f"the rows are taken in the order of the column {names[clock or 0]}": clock is not None,
        "the column l is empty, so there is no target": has_empty_target,
        f"these columns are ignored: {', '.join(ignored)}": ignored,
    }
    width, newline = max(len(names), len(table.rows[-1])), "\r\n" if "\r\n" in text else "\n"
    layout = Layout(width, used, separator, mark, newline, ends_in_quote)
    return log, layout, [note for note, applies in notes.items() if applies]


def foreign_table(text: str, source: str, missing: Missing) -> tuple[Table, tuple[str, ...]]:
    """The rows under the line that has the user's columns, and that line's cells."""
    _, separator, names, records, _ = _parsed(text, source, missing, "Name columns that it has.")
    header = [one._replace(kind="episode" if one.kind == "episode" else "obs") for one in headers.columns(names)]
    return _table(header, records, separator, source, len(text))[0], names


def _parsed(text: str, source: str, missing: Missing, remedy: str) -> tuple[int, str, tuple[str, ...], list[Any], bool]:
    """The header's row, separator and cells, the records under it, and whether a quote is open at the end."""
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="")
    first, separator = _header_line(islice(lines, _ABOVE_HEADER), source, missing, remedy)
    lines.seek(0)
    # The added line comes back as an empty row, unless a quote is open at the end.
    (_, names), *records = _records(chain(islice(lines, first - 1, None), "\n"), first, separator, source)
    ends_in_quote = not records or bool(records[-1][1])
    names = names[1:] if separator == " " and names[0] == "#" else names
    if absent := missing(names):
        raise s3.ContractError(
            f"{source} has no column {' or '.join(absent)} in row {first}, which has {', '.join(names):.400}. {remedy}"
        )
    return first, separator, names, records if ends_in_quote else records[:-1], ends_in_quote


def _header_line(lines: Iterable[str], source: str, missing: Missing, remedy: str) -> tuple[int, str]:
    """The number and the separator of the first line that has the most of the wanted columns, and then of names."""
    found = []
    for number, line in enumerate(lines, 1):
        if "\0" in line[:4]:
            raise s3.ContractError(f"{source} has NUL characters, as UTF-16 has. Name its encoding with --encoding.")
        for separator in _SEPARATORS if re.search(r"[^\W\d_eE]", line) else ():
            if len(cells := line.split(separator, MAX_COLUMNS)) > MAX_COLUMNS and separator != " ":
                raise s3.ContractError(
                    f"{source}, row {number} has more than {MAX_COLUMNS:,} columns, which is the limit. Save it as NPZ."
                )
            if '"' in line and len(line) < csv.field_size_limit():
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if not (absent := missing(cells := [cell.strip().strip('"') for cell in cells])):
                return number, separator
            if len(absent) < len(missing([])) or (not any(map(alignment.NUMERIC.fullmatch, cells)) and cells[1:]):
                found.append((len(absent), separator == " ", -len(cells), number, separator))
    if not found:
        raise s3.ContractError(f"{source} has no header. {remedy}")
    return min(found)[-2:]


def _records(lines: Iterable[str], first: int, separator: str, source: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each row's number in the file, and its cells."""
    reader, lines_read = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for number, cells in enumerate(reader, first):
            if len(cells) > MAX_COLUMNS:
                raise csv.Error(f"the limit is {MAX_COLUMNS:,} columns")
            if reader.line_num > lines_read + 1:
                _require_closed(cells, separator, f"{source}, row {number}")
                cells = [cell.strip().replace("\n", " ") for cell in cells]
            lines_read = reader.line_num
            # As a tuple, which the garbage collector soon stops visiting.
            yield number, tuple(map(str.strip, cells))
    except csv.Error as error:
        line = first + reader.line_num - 1
        raise s3.ContractError(f"{source}, line {line}: {error}. Check its quotes and its line ending.") from error


def _require_closed(cells: list[str], separator: str, place: str) -> None:
    """A cell may hold a line break, but not what looks like further rows."""
    for column, cell in enumerate(cells, 1):
        if any(line.count(separator) >= len(headers.NEEDED) - 1 for line in cell.splitlines()[1:]):
            raise s3.ContractError(f"{place}, column {column}: a quote runs on over the next rows. Close or remove it.")


def _table(
    header: list[Column], records: list[tuple[int, tuple[str, ...]]], separator: str, source: str, size: int
) -> tuple[Table, int]:
    """The rows of data, and how many others there are."""
    kept = [(number, row) for number, row in records if any(row) and not _is_remark(row)]
    if len(kept) * len(header) > 10 * size:
        raise s3.ContractError(f"{source}: most rows lack most of the header's {len(header):,} cells. Give each all.")
    table = Table(source, separator, header, [row for _, row in kept], [number for number, _ in kept])
    labels = [None, *table.cells(next((i for i, one in enumerate(header) if one.kind == "episode"), 0)), None]
    for i in reversed(range(len(kept))):
        is_alone = labels[i] != labels[i + 1] != labels[i + 2]
        if is_alone and (headers.TOTAL.fullmatch(str(labels[i + 1])) or (i == 0 and _is_units(table))):
            del table.rows[i], table.numbers[i]
    if not table.rows:
        raise s3.ContractError(f"{source} has a header but no rows. Check that it was saved whole.")
    return table, len(records) - len(table.rows)


def _is_remark(row: tuple[str, ...]) -> bool:
    """A comment as NumPy writes it, or the end of a Markdown code fence."""
    return row[0].startswith(("#", "```")) and not any(map(alignment.NUMERIC.fullmatch, row[1:]))


def _is_units(table: Table) -> bool:
    """Whether the first row has words, and no number, where the values belong."""
    cells = [cell for one, cell in zip(table.header, table.rows[0], strict=False) if one.kind not in ("", "episode")]
    return len(table.rows) > 1 and any(cells) and not any(map(alignment.NUMERIC.fullmatch, cells))


def labels_in(table: Table, i: int) -> np.ndarray:
    """Each row's episode."""
    if "" in (cells := table.cells(i)):
        raise s3.ContractError(f"{table.place(cells.index(''), i)}: the value is missing. Fill it in.")
    return headers.labels(cells)


def _log(table: Table, used: list[int], decimal: str | None) -> tuple[Log, str, int | None]:
    """The log in the used columns, of which the first is the episode, its decimal mark, and its time's column."""
    alignment.require_no_extra_cells(table, max(used))
    episode = labels_in(table, used[0])
    alignment.require_no_lost_cells(table, max(used), last_rows(episode))
    table, episode, _, clock = row_order.arranged(table, episode, None, decimal)
    is_last = last_rows(episode)
    texts = {i: table.cells(i) for i in used[1:]}
    at = {kind: [i for i in used if table.header[i].kind == kind] for kind in ("obs", "action", "g", "l")}
    for row in np.flatnonzero(is_last).tolist():
        for i in at["action"]:
            texts[i][row] = ""
    columns, mark = as_numbers(texts, table.separator, decimal, table.place)
    check_rows(episode, columns, set(at["action"]), lambda row, i: table.place(row, used[0] if i is None else i))
    arrays = {kind: np.column_stack([columns[i] for i in found]) for kind, found in at.items() if found}
    return Log(episode, **arrays, names=tuple(table.header[i].name for i in at["obs"] + at["action"])), mark, clock


def whole(log: Log) -> str:
    """A new file's text."""
    d, margins = log.obs.shape[1], ["g"] if log.l is None else ["g", "l"]
    names = ["episode", *headers.cells_for("obs", log.names[:d]), *headers.cells_for("action", log.names[d:]), *margins]
    if len(names) > MAX_COLUMNS:
        raise s3.ContractError(f"The log has {len(names):,} columns, and a CSV at most {MAX_COLUMNS:,}. Use NPZ.")
    layout = Layout(len(names), list(range(len(names))))
    return _written([names], layout) + rows_of(log, layout)


def rows_of(log: Log, layout: Layout) -> str:
    """The log's rows, without a header. Columns that it lacks stay empty."""
    # Between spaces, an empty cell would vanish.
    blank = "nan" if layout.separator == " " else ""
    texts = [
        [blank if x != x else repr(x).replace(".", layout.decimal) for x in column.tolist()]
        for column in log.columns().values()
    ]
    labels = {label: headers.cell_for(label) for label in set(log.episode.tolist())}
    at = dict(zip(layout.positions, [[labels[label] for label in log.episode.tolist()], *texts], strict=True))
    empty = [blank] * len(log.episode)
    return _written(zip(*(at.get(i, empty) for i in range(layout.width)), strict=True), layout)


def _written(rows: Iterable[Iterable[Any]], layout: Layout) -> str:
    csv.writer(out := io.StringIO(), delimiter=layout.separator, lineterminator=layout.newline).writerows(rows)
    return out.getvalue()
