"""Temporary attributes: how SB3's own methods are handed a view or a choice without being copied."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of `owner` for the length of a `with` block."""
    before = {name: getattr(owner, name) for name in attributes}
    # A method that was the class's goes back to being the class's, so that a copy of `owner` is not tied to it.
    inherited = {name for name, value in before.items() if inspect.ismethod(value) and name not in vars(owner)}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
        for name in inherited:
            delattr(owner, name)


def has_swapped_methods(owner: Any) -> bool:
    """Whether any method of its class has been replaced on the object itself."""
    return any(inspect.isfunction(getattr(type(owner), name, None)) for name in vars(owner))
