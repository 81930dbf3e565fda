"""YAML as people write it, read as plain data with the line of every key."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from safety_sb3.errors import ContractError

MAX_BYTES = 1_000_000
"""Of the file, and of its values with every alias counted as a copy."""
MAX_VALUES = 100_000
"""With every alias counted as a copy."""
MAX_LENGTH, MAX_DEPTH = 4096, 32
"""The characters of one value, and how deeply values may be nested."""

Key = tuple[Any, ...]
_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(?:\d[\d_]*+\.?|\.\d)[\d_]*+(?:[eE][-+]?\d++)?$|[-+]?\.(?:inf|Inf|INF)$", re.ASCII)
_WITH_COMMA = re.compile(r"[-+]?[\d.]++(?:,[\d.]++)++(?:[eE][-+]?\d++)?")


class Document(NamedTuple):
    """Plain data, and for the path of each key or list item where it was written, such as `"a.yaml, line 3"`."""

    data: Any
    places: dict[Key, str]


class MaybeThousands(float):
    """Written like `300.000` or `1.500`, which are whole thousands in much of the world."""

    @property
    def doubt(self) -> str:
        """The cause and the remedy, for a message."""
        grouped = round(1000 * self)
        return f"{self:.3f} may have a thousands separator. Write {self:g} or {grouped:_}."


def as_number(text: str) -> int | float | None:
    """The decimal number that a text spells, if any."""
    if len(text) > MAX_LENGTH or not _NUMBER.match(text):
        return None
    text = text.replace("_", "").lower().replace(".inf", "inf")
    if text.lstrip("+-").isdigit():
        return int(text)
    number = MaybeThousands(text) if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", text) else float(text)
    return int(number) if "e" in text and 1 <= abs(number) < 2**53 and number.is_integer() else number


class _LimitError(yaml.MarkedYAMLError):
    """A document is past a limit."""


class _Loader(yaml.SafeLoader):
    """Reads numbers in decimal only, and stops at the first value past a limit.

    PyYAML would take `3e-4` as text, `010` as 8 and `1:30` as 90.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, content: bytes | str) -> None:
        super().__init__(content)
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self._count_copy(node := super().compose_node(parent, index), event.start_mark, self._depth + 1)
            return node
        self._depth += 1
        self._count(getattr(event, "value", ""), event.start_mark, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_copy(self, node: Any, mark: Any, depth: int) -> None:
        if node.end_mark is None:
            raise _LimitError(problem="this value has an alias to itself. Write it out.", problem_mark=mark)
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._count(node.value if is_scalar else "", mark, depth)
        for item in () if is_scalar else node.value:
            for child in item if isinstance(item, tuple) else (item,):
                self._count_copy(child, mark, depth + 1)

    def _count(self, text: str, mark: Any, depth: int) -> None:
        self._values, self._characters = self._values + 1, self._characters + len(text)
        if len(text) > MAX_LENGTH:
            problem = f"a value has more than {MAX_LENGTH:,} characters. Check its quotes."
        elif depth > MAX_DEPTH:
            problem = f"this is nested too deeply, over more than {MAX_DEPTH} levels. Check the brackets."
        elif self._values > MAX_VALUES or self._characters > MAX_BYTES:
            problem = f"there are more than {MAX_VALUES:,} values or 1 MB once aliases are expanded. Use fewer."
        else:
            return
        raise _LimitError(problem=problem, problem_mark=mark)

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        if (number := as_number(node.value)) is None:
            raise ValueError(f"{node.value[:40]!r} is not a decimal number")
        return number


_Loader.add_implicit_resolver(_TAG + "float", _NUMBER, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)
_Loader.add_constructor(_TAG + "int", _Loader.construct_number)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take as a number, and writes lists of scalars on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence(_TAG + "seq", data, flow_style=is_flat)


_Dumper.add_implicit_resolver(_TAG + "float", _NUMBER, list("-+.0123456789"))
_Dumper.add_representer(list, _Dumper.represent_list)


def dump(data: Any) -> str:
    """Text that `parse` reads back as the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read(path: Path) -> Document:
    """A file in UTF-8, or in UTF-16 with its byte-order mark."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ContractError(f"{path} is larger than 1 MB, which no recipe needs. Check that it is the right file.")
    return parse(content, str(path))


def parse(content: bytes | str, source: str, has_lines: bool = True) -> Document:
    """The data in a text. Nothing that it names is imported or run."""
    walk = _Walk(source, has_lines)
    try:
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return Document(None, {})
        walk.visit(root, ())
        return Document(loader.construct_document(root), walk.places)
    except yaml.reader.ReaderError as error:
        raise ContractError(
            f"{source} is not UTF-8 or UTF-16 text (at position {error.position}). Save it as UTF-8."
        ) from error
    except yaml.MarkedYAMLError as error:
        raise ContractError(f"{walk.place(error.problem_mark)}: {_explained(error)}") from error
    except ContractError:
        raise
    except (ValueError, LookupError, AttributeError) as error:
        raise ContractError(f"{source} has a value that does not fit its tag ({error}). Remove the tag.") from error


def _explained(error: yaml.MarkedYAMLError) -> str:
    problem = f"{error.problem}"
    if isinstance(error, _LimitError):
        return problem
    if "'`'" in problem:
        return "there is a backtick, as in a Markdown code fence. Delete the lines of backticks."
    if "'\\t'" in problem:
        return "there is a tab, which YAML does not allow here. Replace it with spaces."
    read = (error.problem_mark and error.problem_mark.buffer) or ""
    if "\u00a0" in read:
        line = read.count("\n", 0, read.index("\u00a0")) + 1
        return f"this is not valid YAML, and line {line} has a non-breaking space. Replace it with a plain one."
    if isinstance(error, yaml.constructor.ConstructorError) and "tag" in problem:
        return f"{problem}. A recipe is plain data; name code as module:attribute."
    started = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"this is not valid YAML: {problem}{started}. Check the indentation, quotes and brackets."


class _Walk:
    """Notes where each key stands, and refuses what PyYAML would silently misread."""

    def __init__(self, source: str, has_lines: bool) -> None:
        self._source, self._has_lines = source, has_lines
        self.places: dict[Key, str] = {}

    def place(self, mark: Any) -> str:
        return f"{self._source}, line {mark.line + 1}" if self._has_lines and mark else self._source

    def visit(self, node: yaml.Node, path: Key) -> None:
        if isinstance(node, yaml.MappingNode):
            self._visit_mapping(node, path)
        elif isinstance(node, yaml.SequenceNode):
            for i, item in enumerate(node.value):
                self.places[(*path, i)] = self.place(item.start_mark)
                self.visit(item, (*path, i))
        elif _WITH_COMMA.fullmatch(node.value):
            raise self._comma(node, node.value)

    def _visit_mapping(self, node: yaml.MappingNode, path: Key) -> None:
        seen: dict[str, int] = {}
        previous = None
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ContractError(f"{self.place(key.start_mark)}: a key must be a name. Check the brackets.")
            # Within braces, `gamma: 0,99` is the two keys gamma and 99.
            if isinstance(previous, yaml.ScalarNode) and _NUMBER.match(key.value) and value.value == "":
                raise self._comma(key, f"{previous.value},{key.value}")
            if key.value in seen:
                raise ContractError(
                    f"{self.place(key.start_mark)}: duplicate key {key.value!r}, first given on line "
                    f"{seen[key.value]}. Keep one of them."
                )
            seen[key.value], previous = key.start_mark.line + 1, value
            self.places[(*path, key.value)] = self.place(key.start_mark)
            self.visit(value, path if key.tag == _TAG + "merge" else (*path, key.value))

    def _comma(self, node: yaml.Node, text: str) -> ContractError:
        return ContractError(
            f"{self.place(node.start_mark)}: {text} has a decimal comma or a thousands separator. "
            "Write numbers as 0.99 or 1_000_000, and a list as [1, 2]."
        )
