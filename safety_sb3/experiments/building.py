"""The envs and the learner of a recipe."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv

from safety_sb3.envs import make_tensor_env
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments import names
from safety_sb3.experiments.recipe import Recipe
from safety_sb3.registry import REGISTRY, EnvSpec, get_learner
from safety_sb3.stepping.batching import BatchedEnv, PlainReward, as_batch, policy_for
from safety_sb3.warm_starts import freeze, warm_start

Wrap = Callable[[Any], Any]


def is_tensor(recipe: Recipe) -> bool:
    """Whether the env's registered tensor form is used. Wrappers may be written for one env, and it has no `info`."""
    if recipe.tensor is not None:
        return recipe.tensor and not names.names_code(recipe.env)
    offer = REGISTRY.catalogue().offers[EnvSpec].get(recipe.env)
    return bool(offer and offer.spec.tensor_target) and not (recipe.wrappers or recipe.episode_metrics)


def _built(recipe: Recipe, make: Callable[..., Any], outer: Sequence[Wrap] = ()) -> Any:
    try:
        env = make(**recipe.env_kwargs)
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown and unknown[1] in recipe.env_kwargs:
            hint = did_you_mean(unknown[1], _keywords_of(make))
            raise names.BadEntryError(
                f"{recipe.env} has no keyword {unknown[1]!r}.{hint}", ("env_kwargs", unknown[1])
            ) from error
        if "required" not in str(error):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise names.BadEntryError(f"{recipe.env} needs more env_kwargs: {cause}.", ("env",)) from error
    for wrap in (*map(names.wrapper, recipe.wrappers), *outer):
        env = wrap(env)
    return env


def _keywords_of(make: Callable[..., Any]) -> list[str]:
    """Those of the maker and, if it builds an env without any, of that env's class or system."""
    makers = [make]
    # This is for a hint beside an error that is about to be raised.
    with suppress(TypeError, ContractError), closing(make()) as env:
        base = getattr(env, "unwrapped", env)
        makers.append(type(getattr(base, "system", base)))
    return [name for maker in makers for name in inspect.signature(maker).parameters]


def single_env(recipe: Recipe, outer: Sequence[Wrap] = ()) -> gym.Env:
    """One Gymnasium env, within the recipe's wrappers and then `outer`."""
    names.extend_path(recipe.python_path)
    maker = names.env_maker(recipe.env)
    if _makes_batches(maker) or not isinstance(env := _built(recipe, maker, outer), gym.Env):
        raise ContractError(
            f"{recipe.env} gives no single Gymnasium env. Return one; a factory of batches must take num_envs."
        )
    return env


def _makes_batches(maker: Callable[..., Any]) -> bool:
    return "num_envs" in inspect.signature(maker).parameters


def batch_env(recipe: Recipe, n_envs: int, outer: Sequence[Wrap] = ()) -> BatchedEnv:
    """`n_envs` copies, in the form that the recipe asks for."""
    names.extend_path(recipe.python_path)
    maker = partial(make_tensor_env, recipe.env) if is_tensor(recipe) else names.env_maker(recipe.env)
    if _makes_batches(maker):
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
    return single_env(recipe) if n_envs is None else batch_env(recipe, n_envs)


def new_learner(recipe: Recipe, env: BatchedEnv) -> Any:
    """The untrained learner of a recipe without stages."""
    keywords = {"schedule_steps": recipe.steps} | names.objects(recipe.hyperparameters)
    policy = keywords.pop("policy", policy_for(env := as_batch(env)))
    model = get_learner(str(recipe.learner))(policy, env, seed=recipe.seed, **keywords)
    if (start := recipe.warm_start) is not None:
        path = Path(start.model)
        warm_start(model, path / "model.zip" if path.is_dir() else path, start.parts)
    return with_frozen_parts(recipe, model)


def with_frozen_parts(recipe: Recipe, model: Any) -> Any:
    """The model, with the parts frozen that the recipe names. A checkpoint does not say which were."""
    if recipe.warm_start is not None and recipe.warm_start.freeze:
        freeze(model, *recipe.warm_start.freeze)
    return model
