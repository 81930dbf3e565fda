"""YAML as people write it, read as plain data with the line of every key."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from safety_sb3.errors import ContractError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
"""With every alias counted as a copy."""

Key = tuple[Any, ...]
_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d+)?$|[-+]?\.(?:inf|Inf|INF)$", re.ASCII)
_WITH_COMMA = re.compile(r"[-+]?[\d.]+(?:,[\d.]+)+(?:[eE][-+]?\d+)?")


class Document(NamedTuple):
    """Plain data, and for the path of each key or list item where it was written, such as `"a.yaml, line 3"`."""

    data: Any
    places: dict[Key, str]


class MaybeThousands(float):
    """Written as `300.000`, which is a round three hundred thousand in much of the world."""


class _Loader(yaml.SafeLoader):
    """Reads numbers in decimal only. PyYAML would take `3e-4` as text, `010` as 8 and `1:30` as 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        text = node.value.replace("_", "").lower().replace(".inf", "inf")
        if text.lstrip("+-").isdigit():
            return int(text)
        number = MaybeThousands(text) if re.fullmatch(r"[1-9]\d{0,2}\.000", text) else float(text)
        return int(number) if "e" in text and 1 <= abs(number) < 2**53 and number.is_integer() else number


_Loader.add_implicit_resolver(_TAG + "float", _NUMBER, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)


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
    except RecursionError as error:
        raise ContractError(f"{source} is nested too deeply, or has an alias to itself. Write it out.") from error
    except ContractError:
        raise
    except (ValueError, LookupError, AttributeError) as error:
        raise ContractError(f"{source} has a value that does not fit its tag ({error}). Remove the tag.") from error


def _explained(error: yaml.MarkedYAMLError) -> str:
    problem = f"{error.problem}"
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
        self._source, self._has_lines, self._count = source, has_lines, 0
        self.places: dict[Key, str] = {}

    def place(self, mark: Any) -> str:
        return f"{self._source}, line {mark.line + 1}" if self._has_lines and mark else self._source

    def visit(self, node: yaml.Node, path: Key) -> None:
        self._count += 1
        if self._count > MAX_VALUES:
            raise ContractError(
                f"{self._source} has more than {MAX_VALUES:,} values once its aliases are expanded. Use fewer aliases."
            )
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
