"""What a CSV's column names and episode labels mean, and how ours are written so that they read back as they are."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

import safety_sb3 as s3

NEEDED = ("episode", "obs", "action", "g")
TOTAL = re.compile(r"(?:grand )?(?:total|sum|summe|gesamt|mean|average)s?:?", re.IGNORECASE)
"""The label of a spreadsheet's summary row."""
_ALIASES = {"g_x": "g", "l_x": "l"}
_WHOLE = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0{1,2}|[.,]0{4,})?|([-+]?[0-9]\.[0-9]+[eE][-+]?0?[0-9])")


class Column(NamedTuple):
    """`kind` is episode, obs, action, g or l, and empty for a column that is ignored."""

    kind: str
    name: str


def column(cell: str) -> Column:
    """The meaning of a header's cell."""
    if exact := re.fullmatch(r"(obs|action):(.*)", cell := cell.strip(), re.IGNORECASE):
        return Column(exact[1].lower(), unquote(exact[2]))
    name = re.sub(r"[\s-]+", "_", cell.lower())
    # Other programs write obs.1, obs[1], obs/v or obs1.
    name = re.sub(r"^(obs|action)(?:[./](.+)|_?\[(.+)\]|([0-9]+))$", r"\1_\2\3\4", name)
    if kind := re.fullmatch(r"(obs|action)(?:_.+)?|(episode|g|l)", name):
        return Column(kind[1] or kind[2], name)
    return Column("", name)


def columns(cells: Sequence[str]) -> list[Column]:
    """The meanings of a header's cells. NumPy puts `#` before the first."""
    found = [column(cell.lstrip("# ") if i == 0 else cell) for i, cell in enumerate(cells)]
    free = {alias: kind for alias, kind in _ALIASES.items() if Column(kind, kind) not in found}
    return [Column(free[one.name], one.name) if not one.kind and one.name in free else one for one in found]


def missing(header: Sequence[Column]) -> list[str]:
    """The needed kinds of column that a header lacks."""
    kinds = {one.kind for one in header}
    return [f"{kind}_*" if kind in ("obs", "action") else kind for kind in NEEDED if kind not in kinds]


def require_distinct(cells: Sequence[str], header: Sequence[Column], place: str) -> None:
    """Refuse a column that is there twice. An exact name may repeat, as it may in a `Log`."""
    for one, count in Counter(one for cell, one in zip(cells, header, strict=True) if ":" not in cell).items():
        if one.kind and count > 1:
            raise s3.ContractError(f"{place}: the column {one.name} appears {count} times. Keep one.")


def positions(cells: Sequence[str], header: Sequence[Column], kind: str) -> list[int]:
    """Where the columns of a kind are: numbered ones by their numbers, and named ones as they stand."""
    found = [i for i, one in enumerate(header) if one.kind == kind]
    if all(re.fullmatch(rf"{kind}_[0-9]{{1,9}}", header[i].name) and ":" not in cells[i] for i in found):
        found.sort(key=lambda i: int(header[i].name.rpartition("_")[2]))
    return found


def cells_for(kind: str, names: Sequence[str]) -> list[str]:
    """The header's cells for some names: themselves if they read back, and otherwise `kind:name`."""
    header = [column(name) for name in names]
    reads_back = [header[i].name for i in positions(names, header, kind)] == list(names)
    if reads_back and len(set(names)) == len(names) and all(_escaped(name) == name for name in names):
        return list(names)
    return [f"{kind}:{_escaped(name)}" for name in names]


def _escaped(text: str) -> str:
    """With `%XX` for whatever a reader would strip, or some spreadsheet would take as the end of the cell."""
    text = "".join(c if c.isprintable() and c not in '%;|"' else quote(c, safe="") for c in text)
    return re.sub(r" $|(?<=[ ,])[-+=@]", lambda match: f"%{ord(match[0]):02X}", text)


def labels(cells: list[str]) -> np.ndarray:
    """Whole numbers if all are, however they are spelt, and otherwise texts. An apostrophe marks a text."""
    whole = {cell: _whole(cell) for cell in set(cells)}
    if None not in whole.values():
        return np.array([whole[cell] for cell in cells])
    # A fixed width would let one long label cost its length in every row.
    return np.array([unquote(cell[1:]) if cell[0] == "'" else cell for cell in cells], dtype=object)


def _whole(cell: str) -> int | None:
    if (match := _WHOLE.fullmatch(cell)) is None:
        return None
    return int(match[1]) if match[1] else int(float(cell)) if float(cell).is_integer() else None


def cell_for(label: object) -> object:
    """An episode's label, behind an apostrophe if it would be read as something else, such as a formula."""
    if not isinstance(label, str):
        return label
    is_plain = label[:1].isalnum() and _escaped(label) == label and _whole(label) is None and not TOTAL.fullmatch(label)
    return label if is_plain else f"'{_escaped(label)}"
