"""Gradient steps that numba compiles for the CPU.

This module alone decides whether they are used. The others in its folder import numba, and nothing outside does.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch as th
from torch import nn

from safety_sb3.updates.plain import stamp_of

FIRST_STEP = 200
"""Earlier gradient steps are torch's, so that a short run never waits for the compiler, whatever has been cached.

A step on a large batch counts as one for each 256 rows.
"""
_FOR_ONE_THREAD = 2**24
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
        if not (fits() and all(map(is_addressable, parameters))):
            return None
        return import_module(f"{__name__}.{algorithm}").Networks(policy, players)

    is_early = steps_taken * max(1, batch_size // 256) < FIRST_STEP
    if is_early or not are_available() or not (stamp := stamp_of(policy)):
        return None
    has_threads = th.get_num_threads() > 2
    return kept(policy, algorithm, (stamp, has_threads and batch_size), build)


def kept(owner: Any, name: Any, stamp: Any, build: Callable[[], _Built]) -> _Built:
    """What `build` gave for this owner, while the stamp is the same. No copy of the owner gets its addresses."""
    own = _KEPT.setdefault(owner, {})
    if name not in own or own[name][0] != stamp:
        own[name] = stamp, build()
    return own[name][1]


def are_available() -> bool:
    """Whether numba is there, and the user has not turned it off."""
    return os.environ.get("SAFETY_SB3_COMPILE") != "0" and _has_numba()


def is_addressable(tensor: th.Tensor) -> bool:
    """Whether a kernel can read it from its address."""
    return tensor.is_cpu and tensor.dtype is th.float32 and tensor.is_contiguous()


@cache
def _has_numba() -> bool:
    if find_spec("numba") is None:
        return False
    try:
        return not import_module("numba").config.DISABLE_JIT
    except ImportError as error:
        warnings.warn(f"Nothing is compiled, as numba cannot be imported ({error}). Upgrade it.", stacklevel=2)
        return False
