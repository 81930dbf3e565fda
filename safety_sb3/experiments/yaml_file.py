"""YAML as people write it, read as plain data with the line of every key."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SafeConstructor, SafeRepresenter, ScalarNode, Tag, VersionedResolver
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from safety_sb3.errors import ContractError

MAX_BYTES, MAX_VALUES = 1_000_000, 100_000
"""With every alias counted as a copy."""
MAX_LENGTH, MAX_DEPTH = 4096, 32
"""The characters of one value, and how deeply values may be nested."""

Key = tuple[Any, ...]
_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(?:\d[\d_]*+\.?|\.\d)[\d_]*+(?:[eE][-+]?\d++)?$|[-+]?\.(?:inf|Inf|INF)$", re.ASCII)
_WITH_COMMA = re.compile(r"[-+]?[\d.]++(?:,[\d.]++)++(?:[eE][-+]?\d++)?")
_COMMA = "{} has a decimal comma or a thousands separator. Write numbers as 0.99 or 1_000_000, and a list as [1, 2]."
_TOO_DEEP = f"this is nested too deeply, over more than {MAX_DEPTH} levels. Check the brackets."
_TOO_MANY = f"there are more than {MAX_VALUES:,} values or 1 MB once aliases are expanded. Use fewer."
_UNQUOTED = {
    "float": _NUMBER,
    "bool": re.compile("yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF"),
    "null": re.compile("~|null|Null|NULL|"),
    "merge": re.compile("<<"),
}
"""What is not text. YAML 1.1 would take `010` as 8, `1:30` as 90 and `y` as true, and 1.2 would take `off` as text."""


@dataclass
class Document:
    """Plain data, what messages call it, and where each key or list item was written."""

    data: Any
    name: str
    places: dict[Key, str] = field(default_factory=dict)

    def fault(self, key: Key, problem: Any) -> ContractError:
        """An error that begins with the place of the key, or else of the nearest section that holds it."""
        known = (self.places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.places)
        return ContractError(f"{next(known, self.name)}: {problem}")


class MaybeThousands(float):
    """Written like `300.000` or `1.500`, which are whole thousands in much of the world."""

    @property
    def doubt(self) -> str:
        """The cause and the remedy, for a message."""
        return f"{self:.3f} may have a thousands separator. Write {self:g} or {round(1000 * self):_}."


def as_number(text: str) -> int | float | None:
    """The decimal number that a text spells, if any."""
    if len(text) > MAX_LENGTH or not _NUMBER.match(text):
        return None
    text = text.replace("_", "").lower().replace(".inf", "inf")
    if text.lstrip("+-").isdigit():
        return int(text)
    number = MaybeThousands(text) if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", text) else float(text)
    return int(number) if "e" in text and 1 <= abs(number) < 2**53 and number.is_integer() else number


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        return Tag(suffix=_TAG + next((name for name, rule in _UNQUOTED.items() if rule.fullmatch(value)), "str"))


class _Composer(Composer):
    """Stops early, since a megabyte of tiny values would take half a minute to read."""

    _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise MarkedYAMLError(problem=_TOO_MANY, problem_mark=parent.start_mark)
        return super().compose_node(parent, index)


class _Constructor(SafeConstructor):
    def construct_number(self, node: ScalarNode) -> int | float:
        if (number := as_number(self.construct_scalar(node))) is None:
            raise ValueError(f"{node.value[:40]!r} is not a decimal number")
        return number


class _Representer(SafeRepresenter):
    def represent_str(self, data: str) -> Any:
        return self.represent_scalar(_TAG + "str", data, style="'" if _NUMBER.match(data) else None)

    def represent_list(self, data: list[Any]) -> Any:
        is_flat = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence(_TAG + "seq", data, flow_style=is_flat)


_Constructor.add_constructor(_TAG + "float", _Constructor.construct_number)
_Constructor.add_constructor(_TAG + "int", _Constructor.construct_number)
_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(list, _Representer.represent_list)


def dump(data: Any) -> str:
    """Text that `parse` reads back as the same data, as does a reader of YAML 1.1 or 1.2."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.version, yaml.width = _Representer, (1, 1), MAX_BYTES
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text := io.StringIO())
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")


def read(path: Path) -> Document:
    """A file in UTF-8, or in UTF-16 with its byte-order mark."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ContractError(f"{path} is larger than 1 MB, which no recipe needs. Check that it is the right file.")
    return parse(content, str(path))


def parse(content: bytes | str, source: str, has_lines: bool = True) -> Document:
    """The data in a text. Nothing that it names is imported or run."""
    yaml, walk = YAML(typ="safe", pure=True), _Walk(source, has_lines)
    yaml.Resolver, yaml.Composer, yaml.Constructor = _Resolver, _Composer, _Constructor
    yaml.max_depth, yaml.composer.warn_double_anchors = MAX_DEPTH, False
    try:
        if (root := yaml.compose(content)) is None:
            return Document(None, source)
        walk.visit(root, (), ())
        return Document(yaml.constructor.construct_document(root), source, walk.places)
    except ReaderError as error:
        raise ContractError(
            f"{source} is not UTF-8 or UTF-16 text (at position {error.position}). Save it as UTF-8."
        ) from error
    except MarkedYAMLError as error:
        raise ContractError(f"{walk.place(error.problem_mark)}: {_explained(error)}") from error
    except ContractError:
        raise
    except (ValueError, LookupError, AssertionError) as error:
        raise ContractError(
            f"{source} has a value that does not fit its tag, or an unknown %YAML version ({error}). Remove that."
        ) from error


def _explained(error: MarkedYAMLError) -> str:
    problem = f"{error.problem}"
    if isinstance(error, MaxDepthExceededError):
        return _TOO_DEEP
    if problem == _TOO_MANY:
        return problem
    if "'`'" in problem:
        return "there is a backtick, as in a Markdown code fence. Delete the lines of backticks."
    if "'\\t'" in problem:
        return "there is a tab, which YAML does not allow here. Replace it with spaces."
    if "\u00a0" in (text := getattr(error.problem_mark, "buffer", "")):
        line = text.count("\n", 0, text.index("\u00a0")) + 1
        return f"this is not valid YAML, and line {line} has a non-breaking space. Replace it with a plain one."
    if "constructor for the tag" in problem:
        return f"{problem}. A recipe is plain data; name code as module:attribute."
    started = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"this is not valid YAML: {problem}{started}. Check the indentation, quotes and brackets."


def _drop_colon(node: Any) -> bool:
    """Whether it had one. The library takes the colons of `{wall:, dt: 1}` and `[wall:]` as part of the name."""
    if has_one := isinstance(node, ScalarNode) and not node.style and node.value.endswith(":"):
        node.value = node.value[:-1].rstrip()
    return has_one


class _Walk:
    """Notes where each key stands, and refuses what is too large or would be misread. It follows every alias."""

    def __init__(self, source: str, has_lines: bool) -> None:
        self._source, self._has_lines, self._values, self._characters = source, has_lines, 0, 0
        self.places: dict[Key, str] = {}

    def place(self, mark: Any) -> str:
        return f"{self._source}, line {mark.line + 1}" if self._has_lines and mark else self._source

    def _refuse(self, node: Any, problem: str) -> None:
        raise ContractError(f"{self.place(node.start_mark)}: {problem}")

    def _count(self, node: Any, text: str, path: Key) -> None:
        self._values, self._characters = self._values + 1, self._characters + len(text)
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            # An alias has the line of its anchor, so the key at the top is named instead.
            raise ContractError(f"{self.places.get(path[:1], self._source)}: {_TOO_MANY}")
        if len(text) > MAX_LENGTH:
            self._refuse(node, f"a value has more than {MAX_LENGTH:,} characters. Check its quotes.")

    def visit(self, node: Any, path: Key, parents: tuple[Any, ...]) -> None:
        self._count(node, text := node.value if isinstance(node, ScalarNode) else "", path)
        if len(parents) >= MAX_DEPTH:
            self._refuse(node, "this value has an alias to itself. Write it out." if node in parents else _TOO_DEEP)
        if _WITH_COMMA.fullmatch(text):
            self._refuse(node, _COMMA.format(text))
        if isinstance(node, MappingNode):
            self._visit_mapping(node, path, (*parents, node))
        elif not isinstance(node, ScalarNode):
            for i, item in enumerate(node.value):
                if node.flow_style and _drop_colon(item):
                    pair = (item, ScalarNode(_TAG + "null", "", item.end_mark))
                    item = node.value[i] = MappingNode(_TAG + "map", [pair], item.start_mark)
                self.places[(*path, i)] = self.place(item.start_mark)
                self.visit(item, (*path, i), (*parents, node))

    def _visit_mapping(self, node: MappingNode, path: Key, parents: tuple[Any, ...]) -> None:
        # The library looks for no duplicates beside a merge key.
        seen: dict[str, int] = {}
        previous = None
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                self._refuse(key, "a key must be a name. Check the brackets.")
            # Within braces, `gamma: 0,99` is the two keys gamma and 99.
            if isinstance(previous, ScalarNode) and _NUMBER.match(key.value) and value.value == "":
                self._refuse(key, _COMMA.format(f"{previous.value},{key.value}"))
            if node.flow_style and value.value == "":
                _drop_colon(key)
            if key.value in seen:
                self._refuse(
                    key, f"duplicate key {key.value!r}, first given on line {seen[key.value]}. Keep one of them."
                )
            seen[key.value], previous = key.start_mark.line + 1, value
            self.places[(*path, key.value)] = self.place(key.start_mark)
            self._count(key, key.value, path)
            self.visit(value, path if key.tag == _TAG + "merge" else (*path, key.value), parents)
