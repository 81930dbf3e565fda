"""Arithmetic that numba compiles for the CPU. Its modules need numba, so they are imported only when used."""

import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch as th
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from safety_sb3._torch import has_forward_hooks

_MANY_ROWS = 256
"""A smaller batch is not worth waiting for the compiler."""


def are_available() -> bool:
    """Whether numba is there, and the user has not turned it off."""
    return os.environ.get("SAFETY_SB3_COMPILE") != "0" and _has_numba()


def is_addressable(tensor: th.Tensor) -> bool:
    """Whether a kernel can read it from its address."""
    return tensor.is_cpu and tensor.dtype is th.float32 and tensor.is_contiguous()


def fused(calls: list[Any]) -> list[Any]:
    """`programs.fused`, or without numba the calls as they are. They must be kept, as they hold the memory."""
    return import_module(f"{__name__}.programs").fused(calls) if are_available() else calls


def residual_network(inputs: th.Tensor, layers: list[Any], skip: nn.Linear) -> th.Tensor | None:
    """`residual.evaluate`, or None where torch is to do the work."""
    # Whatever records torch's operations would miss the kernel, and take its result for a constant.
    is_recorded = th.is_grad_enabled() or th.compiler.is_compiling() or th.jit.is_tracing()
    if is_recorded or _get_current_dispatch_mode() or type(inputs) is not th.Tensor or inputs.ndim != 2:
        return None
    if len(inputs) < _MANY_ROWS or th.get_num_threads() > 2 or has_forward_hooks(*layers, skip):
        return None
    weights = [*(tensor for layer in layers for tensor in (layer.weight, layer.bias)), skip.weight]
    sizes = [inputs.shape[1], *[len(weights[0])] * (len(layers) - 1), len(weights[-1])]
    shapes = [*(shape for n_in, n_out in pairwise(sizes) for shape in ((n_out, n_in), (n_out,))), (sizes[-1], sizes[0])]
    # A kernel checks no bounds.
    if [tensor.shape for tensor in weights] != shapes:
        return None
    if not (inputs.is_cpu and inputs.dtype is th.float32 and all(map(is_addressable, weights)) and are_available()):
        return None
    return import_module(f"{__name__}.residual").evaluate(inputs, weights)


@cache
def _has_numba() -> bool:
    if find_spec("numba") is None:
        return False
    try:
        return not import_module("numba").config.DISABLE_JIT
    except ImportError as error:
        warnings.warn(f"Nothing is compiled, as numba cannot be imported ({error}). Upgrade it.", stacklevel=2)
        return False
