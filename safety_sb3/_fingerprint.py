"""Hashes of the data that an object holds, by which a certificate names a controller."""

import hashlib
import inspect
import logging
from collections.abc import Iterator, Mapping, Set
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from safety_sb3.tensor_env import TensorVecEnv

_CHANGES_WITH_USE = (gym.Env, VecEnv, TensorVecEnv, th.optim.Optimizer, Distribution, logging.Logger)
"""Only their classes count. Their state moves without changing what a controller answers."""
_MODULE_PLUMBING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}


def hash_of_data(thing: Any, roots: tuple[type, ...]) -> str:
    """The SHA-256 of its attributes at any depth, and of those of its classes but for the `roots` and their bases."""
    digest = hashlib.sha256()
    for piece in _pieces(thing, {base for root in roots for base in root.__mro__}, ()):
        digest.update(piece.encode() + b";" if isinstance(piece, str) else piece)
    return digest.hexdigest()


def space_as_data(space: gym.Space | None) -> Any:
    """Its bounds or its counts, and any parameters."""
    if isinstance(space, gym.spaces.Dict):
        return {key: space_as_data(part) for key, part in space.items()}
    names = "low", "high", "n", "nvec", "parameters"
    return [np.asarray(getattr(space, name)).tolist() for name in names if hasattr(space, name)]


def layers_of(network: nn.Module) -> list[tuple[str, str, dict[str, Any]]]:
    """The place, class and settings of each layer whose weights do not tell what it does, such as an activation.

    A module that holds others is left out, unless it prints settings of its own through `extra_repr`.
    """
    described = []
    for place, layer in _layers(network, "", set()):
        if type(layer) is nn.Linear or _is_ours(layer):
            continue
        if not list(layer.children()):
            settings = {name: one for name, one in vars(layer).items() if _is_setting(name, one)}
            described.append((place, type(layer).__name__, settings))
        elif printed := layer.extra_repr():
            described.append((place, type(layer).__name__, {"printed": printed}))
    return described


def _layers(module: Any, place: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`. Of a learner's controller only the policy counts, as the rest follows from the weights."""
    if id(module) not in seen:
        seen.add(id(module))
        yield place, module
        is_learned = _is_learned(module) and hasattr(module, "policy")
        for name, child in [("policy", module.policy)] if is_learned else module.named_children():
            yield from _layers(child, f"{place}.{name}".lstrip("."), seen)


def _is_learned(thing: Any) -> bool:
    return hasattr(thing, "as_controller") and hasattr(thing.as_controller(), "design_fingerprint")


def _is_ours(layer: nn.Module) -> bool:
    # What these do follows from their weights, and their names must stay free to change.
    return type(layer).__module__.startswith("safety_sb3.")


def _is_setting(name: str, value: Any) -> bool:
    return name[0] != "_" and name not in ("training", "inplace") and isinstance(value, int | float | str | tuple)


def _pieces(thing: Any, skipped: set[type], within: tuple[int, ...]) -> Iterator[str | bytes]:
    if isinstance(thing, th.Tensor | np.ndarray):
        array = thing.numpy(force=True) if isinstance(thing, th.Tensor) else thing
        yield f"{array.dtype} {array.shape}"
        yield repr(array.tolist()) if array.dtype == object else array.tobytes()
    elif thing is None or isinstance(thing, int | float | str | bytes | np.generic | slice | range | np.dtype):
        yield repr(thing)
    elif inspect.isfunction(thing) or inspect.isbuiltin(thing) or inspect.isclass(thing) or inspect.ismodule(thing):
        yield getattr(thing, "__qualname__", thing.__name__)
    elif id(thing) not in within:
        # Stored certificates have this name for a learner's controller, whatever its class is.
        is_held = isinstance(thing, nn.Module) and _is_learned(thing) and hasattr(thing, "policy")
        yield "LearnerController" if is_held else type(thing).__qualname__
        for name, part in _parts(thing, skipped):
            yield str(name)
            yield from _pieces(part, skipped, (*within, id(thing)))


def _parts(thing: Any, skipped: set[type]) -> list[tuple[Any, Any]]:
    if isinstance(thing, Mapping):
        return sorted(thing.items(), key=lambda item: str(item[0]))
    if isinstance(thing, list | tuple | Set):
        return list(enumerate(sorted(thing, key=repr) if isinstance(thing, Set) else thing))
    if isinstance(thing, partial):
        return [("call", (thing.func, thing.args, thing.keywords))]
    if inspect.ismethod(thing):
        return [(thing.__name__, thing.__self__)]
    if _is_learned(thing):
        return [("weights", thing.as_controller().fingerprint())]
    if isinstance(thing, BaseAlgorithm):
        return [("weights", thing.policy.state_dict())]
    if isinstance(thing, _CHANGES_WITH_USE):
        return []
    found: dict[str, Any] = {}
    for cls in reversed(type(thing).__mro__):
        if cls not in skipped:
            found |= {
                name: one
                for name, one in vars(cls).items()
                if not name.startswith(("__", "_abc")) and not hasattr(one, "__get__")
            }
    found |= getattr(thing, "__dict__", {}) | {
        name: getattr(thing, name, None) for name in getattr(thing, "__slots__", ())
    }
    # A space makes its generator when it is first sampled.
    plumbing = _MODULE_PLUMBING if isinstance(thing, nn.Module) else {"_np_random"}
    return sorted((name, one) for name, one in found.items() if name not in plumbing)
