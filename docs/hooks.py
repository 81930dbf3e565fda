"""Renders the pages' `math` blocks as MathML when the site is built, so that it needs no script from elsewhere."""

import re
from typing import Any

from latex2mathml.converter import convert


def on_page_markdown(markdown: str, **_: Any) -> str:
    """MkDocs calls this with each page's source."""
    return re.sub(r"```math\n(.*?)```", _rendered, markdown, flags=re.DOTALL)


def _rendered(block: re.Match[str]) -> str:
    # As a superscript, a prime is too small to see in most fonts.
    mathml = convert(block[1].replace("'", r"\prime "), display="block")
    return f'<div style="font-size: 1.15em; overflow: auto hidden; padding: 0.6em 0">{mathml}</div>'
