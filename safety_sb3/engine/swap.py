"""Temporary attributes: how SB3's own methods are handed a view or a choice without being copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of `owner` for the length of a `with` block."""
    before = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
