"""A learner's settings as plain JSON. Decoding builds only the classes that are listed here or offered by a plugin."""

import dataclasses
from typing import Any

import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers, noise, torch_layers, utils
from torch import nn

from safety_sb3 import buffers_replay, buffers_rollout
from safety_sb3.engine.defaults import LateDecay
from safety_sb3.files.codec import SPACES, Codec
from safety_sb3.gamma_anneal import GeometricGammaAnneal, StepGammaAnneal
from safety_sb3.hindsight import HindsightReplayBuffer
from safety_sb3.registry import REGISTRY, ClassSpec
from safety_sb3.updates.soap import Soap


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
    **SPACES,
}


def class_names() -> list[str]:
    """Those of `CLASSES`, and then those that plugins offer."""
    return [*CLASSES, *REGISTRY.catalogue().offers[ClassSpec]]


def class_named(name: str) -> type:
    """The class for one of `class_names`. Only now is a plugin's imported."""
    return CLASSES.get(name) or REGISTRY.catalogue().offers[ClassSpec][name].resolve()


class _Settings(Codec):
    def encode(self, value: Any) -> Any:
        if isinstance(value, noise.VectorizedActionNoise):
            return self.encode(value.base_noise)
        if isinstance(value, type):
            for name in (*(name for name, cls in CLASSES.items() if cls is value), value.__name__):
                if name in class_names() and class_named(name) is value:
                    return {"class": name}
        return super().encode(value)

    def decode(self, data: Any) -> Any:
        is_class = isinstance(data, dict) and "class" in data and data["class"] in class_names()
        return class_named(data["class"]) if is_class else super().decode(data)


encode, decode = _Settings(OBJECTS).encode, _Settings(OBJECTS).decode
