"""Logs as CSV, as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

import charset_normalizer
import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.log import Log, check_rows, last_rows
from safety_sb3_logs.numerals import as_numbers

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ABOVE_HEADER = 100
_KINDS = {"episode": "episode", "obs_*": r"obs(_.+)?", "action_*": r"action(_.+)?", "g": "g"}


class Layout(NamedTuple):
    """How a file is written, so that rows can be added in kind."""

    header: list[str]
    separator: str = ","
    decimal: str = "."
    encoding: str = "utf_8"
    newline: str = "\n"


def read(content: bytes, source: str, decimal: str | None) -> tuple[Log, Layout, list[str]]:
    """The log, its layout, and notes on whatever was not plain."""
    if (decoded := charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0).best()) is None:
        raise s3.ContractError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    lines = io.StringIO(str(decoded).removeprefix("\ufeff"), newline="")
    first, separator, header = _header(list(islice(lines, _ABOVE_HEADER)), source)
    lines.seek(0)
    numbers, rows, n_empty = _rows(islice(lines, first, None), first, separator, header, source)

    width = max(i + 1 for i, name in enumerate(header) if name)
    is_short = [len(row) < width for row in rows]
    rows = [row + ("",) * (len(header) - len(row)) for row in rows]

    def place(row: int, name: str) -> str:
        return f"{source}, row {numbers[row]}, column {name}"

    names = [_ordered([name for name in header if re.fullmatch(_KINDS[kind], name)]) for kind in ("obs_*", "action_*")]
    has_target = "l" in header and any(row[header.index("l")] for row in rows)
    used = ["episode", *names[0], *names[1], "g", *["l"] * has_target]
    cells = {name: [row[i] for row in rows] for name in used for i in [header.index(name)]}
    if "" in cells["episode"]:
        raise s3.ContractError(f"{place(cells['episode'].index(''), 'episode')}: the value is missing. Fill it in.")
    episode = _labels(cells.pop("episode"))
    for row in np.flatnonzero(last_rows(episode)).tolist():
        for name in names[1]:
            if is_short[row] and cells[name][row]:
                raise s3.ContractError(
                    f"{place(row, name)}: the row has fewer cells than the header, so its values may have moved left. "
                    "Give it a cell for each column, with an empty one for the action."
                )
            cells[name][row] = ""
    columns, mark = as_numbers(cells, separator, decimal, place)
    check_rows(episode, columns, place)
    obs, action = (np.column_stack([columns[name] for name in group]) for group in names)
    log = Log(episode, obs, action, columns["g"], columns.get("l"), (*names[0], *names[1]))
    ignored = [name or "(unnamed)" for i, name in enumerate(header) if name not in used and any(row[i] for row in rows)]
    notes = {
        f"it is encoded as {decoded.encoding}": decoded.encoding != "utf_8",
        f"the header is in row {first}, and what is above it is skipped": first > 1,
        f"its columns are separated by {_SEPARATORS[separator]}": separator != ",",
        "it has decimal commas": mark == ",",
        f"some rows lack their last cells ({sum(is_short)})": any(is_short),
        f"empty rows are skipped ({n_empty})": n_empty,
        "the column l is empty, so there is no target": "l" in header and not has_target,
        f"these columns are ignored: {', '.join(ignored)}": ignored,
    }
    encoding = {b"\xff\xfe": "utf_16_le", b"\xfe\xff": "utf_16_be"}.get(content[:2], decoded.encoding)
    layout = Layout(header, separator, mark, encoding, "\r\n" if "\r\n" in lines.getvalue() else "\n")
    return log, layout, [note for note, applies in notes.items() if applies]


def _header(lines: list[str], source: str) -> tuple[int, str, list[str]]:
    """The row that has most of the needed columns: its number, its separator, and its names in lower case."""
    candidates = [
        (number, separator, [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells])
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    ]

    def missing(names: list[str]) -> list[str]:
        return [kind for kind, rule in _KINDS.items() if not any(re.fullmatch(rule, name) for name in names)]

    number, separator, header = min(candidates or [(1, ",", [])], key=lambda candidate: len(missing(candidate[2])))
    if absent := missing(header):
        cause = (
            "has no header" if len(absent) == len(_KINDS) else f"has no column {' or '.join(absent)} in row {number}"
        )
        raise s3.ContractError(f"{source} {cause}. A log has the columns episode, obs_*, action_*, g and optionally l.")
    for name, count in Counter(header).items():
        if count > 1 and (name == "l" or len(missing([name])) < len(_KINDS)):
            raise s3.ContractError(f"{source}, row {number}: the column {name} appears {count} times. Keep one.")
    return number, separator, header


def _rows(
    lines: "islice[str]", above: int, separator: str, header: list[str], source: str
) -> tuple[list[int], list[tuple[str, ...]], int]:
    """The rows that hold anything, with their numbers in the file, and how many do not."""
    reader, width = csv.reader(lines, delimiter=separator, skipinitialspace=True), len(header)
    numbers, rows, n_empty = [], [], 0
    try:
        for number, raw in enumerate(reader, above + 1):
            if reader.line_num + above > number:
                _require_closed(raw, separator, f"{source}, row {number}")
            if not any(cells := [cell.strip().replace("\n", " ") for cell in raw]):
                n_empty += 1
            elif any(cells[width:]):
                raise s3.ContractError(
                    f"{source}, row {number}, column {width + 1}: there are more cells than the header has names. "
                    "With decimal commas, separate the columns by semicolons."
                )
            else:
                numbers.append(number)
                # As a tuple, which the garbage collector soon stops visiting.
                rows.append(tuple(cells))
    except csv.Error as error:
        raise s3.ContractError(f"{source}, line {above + reader.line_num}: {error}. Look for a lone quote.") from error
    if not rows:
        raise s3.ContractError(f"{source} has a header but no rows. Check that it was saved whole.")
    return numbers, rows, n_empty


def _require_closed(cells: list[str], separator: str, place: str) -> None:
    """A cell may hold a line break, but not what looks like further rows."""
    for column, cell in enumerate(cells, 1):
        if any(line.count(separator) >= len(_KINDS) - 1 for line in cell.splitlines()[1:]):
            raise s3.ContractError(f"{place}, column {column}: a quote runs on over the next rows. Close or remove it.")


def _ordered(names: list[str]) -> list[str]:
    """Numbered columns by their numbers, and named ones as they stand."""
    are_numbered = all(re.fullmatch(r"[a-z]+_[0-9]+", name) for name in names)
    return sorted(names, key=lambda name: int(name.rpartition("_")[2])) if are_numbered else names


def _labels(cells: list[str]) -> np.ndarray:
    """Whole numbers if all are, however they are spelt, and otherwise texts."""
    whole = {cell: re.fullmatch(r"([-+]?[0-9]{1,18})(?:[.,]0{1,2}|[.,]0{4,})?", cell) for cell in set(cells)}
    if all(whole.values()):
        return np.array([int(whole[cell][1]) for cell in cells])  # type: ignore[index]
    # A fixed width would let one long label cost its length in every row.
    return np.array(cells, dtype=object)


def rows_of(log: Log, layout: Layout) -> bytes:
    """The log's rows, without a header. Columns that it lacks stay empty."""
    texts = {name: [_text(x, layout.decimal) for x in column.tolist()] for name, column in log.columns().items()}
    texts["episode"], empty = log.episode.tolist(), [""] * len(log.episode)
    writer = csv.writer(out := io.StringIO(), delimiter=layout.separator, lineterminator=layout.newline)
    writer.writerows(zip(*(texts.get(name, empty) for name in layout.header), strict=True))
    return out.getvalue().encode(layout.encoding)


def _text(number: float, decimal: str) -> str:
    return "" if number != number else repr(number).replace(".", decimal)
