"""Numbers in a ROS message, named as `/topic:field`. The message may be rclpy's or rosbags'."""

import array
import re
from typing import Any, NamedTuple

import numpy as np

from safety_sb3_ros.errors import SetupError

_NAME = r"[A-Za-z]\w*(?:\[[^\[\]]+\])?"
_FIELD = re.compile(rf"([\w/]+)(?:\[([^\[\]]+)\])?\s*:\s*({_NAME}(?:\.{_NAME})*)")
_ARRAYS = list, np.ndarray, array.array
_NAME_LISTS = "name", "names", "joint_names", "interface_names"
_FARTHEST = {"range": "max_range", "ranges": "range_max"}

Choice = int | slice | tuple[str, ...] | None


class Reading(NamedTuple):
    """What one message says of a field.

    Attributes:
        values: A flat array of floats.
        stamp: The nanoseconds in the nearest header; 0 if there is none.
        frame: That header's frame, as `parent->child` if there is a child.
        order: The names of entries that have names, and were chosen by their position.
        labels: The values' own names, if they have any.
    """

    values: np.ndarray
    stamp: int
    frame: str
    order: tuple[str, ...]
    labels: tuple[str, ...]


class Field:
    """Some numbers of a topic's messages.

    Args:
        text: Such as `/odom:pose.pose.position.x`, `/motors:data[0:4]`, `/joints:position[lift,wrist]`,
            `/tf:transforms[base_link].transform.translation.x`, or `/sonars[front]:range` for one frame's messages.

    Attributes:
        topic: With its leading slash.
        steps: Each attribute on the way, and the index, slice or names that follow it.
    """

    def __init__(self, text: str) -> None:
        if not (isinstance(text, str) and (match := _FIELD.fullmatch(text.strip()))):
            raise SetupError(f"{text!r:.100} names no field. Write TOPIC:FIELD, as in '/joints:position[elbow]'.")
        self.text, self.topic, self._frame = text, "/" + match[1].lstrip("/"), _plain(match[2] or "")
        self.steps = [(name, _choice(inner)) for name, inner in re.findall(r"(\w+)(?:\[(.+?)\])?", match[3])]

    def __str__(self) -> str:
        return self.text

    def read(self, message: Any) -> Reading | None:
        """Its numbers, or None if the message is about other joints or frames.

        As REP 117 has it, a range of +inf becomes the sensor's farthest. One of -inf, "too close", becomes 0.

        Args:
            message: One of the topic's.
        """
        if self._frame and not _is_named(self._frame, _frame_of(message)):
            return None
        part = headed = message
        listed: list[str] = []
        order: list[str] = []
        for name, choice in self.steps:
            owner, part = part, self.attribute(part, name)
            headed, own = owner if hasattr(owner, "header") else headed, names_of(owner)[1]
            listed = own or listed
            names = _entry_names(part, own if name != "points" else [], listed)
            if isinstance(choice, tuple):
                if (found := self._find(choice, names, part, name)) is None:
                    return None
                part, labels = part[found[0]] if len(found) == 1 else [part[i] for i in found], list(choice)
            else:
                part = self._at(part, choice, name)
                labels = names[choice : choice + 1] if isinstance(choice, int) else names[choice or slice(None)]
                order += labels
        if (values := np.ravel(part)).dtype.kind not in "biuf" or not values.size:
            raise SetupError(f"{self} holds no numbers, but {part!r:.100}. Name a field that does.")
        values = values.astype(float)
        if name in _FARTHEST and (farthest := getattr(owner, _FARTHEST[name], 0)) > 0:
            values = np.nan_to_num(values, nan=np.nan, posinf=farthest, neginf=0)
        stamp = getattr(getattr(headed, "header", headed), "stamp", None)
        time = stamp.sec * 10**9 + stamp.nanosec if stamp is not None and hasattr(stamp, "nanosec") else 0
        return Reading(values, time, _frame_of(headed), tuple(order), tuple(labels))

    def require_same(self, first: Reading, later: Reading, by_name: bool) -> None:
        """Refuse readings that may be of different things.

        Args:
            first: An earlier reading.
            later: The present one.
            by_name: Whether to refuse any choice by position among entries that have names.
        """
        if first.order != later.order or (by_name and later.order):
            seen = " and then ".join(dict.fromkeys(", ".join(one.order) or "nothing" for one in (first, later)))
            raise SetupError(
                f"{self} chooses by position, and publishers may list entries in any order. Here it gets {seen:.300}. "
                f"Choose by name, with [{(first.order or later.order)[0]}] in place of the index."
            )
        if first.frame and later.frame and first.frame != later.frame:
            raise SetupError(
                f"{self} mixes the frames {first.frame} and {later.frame}. Name one, as in "
                f"{self.topic}[{first.frame}]:FIELD, or /tf:transforms[PARENT->CHILD]."
            )
        if len(first.values) != len(later.values):
            raise SetupError(f"{self} changes its length. Name the entries, as in {self}[0:2].")

    def attribute(self, owner: Any, name: str) -> Any:
        """A message's field, or an error that lists those it has.

        Args:
            owner: A message, or a part of one.
            name: The field's name.
        """
        declared = getattr(owner, "__dataclass_fields__", None) or getattr(owner, "get_fields_and_field_types", dict)()
        if name not in declared:
            known = ", ".join(key for key in declared if key[0] != "_")
            raise SetupError(f"{self} has no {name!r}. There it has: {known or 'nothing'}.")
        return getattr(owner, name)

    def _find(self, wanted: tuple[str, ...], names: list[str], part: Any, name: str) -> list[int] | None:
        if not (names or (isinstance(part, _ARRAYS) and not len(part))):
            raise SetupError(f"{self}: the message does not name each entry of {name}. Choose by index.")
        found = [[i for i, own in enumerate(names) if _is_named(one, own)] for one in wanted]
        if twice := next((places for places in found if len(places) > 1), None):
            raise SetupError(f"{self} fits {' and '.join(names[i] for i in twice)} in one message. Name just one.")
        return [places[0] for places in found] if all(found) else None

    def _at(self, part: Any, choice: int | slice | None, name: str) -> Any:
        if choice is None:
            return part
        size = len(part) if isinstance(part, _ARRAYS) else 0
        if (choice + 1 if isinstance(choice, int) else choice.stop or size) > size or not size:
            raise SetupError(
                f"{self} asks for more than the {size} entries of {name}. Name fewer, or choose joints by name."
            )
        return part[choice]


def names_of(owner: Any) -> tuple[str | None, list[str]]:
    """The attribute in which a message lists its joints, and that list."""
    return next(((key, own) for key in _NAME_LISTS if isinstance(own := getattr(owner, key, None), list)), (None, []))


def _entry_names(part: Any, beside: list[str], above: list[str]) -> list[str]:
    """An array's entries name themselves, as transforms do, or a list beside or above the array names them."""
    if not (isinstance(part, _ARRAYS) and len(part)):
        return []
    if hasattr(part[0], "child_frame_id"):
        return [_frame_of(one) for one in part]
    if isinstance(getattr(part[0], "name", None), str):
        return [one.name for one in part]
    names = above if np.isscalar(part[0]) else beside
    return [_plain(one) for one in names] if len(names) == len(part) else []


def _frame_of(message: Any) -> str:
    parent = _plain(getattr(getattr(message, "header", None), "frame_id", ""))
    return f"{parent}->{_plain(child)}" if (child := getattr(message, "child_frame_id", "")) else parent


def _is_named(wanted: str, own: str) -> bool:
    return wanted in (own, own.rpartition("->")[2])


def _plain(name: str) -> str:
    """ROS 1 wrote frames with or without a leading slash."""
    return "->".join(part.strip().strip("'\"").lstrip("/") for part in name.split("->"))


def _choice(inner: str) -> Choice:
    if match := re.fullmatch(r"\s*([0-9]*)\s*(?:(:)\s*([0-9]*)\s*)?", inner):
        start, stop = (int(one) if one else None for one in (match[1], match[3]))
        return slice(start, stop) if match[2] else start
    return tuple(map(_plain, inner.split(",")))
