"""Columns of text as numbers, whichever decimal mark a file uses, without guessing."""

import re
from collections.abc import Callable

import numpy as np

import safety_sb3 as s3

Place = Callable[[int, str], str]
_OTHER = {".": ",", ",": "."}
_NAMES = {".": "point", ",": "comma"}
_SPACES = " \u00a0\u202f'\u2019"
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


def as_numbers(
    columns: dict[str, list[str]], separator: str, decimal: str | None, place: Place
) -> tuple[dict[str, np.ndarray], str]:
    """The columns, with NaN for an empty cell, and their decimal mark."""
    texts = {name: "\n".join(cells).replace("\u2212", "-") for name, cells in columns.items()}
    mark, has_proof = decimal or ".", decimal is not None or separator == ","
    if decimal is None and (not has_proof or any("," in text for text in texts.values())):
        proofs = {mark: sum(_proofs(mark, text) for text in texts.values()) for mark in _OTHER}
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
    return (
        f"{cell[:40]!r} is not a number. Correct it, or delete the row and give the rest of its episode a new number."
    )
