"""Settings and spaces as plain JSON. Decoding builds only the classes that are listed here or offered by a plugin."""

import dataclasses
import math
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers, noise, torch_layers, utils
from torch import nn

from safety_sb3 import buffers_replay, buffers_rollout
from safety_sb3.engine.defaults import LateDecay
from safety_sb3.errors import ContractError
from safety_sb3.gamma_anneal import GeometricGammaAnneal, StepGammaAnneal
from safety_sb3.hindsight import HindsightReplayBuffer
from safety_sb3.registry import REGISTRY, ClassSpec
from safety_sb3.updates.soap import Soap


class NotPlainDataError(Exception):
    """A value holds code, such as a lambda or a class of the user's."""


def _classes(namespace: Any, base: type, prefix: str = "") -> dict[str, type]:
    return {
        prefix + name: cls for name, cls in vars(namespace).items() if isinstance(cls, type) and issubclass(cls, base)
    }


CLASSES = {
    **{name: cls for name, cls in _classes(nn, nn.Module, "nn.").items() if cls.__module__.endswith(".activation")},
    **_classes(th.optim, th.optim.Optimizer, "optim."),
    **_classes(torch_layers, torch_layers.BaseFeaturesExtractor),
    **_classes(buffers, buffers.ReplayBuffer),
    "HerReplayBuffer": HerReplayBuffer,
    "HindsightReplayBuffer": HindsightReplayBuffer,
    "Soap": Soap,
    **_classes(buffers_replay, buffers_replay.ReachAvoidReplayBuffer),
    **_classes(buffers_rollout, buffers_rollout.ModeRolloutBuffer),
}

# For each class whose instances are data: its constructor's parameters, and the attributes that hold them.
OBJECTS: dict[type, dict[str, str]] = {
    **{
        cls: {field.name: field.name for field in dataclasses.fields(cls)}
        for cls in (GeometricGammaAnneal, LateDecay, StepGammaAnneal)
    },
    utils.ConstantSchedule: {"val": "val"},
    utils.FloatSchedule: {"value_schedule": "value_schedule"},
    utils.LinearSchedule: {"start": "start", "end": "end", "end_fraction": "end_fraction"},
    noise.NormalActionNoise: {"mean": "_mu", "sigma": "_sigma"},
    noise.OrnsteinUhlenbeckActionNoise: {
        "mean": "_mu",
        "sigma": "_sigma",
        "theta": "_theta",
        "dt": "_dt",
        "initial_noise": "initial_noise",
    },
    spaces.Box: {"low": "low", "high": "high", "dtype": "dtype"},
    spaces.Discrete: {"n": "n", "dtype": "dtype"},
    spaces.MultiBinary: {"n": "n"},
    spaces.MultiDiscrete: {"nvec": "nvec", "dtype": "dtype"},
}


def class_names() -> list[str]:
    """Those of `CLASSES`, and then those that plugins offer."""
    return [*CLASSES, *REGISTRY.catalogue().offers[ClassSpec]]


def class_named(name: str) -> type:
    """The class for one of `class_names`. Only now is a plugin's imported."""
    return CLASSES.get(name) or REGISTRY.catalogue().offers[ClassSpec][name].resolve()


def encode(value: Any) -> Any:
    """The value as strict JSON data. Anything but a scalar or a list becomes a dict whose first key tells its kind."""
    if isinstance(value, Enum):
        return encode(value.value)
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.dtype | PurePath):
        return str(value)
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value))}
    if isinstance(value, spaces.Dict):
        return {"spaces": encode(dict(value.spaces))}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    if isinstance(value, np.ndarray):
        # An image's bounds are one number.
        entries = value.ravel()[:1] if np.all(value == value.ravel()[:1]) else value.ravel()
        return {"array": encode(entries.tolist()), "shape": list(value.shape), "dtype": str(value.dtype)}
    if isinstance(value, noise.VectorizedActionNoise):
        return encode(value.base_noise)
    if type(value) in OBJECTS:
        arguments = {name: encode(getattr(value, attribute)) for name, attribute in OBJECTS[type(value)].items()}
        return {"object": type(value).__name__, "arguments": arguments}
    for name, cls in CLASSES.items():
        if value is cls:
            return {"class": name}
    if isinstance(value, type) and value.__name__ in class_names() and class_named(value.__name__) is value:
        return {"class": value.__name__}
    raise NotPlainDataError(repr(value))


def decode(data: Any) -> Any:
    """The inverse of `encode`."""
    match data:
        case list():
            return [decode(item) for item in data]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"spaces": subspaces}:
            # A list of pairs keeps its order, which is the order of the networks' inputs.
            return spaces.Dict(list(decode(subspaces).items()))
        case {"dict": items}:
            return {key: decode(item) for key, item in items.items()}
        case {"array": entries, "shape": shape, "dtype": dtype} if np.dtype(dtype).kind in "biuf":
            return np.resize(np.array(decode(entries), dtype), shape)
        case {"class": name} if name in class_names():
            return class_named(name)
        case {"object": name, "arguments": arguments} if cls := {c.__name__: c for c in OBJECTS}.get(name):
            return cls(**{key: decode(arguments[key]) for key in OBJECTS[cls]})
        case dict():
            raise ContractError(
                f"The manifest holds {str(data)[:200]}, which this version does not know. Upgrade safety_sb3, "
                "or install the plugin that offers it."
            )
    return data
