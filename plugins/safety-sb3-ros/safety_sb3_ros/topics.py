"""The YAML file that names a robot's topics and fields, for its bags and for the node."""

import dataclasses
import math
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ruamel.yaml import YAML, YAMLError

from safety_sb3_ros.errors import SetupError
from safety_sb3_ros.fields import Field

_MAX_BYTES = 100_000


@dataclass
class Topics:
    """Where a robot's observation and action are. The arguments are the keys of its file.

    Args:
        rate: The steps in a second, which should be the simulator's.
        obs: The observation's fields in order, each as `Field` describes it.
        action: Those of the driver's command.
        g: For bags, fields whose minimum is the safety margin, or a function from rows of observations to margins.
        l: The same for the target margin.
        max_age: The seconds for which a message is held, as one number or by topic.
        clock: `"stamps"` times a message by its header, if that has a stamp, and `"arrival"` never does.
        output: For the node, the topic of the safe command, or one for each topic of `action`. By default that
            topic's name with `_safe` after it.
        emergency_action: What the node sends while it has no usable state. By default the filter's own.
        idle_action: What it proposes to the filter in place of a silent driver. By default the fallback acts.
        parameters: The first value of each of the filter's run-time parameters, by name.
    """

    rate: float
    obs: Any
    action: Any
    g: Any = None
    l: Any = None
    max_age: Any = None
    clock: str = "stamps"
    output: Any = None
    emergency_action: Any = None
    idle_action: Any = None
    parameters: Any = None

    def __post_init__(self) -> None:
        _require(is_number(self.rate) and 0 < self.rate <= 1e6, "rate", self.rate, "positive hertz, such as 50")
        _require(self.clock in ("stamps", "arrival"), "clock", self.clock, "stamps or arrival")
        self.obs, self.action = _fields("obs", self.obs), _fields("action", self.action)
        self.g, self.l = _margin("g", self.g), _margin("l", self.l)
        read = [one for group in (self.obs, self.action, self.g, self.l) if isinstance(group, list) for one in group]
        self.max_age = _by_topic("max_age", self.max_age, read)
        for age in self.max_age.values():
            _require(is_number(age) and age > 0, "max_age", age, "positive seconds, such as 0.1")
        outputs = {one.topic: f"{one.topic}_safe" for one in self.action}
        for topic, name in _by_topic("output", self.output, self.action).items():
            _require(isinstance(name, str) and re.fullmatch(r"/?\w+(/\w+)*", name), "output", name, "a topic's name")
            outputs[topic] = "/" + name.lstrip("/")
        is_apart = len({*outputs.values()} - outputs.keys()) == len(outputs)
        _require(is_apart, "output", self.output, "a topic of its own for each topic of the action")
        self.output = outputs
        self.emergency_action = _numbers("emergency_action", self.emergency_action)
        self.idle_action = _numbers("idle_action", self.idle_action)
        self.parameters = {} if self.parameters is None else self.parameters
        is_usable = isinstance(self.parameters, Mapping) and all(map(is_number, self.parameters.values()))
        _require(is_usable, "parameters", self.parameters, "a number for each name, such as {limit: 0.7}")

    @classmethod
    def load(cls, path: str | os.PathLike[str], **changes: Any) -> "Topics":
        """Read a file of at most 100 kB.

        Args:
            path: The file.
            changes: Values to take in place of the file's.
        """
        with open(path, "rb") as file:
            if len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise SetupError(f"{path} is larger than 100 kB, the limit. Check that it is the right file.")
        try:
            data = YAML(typ="safe", pure=True).load(content)
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            raise SetupError(
                f"{path} is not valid YAML. Save it as UTF-8, with no tabs, non-breaking spaces or lines of backticks, "
                f"and put a field with brackets on a line of its own or in quotes.\n{error}"
            ) from error
        keys = [one.name for one in dataclasses.fields(cls)]
        if not isinstance(data, dict):
            raise SetupError(f"{path} has no keys. Write lines such as 'rate: 50', with a space after the colon.")
        if unknown := [key for key in data if key not in keys]:
            raise SetupError(f"{path} has the unknown key {unknown[0]!r:.60}. The keys are {', '.join(keys)}.")
        given: dict[str, Any] = dict.fromkeys(keys[:3]) | data | changes
        try:
            return cls(**given)
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from error


def _require(holds: Any, key: str, value: Any, wanted: str) -> None:
    if not holds:
        found = "missing" if value is None else "the text " * isinstance(value, str) + reprlib.repr(value)
        raise SetupError(f"{key} is {found}. Give it {wanted}.")


def is_number(value: Any) -> bool:
    """A flag is none."""
    return isinstance(value, Real) and not isinstance(value, bool)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _fields(key: str, given: Any) -> list[Field]:
    texts = _listed(given)
    is_usable = texts and all(isinstance(one, str) for one in texts)
    _require(is_usable, key, given, "at least one field, such as /odom:pose.x, with no space after its colon")
    return [Field(text) for text in texts]


def _margin(key: str, given: Any) -> Any:
    return given if given is None or callable(given) else _fields(key, given)


def _numbers(key: str, given: Any) -> list[float] | None:
    if given is None:
        return None
    is_usable = given != [] and all(is_number(one) and math.isfinite(one) for one in _listed(given))
    _require(is_usable, key, given, "a list of numbers, such as [0.0, -1.5]")
    return [float(one) for one in _listed(given)]


def _by_topic(key: str, given: Any, fields: list[Field]) -> dict[str, Any]:
    known = list(dict.fromkeys(one.topic for one in fields))
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(known, given)
    named = {"/" + str(topic).lstrip("/"): value for topic, value in given.items()}
    _require(named.keys() <= set(known), key, given, f"only topics among {', '.join(known)}")
    return named
