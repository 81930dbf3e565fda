"""The generated files, from their templates. A user's text stays inside its comment or string."""

import re
import textwrap
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from safety_sb3_deploy.program import literal


def _comment(text: str) -> str:
    """One line of ASCII that neither ends a comment, nor opens one, nor holds a trigraph."""
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", text.encode("unicode_escape").decode())


def _string(text: str) -> str:
    plain = re.sub(rb"[^\w .,:+-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="backslashreplace"))
    return f'"{plain.decode()}"'


def _numbers(array: np.ndarray) -> str:
    entries = ", ".join(map(literal if array.dtype.kind == "f" else str, array))
    return textwrap.fill(entries, 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


_TEMPLATES = Environment(
    loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
)
_TEMPLATES.filters |= {"comment": _comment, "string": _string, "numbers": _numbers, "literal": literal}


def render(template: str, **fields: Any) -> str:
    """A template's text, filled in."""
    return _TEMPLATES.get_template(template).render(fields)
