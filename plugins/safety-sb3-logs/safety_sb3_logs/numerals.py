"""Columns of text as numbers, whichever decimal mark a file uses, without guessing."""

import re
from collections.abc import Callable

import numpy as np

import safety_sb3 as s3

Place = Callable[[int, int], str]
_OTHER = {".": ",", ",": "."}
_NAMES = {".": "point", ",": "comma"}
_SPACES = " \u00a0\u202f'\u2019"
# The typographic minus and dash, and the full-width forms that an East Asian keyboard types.
_LOOKALIKES = {0x2212: "-", 0x2013: "-"} | {ord(plain) + 0xFEE0: plain for plain in "+-.,0123456789"}
_LEAD = r"[1-9][0-9]{0,2}"


def _pattern(mark: str, knows_mark: bool) -> str:
    """A number. `1,234` alone has a thousands separator only if the user has said that the mark is the point."""
    own, other = re.escape(mark), re.escape(_OTHER[mark])
    grouped = rf"{_LEAD}(?:[{_SPACES}][0-9]{{3}})+|{_LEAD}(?:{other}[0-9]{{3}})+" + (
        "" if knows_mark else rf"(?={own})"
    )
    whole = rf"(?:[0-9]++|{grouped}|{_LEAD}(?:{other}[0-9]{{3}}){{2,}})"
    return rf"[-+]?(?:{whole}(?:{own}[0-9]*+)?|{own}[0-9]++)(?:[eE][-+]?[0-9]++)?"


def _proofs(mark: str, text: str) -> int:
    """How many cells can only be read with this decimal mark."""
    own = re.escape(mark)
    return len(
        re.findall(rf"^(?![-+]?{_LEAD}{own}[0-9]{{3}}$)[^{own}\n]*+{own}[0-9]++(?:[eE].*)?$", text, re.MULTILINE)
    )


def _in_ascii(text: str) -> str:
    """With plain digits and signs, and a minus that follows its number put before it."""
    text = text.translate(_LOOKALIKES)
    return re.sub(r"^([0-9.,]++)-$", r"-\1", text, flags=re.MULTILINE) if "-\n" in f"{text}\n" else text


def as_numbers(
    columns: dict[int, list[str]], separator: str, decimal: str | None, place: Place, others: str = ""
) -> tuple[dict[int, np.ndarray], str]:
    """The columns, with NaN for an empty cell, and their decimal mark. `others` has more cells that may show it."""
    texts = {name: _in_ascii("\n".join(cells)) for name, cells in columns.items()}
    mark, has_proof = decimal or ".", decimal is not None or separator == ","
    if decimal is None and (not has_proof or any("," in text for text in texts.values())):
        proofs = {mark: sum(_proofs(mark, text) for text in (*texts.values(), others)) for mark in _OTHER}
        mark, has_proof = max(proofs, key=proofs.__getitem__), has_proof or any(proofs.values())
    valid = _pattern(mark, decimal is not None) if has_proof else r"[-+]?[0-9]++(?:[eE][-+]?[0-9]++)?"
    numbers, plain = {}, str.maketrans({mark: "."} | dict.fromkeys(_SPACES + _OTHER[mark]))
    for name, text in texts.items():
        if (bad := re.search(rf"^(?!(?:{valid})?$).*", text, re.MULTILINE)) is not None:
            raise s3.ContractError(f"{place(text.count(chr(10), 0, bad.start()), name)}: {_why(bad[0], mark)}")
        numbers[name] = np.array([cell or "nan" for cell in text.translate(plain).split("\n")], float)
    return numbers, mark


def _why(cell: str, mark: str) -> str:
    if re.fullmatch(rf"[-+]?{_LEAD}[.,][0-9]{{3}}", cell):
        return (
            f"{cell!r} is ambiguous, as its mark may be a decimal mark or a thousands separator. Correct it, or name "
            "the file's decimal mark with --decimal."
        )
    if re.fullmatch(_pattern(_OTHER[mark], True), cell):
        return f"{cell!r} has a decimal {_NAMES[_OTHER[mark]]}, and the file has decimal {_NAMES[mark]}s. Use one kind."
    if re.fullmatch(r"\([0-9.,]++\)", cell):
        return f"{cell[:40]!r} is ambiguous, as brackets may mean a negative number. Write it with or without a minus."
    if re.fullmatch(r"[-+]?[0-9.,]++ ?[^\W\d_][^\d]*", cell):
        return f"{cell[:40]!r} has a unit after its number. Move the unit to the column's name."
    return (
        f"{cell[:40]!r} is not a number. Correct it, or delete the row and give the rest of its episode a new number."
    )
