"""From a name, a file or a mapping, and overrides, to a `Recipe`, with errors that say where."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, get_args

from pydantic import ValidationError

from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments import names, yaml_file
from safety_sb3.experiments.keywords import BadEntryError
from safety_sb3.experiments.recipe import ProtectionRecipe, Recipe, Section
from safety_sb3.experiments.yaml_file import Document
from safety_sb3.registry import REGISTRY, RecipeSpec
from safety_sb3.verify.drivers import NAMED

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Overrides: TypeAlias = Iterable[str] | Mapping[str, Any]
_Kind = TypeVar("_Kind", Recipe, ProtectionRecipe)
_TELLING = ("driver",), ("learner",)
"""The keys that show which command a recipe is for."""


def list_recipes() -> list[str]:
    """The names of the registered recipes, plugins' too, sorted."""
    return sorted(REGISTRY.catalogue().offers[RecipeSpec])


def load_recipe(source: Source, overrides: Overrides = ()) -> Recipe:
    """Read a recipe, and check its keys, its values and the names in it. Modules that it names are imported.

    Args:
        source: A registered name, a YAML file, a mapping or a `Recipe`. A file wins over a name.
        overrides: Texts such as `"hyperparameters.gamma=0.95"`, or a mapping from such keys to values.
    """
    with reading(source, overrides, Recipe) as recipe:
        return recipe


@contextmanager
def reading(source: Source, overrides: Overrides, kind: type[_Kind]) -> Iterator[_Kind]:
    """As `load_recipe`. Within the block, the fault of an entry that only building reveals gets its place too."""
    document, folder = _opened(source)
    _override(document, overrides)
    try:
        _locate(recipe := validated(document, kind), document.data, folder)
        # On the data as written, since validation forgets which numbers might have a thousands separator.
        names.settle(recipe, document.data)
        yield validated(document, kind)
    except BadEntryError as error:
        raise document.fault(error.key, error) from error


def _opened(source: Any) -> tuple[Document, Path]:
    """Its content, and the folder that its paths start from."""
    if isinstance(source, Recipe | Mapping):
        return Document(source, "The recipe"), Path.cwd()
    path, offers = Path(source).expanduser(), REGISTRY.catalogue().offers[RecipeSpec]
    if path.exists() and not path.is_dir():
        return yaml_file.read(path), path.absolute().parent
    if (name := str(source).lower()) in offers:
        return _opened(offers[name].resolve())
    if path.is_dir():
        raise ContractError(f"{path} is a folder. Pass a YAML file, such as a run's recipe.yaml, or a recipe's name.")
    raise ContractError(
        f"{source} is neither a file nor a registered recipe.{did_you_mean(name, offers)} "
        f"The recipes are {', '.join(sorted(offers))}."
    )


def _plain(value: Any) -> Any:
    """A copy in which no two keys share a value, as YAML's aliases do."""
    if isinstance(value, Section):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def assignment(text: str) -> tuple[str, Any]:
    """The two sides of `key=value`. The value is read as YAML."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise ContractError(f"{text!r} is not an override. Write key=value, as in steps=100_000.")
    return key.strip(), yaml_file.parse(value.strip(), text, has_lines=False).data


def _override(document: Document, overrides: Overrides) -> None:
    """Give it data of its own, with other values at some dotted keys."""
    data = document.data = _plain(document.data)
    if not isinstance(data, dict):
        found = "empty" if data is None else "no mapping"
        raise ContractError(
            f"{document.name} is {found}. A recipe is lines of `key: value`, with a space after the colon."
        )
    texts = [overrides] if isinstance(overrides, str) else overrides
    for dotted, value in texts.items() if isinstance(texts, Mapping) else map(assignment, texts):
        *parents, last = key = tuple(dotted.split("."))
        section, place = data, f"In the override of {dotted}"
        for depth, name in enumerate(parents, 1):
            if section.get(name) is None:
                section[name], document.places[key[:depth]] = {}, place
            if not isinstance(section := section[name], dict):
                raise ContractError(f"{place}: {name} has no keys of its own. Give it a whole new value.")
        section[last] = _plain(value)
        document.places = {path: old for path, old in document.places.items() if path[: len(key)] != key} | {key: place}


def validated(document: Document, kind: type[_Kind]) -> _Kind:
    """The recipe, if its keys and values are of the right kinds. Nothing is imported."""
    try:
        return kind.model_validate(document.data)
    except ValidationError as error:
        # A later format explains all else, and a misspelt key explains a missing one.
        problem = min(
            error.errors(),
            key=lambda e: (e["loc"] != ("format_version",), e["type"] != "extra_forbidden", e["loc"] not in _TELLING),
        )
        raise document.fault(problem["loc"], _explained(problem, kind)) from error


def _explained(problem: Any, top: type[Section]) -> str:
    key, kind = problem["loc"], problem["type"]
    dotted = ".".join(map(str, key))
    if kind == "extra_forbidden":
        known = top.model_fields
        for name in key[:-1]:
            section: Any = known[name].annotation
            known = (get_args(section) or [section])[0].model_fields
        hint = did_you_mean(str(key[-1]), known) or f" The keys are {', '.join(known)}."
        if key in _TELLING:
            hint = f" A recipe that has it is for safety-sb3 {'protect' if top is Recipe else 'train'}."
        elif len(key) == 1 and "?" not in hint and top is Recipe:
            hint += f" A keyword of the learner goes under hyperparameters, as hyperparameters.{dotted}."
        return f"unknown key {dotted!r}.{hint}"
    if kind == "missing":
        return f"the key {dotted!r} is missing. Add it."
    if kind == "value_error":
        return f"{dotted}{': ' * bool(key)}{problem['ctx']['error']}"
    wanted = "should be a mapping" if kind in ("model_type", "dict_type") else problem["msg"].removeprefix("Input ")
    return f"{dotted} is {problem['input']!r:.60}, but {wanted}."


def _locate(recipe: Recipe | ProtectionRecipe, data: dict[str, Any], folder: Path) -> None:
    """Give it absolute paths and the folders of the local modules that it names, so that it runs from anywhere."""
    modules = {name for name in _modules(recipe.model_dump(exclude={"file_hashes"})) if len(name) < 80}
    local = [
        str(place)
        for place in (folder, Path.cwd())
        if any((place / f"{name}.py").is_file() or any((place / name).glob("*.py")) for name in modules)
    ]
    given = [os.path.abspath(folder / Path(entry).expanduser()) for entry in recipe.python_path]
    data["python_path"] = list(dict.fromkeys(given or local))
    if isinstance(recipe, Recipe) and recipe.warm_start is not None:
        data["warm_start"]["model"] = _absolute(recipe.warm_start.model, folder)
    # A run's own recipe stays as it was recorded, or its env would count as edited.
    for entry in () if data.get("versions") else _filter_keywords(data):
        entry["shield"] = _absolute(entry["shield"], folder)
    if isinstance(recipe, ProtectionRecipe) and not (names.names_code(recipe.driver) or recipe.driver in NAMED):
        data["driver"] = _absolute(recipe.driver, folder)


def _filter_keywords(value: Any) -> Iterator[dict[str, Any]]:
    """Those of each `with_filter` in some data that names its filter by a path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key == "with_filter" and isinstance(item, dict) and isinstance(item.get("shield"), str):
                yield from () if names.names_code(item["shield"]) else [item]
            else:
                yield from _filter_keywords(item)


def _absolute(model: str, folder: Path) -> str:
    path = Path(model).expanduser()
    return str(folder / path if (folder / path).exists() else path.absolute())


def _modules(value: Any) -> Iterator[str]:
    """The top-level modules that the texts in some data could name."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _modules(item)
    elif isinstance(value, str) and (first := value.replace(":", ".").partition("."))[1] and first[0].isidentifier():
        yield first[0]
