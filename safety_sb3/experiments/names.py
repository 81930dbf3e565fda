"""The things that a recipe names: learners, envs, wrappers, and the classes and objects among keywords."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from types import NoneType
from typing import Any

import gymnasium as gym
import numpy as np
from pydantic import TypeAdapter, ValidationError

from safety_sb3 import wrappers
from safety_sb3.engine import codec
from safety_sb3.engine.keywords import keywords_of
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments.keywords import BadEntryError, Kinds, at, declared_by, require_known, takes_text, typed
from safety_sb3.experiments.recipe import ProtectionRecipe, Recipe, learner_name
from safety_sb3.experiments.yaml_file import MaybeThousands
from safety_sb3.files.moved import MOVED_WRAPPERS
from safety_sb3.registry import REGISTRY, EnvSpec, get_learner, get_mode
from safety_sb3.wrappers.filtered import TaskReward

_CODE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_WRAPPERS = wrappers.__all__
_SET_BY_THE_RUN = {
    "env": "Set env at the top of the recipe.",
    "seed": "Set seed at the top of the recipe.",
    "tensorboard_log": "The run folder has the logs.",
}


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


def inner_keywords(make: Callable[..., Any]) -> dict[str, Kinds]:
    """If it builds an env without any keywords, those of that env's class or system."""
    # An env that needs keywords says so when it is built in earnest.
    with suppress(TypeError, ContractError), closing(make()) as env:
        base = getattr(env, "unwrapped", env)
        return declared_by(type(getattr(base, "system", base)))
    return {}


def typed_for_env(env: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """An env's keywords, in the types that it declares."""
    declared: dict[str, Kinds] = {}
    if doubtful := {key for key, value in keywords.items() if isinstance(value, str | MaybeThousands)}:
        maker = env_maker(env)
        entry = gym.registry[env].entry_point if env in gym.registry else maker
        entry = imported(entry) if isinstance(entry, str) else entry
        # The reference envs are partials that hand their keywords on to an argument.
        declared = declared_by(gym.make, entry, *filter(callable, entry.args if isinstance(entry, partial) else ()))
        # Only a registered simulator is built for this. A user's env may be a real machine.
        if doubtful - declared.keys() and env in REGISTRY.catalogue().offers[EnvSpec]:
            declared = inner_keywords(maker) | declared
    return typed(keywords, declared)


def wrapper(entry: Any) -> Callable[[Any], Any]:
    """What an entry of `wrappers` does to an env."""
    name, function, keywords = _wrapper_call(entry)
    with at(name):
        keywords = objects(keywords)
    return lambda env: function(env, **keywords)


def _typed_wrapper(entry: Any) -> Any:
    name, function, keywords = _wrapper_call(entry)
    with at(name):
        objects(keywords := typed(keywords, declared_by(function)))
    return {name: keywords} if keywords else entry


def _wrapper_call(entry: Any) -> tuple[str, Any, dict[str, Any]]:
    if not (isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1)):
        raise ContractError("a wrapper is a name, or one name with its keywords indented under it.")
    name, keywords = (entry, None) if isinstance(entry, str) else next(iter(entry.items()))
    if not isinstance(keywords := keywords or {}, dict):
        raise ContractError(f"{name} is given {keywords!r}. Give it a mapping of keywords.")
    known = MOVED_WRAPPERS.get(name, name)
    if name not in _WRAPPERS and not re.search("[.:]", name):
        raise ContractError(
            f"no wrapper is named {name!r}.{did_you_mean(name, _WRAPPERS)} Use one of {', '.join(_WRAPPERS)}, "
            "or module:attribute."
        )
    function = getattr(wrappers, known) if known in _WRAPPERS else imported(name)
    function = _with_stored_filter if function is wrappers.with_filter else function
    with at(name):
        _check_call(function, name, keywords, None)
    return name, function, keywords


def _with_stored_filter(
    env: Any, shield: Any, penalty: float = 0.0, intervention_penalty: float = 0.0, reward: Any = "task"
) -> Any:
    """`with_filter`, where a recipe names the filter by its file or its run, or has null to compare with none."""
    if shield is None:
        return TaskReward.around(env, penalty)
    # By name, since a run's filter needs the run's recipe, which needs this module.
    shield = imported("safety_sb3:load_filter")(shield) if isinstance(shield, str | os.PathLike) else shield
    return wrappers.with_filter(env, shield, penalty, intervention_penalty=intervention_penalty, reward=reward)


def _check_call(function: Any, name: str, keywords: dict[str, Any], *leading: Any) -> None:
    signature = inspect.signature(function)
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        require_known(name, keywords, signature.parameters)
    try:
        signature.bind(*leading, **keywords)
    except TypeError as error:
        raise ContractError(f"{name} cannot be called like this: {error}.") from error


def objects(keywords: dict[str, Any]) -> dict[str, Any]:
    """Keywords with the classes, objects and code that their values name."""
    built = {}
    for key, value in keywords.items():
        with at(key):
            built[key] = _object(key, value)
    return built


def _takes_class(key: str) -> bool:
    return key == "activation_fn" or key.endswith("_class")


def _object(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value) if key == "train_freq" else [_object("", item) for item in value]
    if isinstance(value, dict):
        known, name = {cls.__name__: cls for cls in codec.OBJECTS}, next(iter(value), "")
        if len(value) != 1 or not isinstance(value[name], dict) or not name[:1].isupper():
            return objects(value)
        if name not in known:
            raise BadEntryError(f"no class is named {name!r}.{did_you_mean(name, known)}", (name,))
        with at(name):
            _check_call(known[name], name, value[name])
        arguments = {k: np.array(v, np.float32) if isinstance(v, list) else v for k, v in value[name].items()}
        return known[name](**arguments)
    if names_code(value):
        return imported(value)
    if isinstance(value, str) and _takes_class(key):
        classes = {name.rpartition(".")[2]: name for name in reversed(codec.class_names())}
        if (name := value.rpartition(".")[2]) not in classes:
            raise ContractError(
                f"no class is named {value!r}.{did_you_mean(name, classes)} Give yours as module:Class."
            )
        return codec.class_named(classes[name])
    return value


def _typed_keywords(cls: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A learner's keywords, with numbers and flags of the types that its constructors declare."""
    for key in keywords.keys() & _SET_BY_THE_RUN.keys():
        raise BadEntryError(f"{key} cannot be set under hyperparameters. {_SET_BY_THE_RUN[key]}", (key,))
    known = (*cls._keywords(), *get_mode(cls.mode).options)
    require_known(cls.__name__, keywords, [key for key in known if not key.startswith("_")])
    declared = declared_by(*(vars(base)["__init__"] for base in cls.__mro__[::-1] if "__init__" in vars(base)))
    # What is nested goes to networks, optimisers and schedules, which take no numerals as text.
    result = typed(keywords, declared, otherwise=(int, float))
    for key, value in list(result.items()):
        kinds = declared.get(key, ())
        if value is None and NoneType not in kinds:
            del result[key]
        scalar = next((kind for kind in (float, int, bool) if kind in kinds), None)
        if scalar is None or isinstance(value, dict | list | None) or names_code(value):
            continue
        try:
            result[key] = TypeAdapter(scalar).validate_python(value, strict=isinstance(value, bool))
        except ValidationError as error:
            if not (takes_text(kinds) and isinstance(value, str)):
                wanted = {float: "a number", int: "a whole number", bool: "true or false"}[scalar]
                raise BadEntryError(f"{key} is {value!r}, but should be {wanted}.", (key,)) from error
    if isinstance(given := result.get("policy_kwargs"), dict):
        result["policy_kwargs"] = {key: one for key, one in given.items() if one is not None or not _takes_class(key)}
    _check_policy(cls, objects(result))
    return result


def _check_policy(cls: Any, keywords: dict[str, Any]) -> None:
    policy = keywords.get("policy", "MlpPolicy")
    if isinstance(policy, str) and policy not in cls.policy_aliases:
        raise BadEntryError(
            f"no policy is named {policy!r}. Use one of {', '.join(cls.policy_aliases)}, or module:Class.", ("policy",)
        )
    if not isinstance(given := keywords.get("policy_kwargs") or {}, dict):
        raise BadEntryError(f"policy_kwargs is {given!r}, but should be a mapping.", ("policy_kwargs",))
    # A class of the user's may take any keyword.
    if isinstance(policy, str):
        with at("policy_kwargs"):
            require_known(policy, given, keywords_of(cls.policy_aliases[policy]))


def with_evaluation_keywords(recipe: Recipe, keywords: dict[str, Any]) -> Recipe:
    """The recipe with further keywords for its evaluation env, in their types."""
    keywords = recipe.evaluation.env_kwargs | typed_for_env(recipe.env, keywords)
    return recipe.model_copy(update={"evaluation": recipe.evaluation.model_copy(update={"env_kwargs": keywords})})


def settle(recipe: Recipe | ProtectionRecipe, data: dict[str, Any]) -> None:
    """Check that all that a recipe names can be found, and give the keywords in its `data` their types."""
    extend_path(data["python_path"])
    with at("env"):
        env_maker(recipe.env)
    if isinstance(recipe, ProtectionRecipe):
        for name, function in recipe.limits.items():
            with at("limits", name):
                imported(function)
        _settle_section(data, recipe.env, {})
        return
    if recipe.refine is not None and recipe.refine.nominal not in (None, "random", "hostile"):
        with at("refine", "nominal"):
            imported(str(recipe.refine.nominal))
    with at("evaluation"):
        _settle_section(data.get("evaluation") or {}, recipe.env, {})
    _settle_section(data, recipe.env, {})
    if recipe.stages is None:
        return
    given, shared = data.get("hyperparameters") or {}, dict[str, Any]()
    for name, prefix in (("first", "Safety"), ("second", "ReachAvoid")):
        with at("stages", name):
            shared |= _settle_section(stage := data["stages"][name], recipe.env, given)
            if get_mode(get_learner(learner := learner_name(stage["learner"])).mode).prefix != prefix:
                raise BadEntryError(f"the {name} stage needs a {prefix} learner, not {learner}.", ("learner",))
    # One that both stages replace is never used, but is still written out.
    unused = typed({key: value for key, value in given.items() if key not in shared}, {}, (float,))
    data["hyperparameters"] = given | shared | unused


def _settle_section(data: dict[str, Any], env: str, shared: dict[str, Any]) -> dict[str, Any]:
    """Returns the `shared` hyperparameters that it uses. They stay at the top, where an override can reach them."""
    with at("env_kwargs"):
        data["env_kwargs"] = typed_for_env(env, data.get("env_kwargs") or {})
    for i, entry in enumerate(data.get("wrappers") or ()):
        with at("wrappers", i):
            data["wrappers"][i] = _typed_wrapper(entry)
    if data.get("learner") is None:
        return {}
    with at("learner"):
        cls = get_learner(learner_name(data["learner"]))
    with at("hyperparameters"):
        keywords = _typed_keywords(cls, shared | (own := data.get("hyperparameters") or {}))
    data["hyperparameters"] = {key: value for key, value in keywords.items() if key in own}
    return {key: value for key, value in keywords.items() if key not in own}
