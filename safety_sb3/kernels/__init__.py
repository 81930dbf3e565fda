"""Arithmetic that numba compiles for the CPU. Its modules need numba, so they are imported only when used."""

import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch as th


def are_available() -> bool:
    """Whether numba is there, and the user has not turned it off."""
    return os.environ.get("SAFETY_SB3_COMPILE") != "0" and _has_numba()


def is_addressable(tensor: th.Tensor) -> bool:
    """Whether a kernel can read it from its address."""
    return tensor.is_cpu and tensor.dtype is th.float32 and tensor.is_contiguous()


def fused(calls: list[Any]) -> list[Any]:
    """`programs.fused`, or without numba the calls as they are. They must be kept, as they hold the memory."""
    return import_module(f"{__name__}.programs").fused(calls) if are_available() else calls


@cache
def _has_numba() -> bool:
    if find_spec("numba") is None:
        return False
    try:
        return not import_module("numba").config.DISABLE_JIT
    except ImportError as error:
        warnings.warn(f"Nothing is compiled, as numba cannot be imported ({error}). Upgrade it.", stacklevel=2)
        return False
