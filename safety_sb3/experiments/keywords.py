"""The values that a recipe passes on as keywords, in the types that their receiver declares."""

import inspect
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments.yaml_file import Key, MaybeThousands, as_number

Kinds: TypeAlias = tuple[Any, ...]
"""The types that a keyword takes; empty if nothing is known."""

_BY_NAME = {kind.__name__: kind for kind in (bool, int, float, str, Path)}


class BadEntryError(ContractError):
    """A problem with the entry of a recipe at `key`."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def at(*key: Any) -> Iterator[None]:
    """Within the block, an error is about the entry at this key."""
    try:
        yield
    except ContractError as error:
        raise BadEntryError(str(error), (*key, *getattr(error, "key", ()))) from error


def require_known(receiver: str, keywords: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that is not among those known."""
    for key in keywords:
        if key not in known:
            raise BadEntryError(f"{receiver} has no keyword {key!r}.{did_you_mean(key, known)}", (key,))


def declared_by(*receivers: Any) -> dict[str, Kinds]:
    """For each parameter of some functions or classes, its annotated types, or else its default's."""
    return {name: _kinds(p) for receiver in receivers for name, p in inspect.signature(receiver).parameters.items()}


def _kinds(parameter: inspect.Parameter) -> Kinds:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return tuple(_BY_NAME[name] for name in annotation.replace("|", " ").split() if name in _BY_NAME)
    if annotation not in (parameter.empty, Any):
        return (annotation, *get_args(annotation))
    # `mass=1` does not say that the mass is whole.
    return {bool: (bool,), int: (int, float), float: (float,), str: (str,)}.get(type(parameter.default), ())


def takes_text(kinds: Kinds) -> bool:
    """Whether text is among the types."""
    return any(kind in (str, Path, os.PathLike) or get_origin(kind) in (Literal, os.PathLike) for kind in kinds)


def typed(keywords: dict[str, Any], declared: dict[str, Kinds], otherwise: Kinds = ()) -> dict[str, Any]:
    """The keywords, with texts such as `'false'` as what they spell. `2.000` is refused where a count may be meant.

    `otherwise` stands for the types of what is nested, or not declared.
    """

    def one(name: str, value: Any, kinds: Kinds) -> Any:
        if isinstance(value, dict):
            return typed(value, {}, otherwise)
        if isinstance(value, list):
            return [one(name, item, otherwise) for item in value]
        if isinstance(value, str) and not takes_text(kinds):
            value = _spelt(name, value, kinds)
        return _settled(value, kinds) if isinstance(value, MaybeThousands) else value

    result = {}
    for name, value in keywords.items():
        with at(name):
            result[name] = one(name, value, declared.get(name) or otherwise)
    return result


def _spelt(name: str, text: str, kinds: Kinds) -> Any:
    word, is_flag, is_number = text.strip().lower(), bool in kinds, int in kinds or float in kinds
    if is_flag or word in ("true", "false"):
        with suppress(ValidationError):
            return TypeAdapter(bool).validate_python(word)
    if text == "None" or (word in ("none", "null") and (is_flag or is_number)):
        return None
    if (number := as_number(text.strip())) is not None:
        if is_number:
            return number
        warnings.warn(f"{name} is passed on as the text {text!r}. For a number, remove the quotes.", stacklevel=1)
    if is_flag and not is_number:
        raise ContractError(f"{name} is {text!r}, but should be true or false.")
    return text


def _settled(number: MaybeThousands, kinds: Kinds) -> float:
    is_count, may_be_count = int in kinds and float not in kinds, int in kinds or float not in kinds
    if is_count or (may_be_count and number.is_integer()):
        raise ContractError(number.doubt)
    return float(number)
