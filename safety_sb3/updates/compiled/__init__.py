"""Updates that numba compiles for the CPU. Import the modules of this package only once `is_worthwhile` says so."""

import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch as th

FIRST_STEP = 200
"""Earlier gradient steps are torch's, so that a short run never waits for the compiler, whatever has been cached."""
_FOR_ONE_THREAD = 2**23
"""The multiply-adds of a layer on a batch, beyond which many threads of torch's are left to do the work."""


def is_worthwhile(parameters: list[th.Tensor], steps_taken: int, batch_size: int) -> bool:
    """Whether plain networks with these parameters should take their next steps compiled."""
    if steps_taken < FIRST_STEP or os.environ.get("SAFETY_SB3_COMPILE") == "0":
        return False
    if th.get_num_threads() > 2 and batch_size * max(p.numel() for p in parameters) > _FOR_ONE_THREAD:
        return False
    return all(map(is_addressable, parameters)) and _has_numba()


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
        warnings.warn(f"Updates are not compiled, as numba cannot be imported ({error}). Upgrade it.", stacklevel=2)
        return False
