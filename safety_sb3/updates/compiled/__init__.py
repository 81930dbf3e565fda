"""Updates that numba compiles for the CPU. Its modules need numba, so they are imported only when used."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch as th
from torch import nn

from safety_sb3 import kernels
from safety_sb3.updates.mlp import stamp_of

FIRST_STEP = 200
"""Earlier gradient steps are torch's, so that a short run never waits for the compiler, whatever has been cached.

A step on a large batch counts as one for each 256 rows.
"""
_FOR_ONE_THREAD = 2**23
"""The multiply-adds of a layer on a batch, beyond which many threads of torch's are left to do the work."""
_Built = TypeVar("_Built")
_KEPT: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def networks_for(
    algorithm: str, policy: nn.Module, players: list[Any], fits: Callable[[], bool], steps_taken: int, batch_size: int
) -> Any:
    """The `Networks` of the module named `algorithm`, or None if the next gradient steps are not to be compiled."""

    def build() -> Any:
        parameters = list(policy.parameters())
        if has_threads and batch_size * max(p.numel() for p in parameters) > _FOR_ONE_THREAD:
            return None
        if not (fits() and all(map(kernels.is_addressable, parameters))):
            return None
        return import_module(f"{__name__}.{algorithm}").Networks(policy, players)

    is_early = steps_taken * max(1, batch_size // 256) < FIRST_STEP
    if is_early or not kernels.are_available() or not (stamp := stamp_of(policy)):
        return None
    has_threads = th.get_num_threads() > 2
    return kept(policy, algorithm, (stamp, has_threads and batch_size), build)


def kept(owner: Any, name: Any, stamp: Any, build: Callable[[], _Built]) -> _Built:
    """What `build` gave for this owner, while the stamp is the same. No copy of the owner gets its addresses."""
    own = _KEPT.setdefault(owner, {})
    if name not in own or own[name][0] != stamp:
        own[name] = stamp, build()
    return own[name][1]
