"""The things that a recipe names: learners, envs, wrappers, and the classes and objects among keywords."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import NoneType
from typing import Any, get_args

import gymnasium as gym
import numpy as np
from pydantic import TypeAdapter, ValidationError

from safety_sb3 import wrappers
from safety_sb3.engine import codec
from safety_sb3.engine.keywords import keywords_of
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments.recipe import Recipe
from safety_sb3.experiments.yaml_file import Key
from safety_sb3.registry import get_learner, get_mode

_CODE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_WRAPPERS = (
    "flatten_actions",
    "incremental_actions",
    "repeat_actions",
    "with_disturbance",
    "with_margins",
    "with_starts",
)
_SET_BY_THE_RUN = {
    "env": "Set env at the top of the recipe.",
    "seed": "Set seed at the top of the recipe.",
    "tensorboard_log": "The run folder has the logs.",
}


class BadEntryError(ContractError):
    """A problem with the entry of a recipe at `key`."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def _at(*key: Any) -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        raise BadEntryError(str(error), (*key, *getattr(error, "key", ()))) from error


def extend_path(folders: list[str]) -> None:
    """Let modules be imported from these folders. Installed ones win."""
    sys.path += [folder for folder in folders if folder not in sys.path]


def imported(name: str) -> Any:
    """The object at `module:attribute` or `module.attribute`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ContractError(
            f"{name} cannot be imported: {error}. Install its module, or put it beside the recipe."
        ) from error


def names_code(value: Any) -> bool:
    """Whether some data holds a `module:attribute`."""
    if isinstance(value, dict | list):
        return any(map(names_code, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_CODE.fullmatch(value))


def env_maker(env: str) -> Callable[..., Any]:
    """What builds one env from keywords."""
    if names_code(env):
        if not callable(factory := imported(env)):
            raise ContractError(f"{env} is {factory!r:.60}, which cannot be called. Name a function or a class.")
        return factory
    if ":" not in env and env not in gym.registry:
        raise ContractError(
            f"no env is registered as {env!r}.{did_you_mean(env, gym.registry)} Give a Gymnasium id or module:factory."
        )
    return partial(gym.make, env)


def wrapper(entry: Any) -> Callable[[Any], Any]:
    """What an entry of `wrappers` does to an env."""
    if not (isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1)):
        raise ContractError("a wrapper is a name, or one name with its keywords indented under it.")
    name, keywords = (entry, None) if isinstance(entry, str) else next(iter(entry.items()))
    if not isinstance(keywords := keywords or {}, dict):
        raise ContractError(f"{name} is given {keywords!r}. Give it a mapping of keywords.")
    if name not in _WRAPPERS and not re.search("[.:]", name):
        raise ContractError(
            f"no wrapper is named {name!r}.{did_you_mean(name, _WRAPPERS)} Use one of {', '.join(_WRAPPERS)}, "
            "or module:attribute."
        )
    function = getattr(wrappers, name) if name in _WRAPPERS else imported(name)
    with _at(name):
        _check_call(function, name, keywords, None)
        keywords = objects(keywords)
    return lambda env: function(env, **keywords)


def _check_call(function: Any, name: str, keywords: dict[str, Any], *leading: Any) -> None:
    signature = inspect.signature(function)
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in keywords.keys() - signature.parameters.keys():
            raise BadEntryError(f"{name} has no keyword {key!r}.{did_you_mean(key, signature.parameters)}", (key,))
    try:
        signature.bind(*leading, **keywords)
    except TypeError as error:
        raise ContractError(f"{name} cannot be called like this: {error}.") from error


def objects(keywords: dict[str, Any]) -> dict[str, Any]:
    """Keywords with the classes, objects and code that their values name."""
    built = {}
    for key, value in keywords.items():
        with _at(key):
            built[key] = _object(key, value)
    return built


def _object(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value) if key == "train_freq" else [_object("", item) for item in value]
    if isinstance(value, dict):
        known, name = {cls.__name__: cls for cls in codec.OBJECTS}, next(iter(value), "")
        if len(value) != 1 or not isinstance(value[name], dict) or not name[:1].isupper():
            return objects(value)
        if name not in known:
            raise BadEntryError(f"no class is named {name!r}.{did_you_mean(name, known)}", (name,))
        with _at(name):
            _check_call(known[name], name, value[name])
        arguments = {k: np.array(v, np.float32) if isinstance(v, list) else v for k, v in value[name].items()}
        return known[name](**arguments)
    if names_code(value):
        return imported(value)
    if isinstance(value, str) and (key == "activation_fn" or key.endswith("_class")):
        classes = {name.rpartition(".")[2]: cls for name, cls in codec.CLASSES.items()}
        if (name := value.rpartition(".")[2]) not in classes:
            raise ContractError(
                f"no class is named {value!r}.{did_you_mean(name, classes)} Give yours as module:Class."
            )
        return classes[name]
    return value


def _typed_keywords(cls: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A learner's keywords, with numbers and flags of the types that its constructors declare."""
    known, typed = [*cls._keywords(), *get_mode(cls.mode).options], dict(keywords)
    declared: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        declared |= getattr(vars(base).get("__init__"), "__annotations__", {})
    for key, value in keywords.items():
        if key in _SET_BY_THE_RUN:
            raise BadEntryError(f"{key} is no hyperparameter. {_SET_BY_THE_RUN[key]}", (key,))
        if key not in known or key.startswith("_"):
            raise BadEntryError(f"{cls.__name__} has no keyword {key!r}.{did_you_mean(key, known)}", (key,))
        kinds = get_args(declared.get(key)) or (declared.get(key),)
        if value is None and NoneType not in kinds:
            del typed[key]
        scalar = next((kind for kind in (float, int, bool) if kind in kinds), None)
        takes_text = any(kind is str or "auto" in get_args(kind) for kind in kinds)
        if scalar is None or isinstance(value, dict | list | None) or names_code(value):
            continue
        try:
            typed[key] = TypeAdapter(scalar).validate_python(value, strict=isinstance(value, bool))
        except ValidationError as error:
            if not (takes_text and isinstance(value, str)):
                wanted = {float: "a number", int: "a whole number", bool: "true or false"}[scalar]
                raise BadEntryError(f"{key} is {value!r}, but should be {wanted}.", (key,)) from error
    _check_policy(cls, objects(typed))
    return typed


def _check_policy(cls: Any, keywords: dict[str, Any]) -> None:
    policy = keywords.get("policy", "MlpPolicy")
    if isinstance(policy, str) and policy not in cls.policy_aliases:
        raise BadEntryError(
            f"no policy is named {policy!r}. Use one of {', '.join(cls.policy_aliases)}, or module:Class.", ("policy",)
        )
    if not isinstance(given := keywords.get("policy_kwargs") or {}, dict):
        raise BadEntryError(f"policy_kwargs is {given!r}, but should be a mapping.", ("policy_kwargs",))
    # A class of the user's may take any keyword.
    known = keywords_of(cls.policy_aliases[policy]) if isinstance(policy, str) else given
    for key in given.keys() - set(known):
        raise BadEntryError(f"{policy} has no keyword {key!r}.{did_you_mean(key, known)}", ("policy_kwargs", key))


def _checked_section(section: Any, shared: dict[str, Any]) -> Any:
    """A recipe or a stage."""
    for i, entry in enumerate(section.wrappers or ()):
        with _at("wrappers", i):
            wrapper(entry)
    if section.learner is None:
        return section
    with _at("learner"):
        cls = get_learner(section.learner)
    with _at("hyperparameters"):
        typed = _typed_keywords(cls, shared | section.hyperparameters)
    return section.model_copy(update={"hyperparameters": typed})


def checked(recipe: Recipe) -> Recipe:
    """The recipe with its hyperparameters in their types, if all that it names can be found."""
    extend_path(recipe.python_path)
    with _at("env"):
        env_maker(recipe.env)
    recipe = _checked_section(recipe, {})
    if (stages := recipe.stages) is None:
        return recipe
    for name, prefix in (("first", "Safety"), ("second", "ReachAvoid")):
        with _at("stages", name):
            stage = _checked_section(getattr(stages, name), recipe.hyperparameters)
            if get_mode(get_learner(stage.learner).mode).prefix != prefix:
                raise BadEntryError(f"the {name} stage needs a {prefix} learner, not {stage.learner}.", ("learner",))
        # What the stages share stays at the top, where an override can still reach it.
        own = {
            key: value for key, value in stage.hyperparameters.items() if key in getattr(stages, name).hyperparameters
        }
        stages = stages.model_copy(update={name: stage.model_copy(update={"hyperparameters": own})})
    return recipe.model_copy(update={"stages": stages})
