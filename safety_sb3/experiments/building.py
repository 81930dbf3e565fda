"""The envs and the learner of a recipe."""

import atexit
import hashlib
import inspect
import os
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv

from safety_sb3.envs import make_tensor_env
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments import names
from safety_sb3.experiments.keywords import BadEntryError, declared_by
from safety_sb3.experiments.recipe import Recipe, parts_of
from safety_sb3.registry import REGISTRY, EnvSpec, get_learner
from safety_sb3.stepping.batching import BatchedEnv, PlainReward, as_batch, policy_for
from safety_sb3.warm_starts import freeze, warm_start

Wrap = Callable[[Any], Any]
_ONLY_SIMULATORS: dict[str, tuple[Any, BatchedEnv]] = {}
"""By their names, the envs of `one_simulator`, with what they were built from. They last as long as the process."""


def is_tensor(recipe: Recipe) -> bool:
    """Whether the env's registered tensor form is used. Wrappers may be written for one env, and it has no `info`."""
    if recipe.tensor is not None:
        return recipe.tensor and not names.names_code(recipe.env)
    offer = REGISTRY.catalogue().offers[EnvSpec].get(recipe.env)
    return bool(offer and offer.spec.tensor_target) and not (recipe.wrappers or recipe.episode_metrics)


def file_hashes(keywords: dict[str, Any], wrappers: Sequence[Any] = ()) -> dict[str, str]:
    """The SHA-256 of each file that a keyword of an env or a wrapper names, such as a fitted simulator or a filter."""
    hashes, calls = {}, [own for entry in wrappers if isinstance(entry, dict) for own in entry.values() if own]
    values = [value for own in (keywords, *calls) for value in own.values()]
    for path in (value for value in values if isinstance(value, str) and os.path.isfile(value)):
        with open(path, "rb") as file:
            hashes[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _require_same_files(recipe: Recipe) -> None:
    recorded = recipe.file_hashes or {}
    for path, digest in (file_hashes(recipe.env_kwargs, recipe.wrappers) if recorded else {}).items():
        if recorded.get(path, digest) != digest:
            raise ContractError(
                f"{path} has changed since the run began, so this is not the env that it was trained on. Put the "
                "earlier file back, or name that in its place. If the change is meant, set "
                "`file_hashes: {}` in the recipe."
            )


def _built(recipe: Recipe, make: Callable[..., Any], outer: Sequence[Wrap] = ()) -> Any:
    try:
        env = make(**recipe.env_kwargs)
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown and unknown[1] in recipe.env_kwargs:
            hint = did_you_mean(unknown[1], declared_by(make) | names.inner_keywords(make))
            raise BadEntryError(
                f"{recipe.env} has no keyword {unknown[1]!r}.{hint}", ("env_kwargs", unknown[1])
            ) from error
        if "required" not in str(error):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise BadEntryError(f"{recipe.env} needs more env_kwargs: {cause}.", ("env",)) from error
    for wrap in (*map(names.wrapper, recipe.wrappers), *outer):
        env = wrap(env)
    return env


def single_env(recipe: Recipe, outer: Sequence[Wrap] = ()) -> gym.Env:
    """One Gymnasium env, within the recipe's wrappers and then `outer`."""
    names.extend_path(recipe.python_path)
    maker = names.env_maker(recipe.env)
    if makes_batches(maker) or not isinstance(env := _built(recipe, maker, outer), gym.Env):
        raise ContractError(
            f"{recipe.env} did not return a Gymnasium env. To return a batch of envs, let it take num_envs."
        )
    return env


def makes_batches(maker: Callable[..., Any]) -> bool:
    """Whether a factory is to be given the number of copies."""
    return "num_envs" in inspect.signature(maker).parameters


def batch_env(recipe: Recipe, n_envs: int, outer: Sequence[Wrap] = ()) -> BatchedEnv:
    """`n_envs` copies, in the form that the recipe asks for. With `one_simulator`, always the same `recipe.n_envs`."""
    if not recipe.one_simulator:
        return _new_batch(recipe, n_envs, outer)
    settings = recipe.model_dump(include={"env_kwargs", "wrappers", "n_envs", "tensor"})
    if recipe.env not in _ONLY_SIMULATORS:
        env = as_batch(_new_batch(recipe, recipe.n_envs))
        _ONLY_SIMULATORS[recipe.env] = settings, env
        # Whoever asks for an env closes it after use, and this one could not be opened again.
        atexit.register(env.close)
        vars(env)["close"] = lambda: None
    built_with, env = _ONLY_SIMULATORS[recipe.env]
    if built_with != settings:
        raise ContractError(
            f"{recipe.env} can be built only once in a process, and has been, with {built_with}. Start another process."
        )
    return env


def _new_batch(recipe: Recipe, n_envs: int, outer: Sequence[Wrap] = ()) -> BatchedEnv:
    names.extend_path(recipe.python_path)
    _require_same_files(recipe)
    maker = partial(make_tensor_env, recipe.env) if is_tensor(recipe) else names.env_maker(recipe.env)
    if makes_batches(maker):
        return _built(recipe, partial(maker, num_envs=n_envs), outer)
    return DummyVecEnv([lambda: PlainReward(single_env(recipe, outer))] * n_envs)


def for_evaluation(recipe: Recipe) -> Recipe:
    """The recipe with the keywords of its evaluation env, where None leaves one out."""
    keywords = recipe.env_kwargs | recipe.evaluation.env_kwargs
    kept = {key: value for key, value in keywords.items() if recipe.evaluation.env_kwargs.get(key, ...) is not None}
    return recipe.model_copy(update={"env_kwargs": kept})


def evaluation_env(recipe: Recipe, n_episodes: int, outer: Sequence[Wrap] = ()) -> BatchedEnv:
    """The env on which a run is judged, with as many copies as play `n_episodes` quickly."""
    most = 2048 if is_tensor(recipe) else max(recipe.n_envs, 16)
    return batch_env(for_evaluation(recipe), min(n_episodes, most), outer)


def user_env(recipe: Recipe, n_envs: int | None, **env_kwargs: Any) -> Any:
    """The evaluation env with further keywords, as a batch or, without `n_envs`, alone."""
    recipe = for_evaluation(recipe)
    recipe = recipe.model_copy(update={"env_kwargs": recipe.env_kwargs | env_kwargs})
    if n_envs is not None:
        return batch_env(recipe, n_envs)
    _require_same_files(recipe)
    return single_env(recipe)


def new_learner(recipe: Recipe, env: BatchedEnv) -> Any:
    """The untrained learner of a recipe without stages."""
    keywords = {"schedule_steps": recipe.steps} | names.objects(recipe.hyperparameters)
    policy = keywords.pop("policy", policy_for(env := as_batch(env)))
    model = get_learner(str(recipe.learner))(policy, env, seed=recipe.seed, **keywords)
    if (start := recipe.warm_start) is not None:
        path = Path(start.model)
        warm_start(model, path / "model.zip" if path.is_dir() else path, start.parts)
    return with_frozen_parts(recipe, model)


def settings_with_code(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """By learner, the settings of each stage whose hyperparameters name code. A checkpoint has those only as pickle."""
    settings = {}
    for part in (part for part in parts_of(recipe) if names.names_code(part.hyperparameters)):
        with closing(batch_env(part, part.n_envs)) as env:
            settings[str(part.learner)] = new_learner(
                part.model_copy(update={"warm_start": None}), env
            ).saved_settings()
    return settings


def with_frozen_parts(recipe: Recipe, model: Any) -> Any:
    """The model, with the parts frozen that the recipe names. A checkpoint does not say which were."""
    if recipe.warm_start is not None and recipe.warm_start.freeze:
        freeze(model, *recipe.warm_start.freeze)
    return model
