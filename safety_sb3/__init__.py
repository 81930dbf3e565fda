"""Hamilton-Jacobi safety and reach-avoid reinforcement learning on Stable-Baselines3.

`__init__.pyi` lists the names. They are imported on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import lazy_loader

from safety_sb3 import _migration, registry as _registry

_load, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted(set(_names) - {"__version__", "envs", "sdf", "testing"})


def __getattr__(name: str) -> Any:
    if name in _names:
        return _load(name)
    if (name[:1].isupper() and name.endswith(("1P", "2P"))) or _migration.new_learner_name(name):
        if name in _registry.list_learners():
            return _registry.get_learner(name)
        _migration.refuse_name(f"No learner is named {name!r}. {_registry.REGISTRY.catalogue().why_not(name)}")
    if name in _migration.REPLACED:
        _migration.refuse_name(_migration.REPLACED[name])
    if name.isidentifier() and name[0] != "_" and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_names, *_registry.list_learners()})


# Last, since plugins import this package. It registers their envs, and ours, with Gymnasium.
_registry.REGISTRY.catalogue()
