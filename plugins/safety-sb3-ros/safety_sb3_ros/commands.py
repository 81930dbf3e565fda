"""From an action to the messages that carry it."""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from safety_sb3_ros.errors import SetupError
from safety_sb3_ros.fields import Field, names_of


class Commands:
    """Makes new messages, so that nothing the filter has not seen gets through. Fields that are not named stay blank.

    Args:
        fields: The action's.
        kinds: The class of each of their topics' messages.
        size: The action's.
    """

    def __init__(self, fields: Sequence[Field], kinds: Mapping[str, Callable[[], Any]], size: int) -> None:
        self._fields, self._kinds = fields, kinds
        sizes = [_size(one, kinds[one.topic]()) for one in fields]
        if sizes.count(0) == 1:
            sizes[sizes.index(0)] = max(size - sum(sizes), 0)
        if sum(sizes) != size or 0 in sizes:
            raise SetupError(
                f"The filter's action has {size} numbers, which do not fit {', '.join(map(str, fields))}. Name as "
                "many entries, as in data[0:2]."
            )
        self._edges = np.cumsum(sizes)[:-1]
        self.carrying(np.zeros(size))

    def carrying(self, action: np.ndarray) -> dict[str, Any]:
        """A message for each of the driver's topics."""
        messages = {topic: self._kinds[topic]() for topic in dict.fromkeys(one.topic for one in self._fields)}
        for field, values in zip(self._fields, np.split(action, self._edges), strict=True):
            _write(field, messages[field.topic], values)
        return messages


def _place(field: Field, message: Any) -> tuple[Any, Any]:
    """The part of a blank message that has the field, and the field's content."""
    for name, choice in field.steps[:-1]:
        if choice is not None:
            raise SetupError(f"{field} lies in a list of messages, which the node cannot write. Use a flat command.")
        message = field.attribute(message, name)
    content, choice = field.attribute(message, field.steps[-1][0]), field.steps[-1][1]
    is_array = isinstance(content, np.ndarray | array.array)
    if not (is_array or (isinstance(content, int | float) and choice is None)):
        raise SetupError(f"{field} is no number, and no array of numbers. Name a field that is.")
    return message, content


def _size(field: Field, message: Any) -> int:
    """0 where only a message can tell."""
    content, choice = _place(field, message)[1], field.steps[-1][1]
    if isinstance(choice, slice):
        return max((choice.stop or len(content)) - (choice.start or 0), 0)
    return np.size(content) if choice is None else len(choice) if isinstance(choice, tuple) else 1


def _write(field: Field, message: Any, values: np.ndarray) -> None:
    (owner, content), (name, choice) = _place(field, message), field.steps[-1]
    entries = np.atleast_1d(np.array(content))
    if isinstance(choice, tuple):
        key, names = names_of(owner)
        if key is None:
            raise SetupError(f"{field}: the message has no list of names. Choose by index.")
        setattr(owner, key, names := [*names, *(one for one in choice if one not in names)])
        places = [names.index(one) for one in choice]
    else:
        first = (choice.start if isinstance(choice, slice) else choice) or 0
        places = list(range(first, first + len(values)))
    if isinstance(content, np.ndarray) and max(places) >= len(content):
        raise SetupError(f"{field} asks for more than the {len(content)} entries of {name}. Name fewer.")
    entries = np.pad(entries, (0, max(max(places) + 1 - len(entries), 0)))
    entries[places] = values if entries.dtype.kind == "f" else values.round()
    if isinstance(content, array.array):
        setattr(owner, name, array.array(content.typecode, entries.tolist()))
    else:
        setattr(owner, name, entries if np.ndim(content) else entries.item())
