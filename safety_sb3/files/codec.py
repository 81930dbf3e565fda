"""Settings and spaces as plain JSON. Decoding builds only the classes that it is given."""

import math
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3._parameters import BoxWithParameters
from safety_sb3.errors import ContractError

SPACES: dict[type, dict[str, str]] = {
    spaces.Box: {"low": "low", "high": "high", "dtype": "dtype"},
    BoxWithParameters: {"low": "low", "high": "high", "dtype": "dtype", "parameters": "parameters"},
    spaces.Discrete: {"n": "n", "dtype": "dtype"},
    spaces.MultiBinary: {"n": "n"},
    spaces.MultiDiscrete: {"nvec": "nvec", "dtype": "dtype"},
}


class NotPlainDataError(Exception):
    """A value holds code, such as a lambda or a class of the user's."""


class Codec:
    """Between values and strict JSON data. Anything but a scalar or a list is a dict whose first key tells its kind.

    Args:
        objects: For each class whose instances are data: its constructor's parameters, and the attributes that hold
            them.
    """

    def __init__(self, objects: Mapping[type, dict[str, str]] = SPACES) -> None:
        self._objects = objects

    def encode(self, value: Any) -> Any:
        """The value as data."""
        if isinstance(value, Enum):
            return self.encode(value.value)
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.dtype | PurePath):
            return str(value)
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, spaces.Dict):
            return {"spaces": self.encode(dict(value.spaces))}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.encode(item) for key, item in value.items()}}
        if isinstance(value, np.ndarray):
            # An image's bounds are one number.
            entries = value.ravel()[:1] if np.all(value == value.ravel()[:1]) else value.ravel()
            return {"array": self.encode(entries.tolist()), "shape": list(value.shape), "dtype": str(value.dtype)}
        if (attributes := self._objects.get(type(value))) is not None:
            arguments = {name: self.encode(getattr(value, attribute)) for name, attribute in attributes.items()}
            return {"object": type(value).__name__, "arguments": arguments}
        raise NotPlainDataError(repr(value))

    def decode(self, data: Any) -> Any:
        """The inverse of `encode`."""
        match data:
            case list():
                return [self.decode(item) for item in data]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"spaces": subspaces}:
                # A list of pairs keeps its order, which is the order of the networks' inputs.
                return spaces.Dict(list(self.decode(subspaces).items()))
            case {"dict": items}:
                return {key: self.decode(item) for key, item in items.items()}
            case {"array": entries, "shape": shape, "dtype": dtype} if np.dtype(dtype).kind in "biuf":
                return np.resize(np.array(self.decode(entries), dtype), shape)
            case {"object": name, "arguments": given} if cls := {c.__name__: c for c in self._objects}.get(name):
                return cls(**{key: self.decode(given[key]) for key in self._objects[cls]})
            case dict():
                raise ContractError(
                    f"The manifest holds {str(data)[:200]}, which this version does not know. Upgrade safety_sb3, "
                    "or install the plugin that offers it."
                )
        return data
