"""Reading a margin in whatever form an env gives it."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3.errors import ContractError

_FLAG = "False would count as 0, which is on the good side. Give a signed distance, or 1.0 and -1.0."


def as_number(name: str, value: Any) -> float:
    """One env's margin, which may be a number, or an array or a tensor of one element."""
    if isinstance(value, float):
        return float(value)
    array = value.detach().cpu().numpy() if isinstance(value, th.Tensor) else np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "iuf":
        raise ContractError(f"{name} is {value!r}. {_FLAG if array.dtype == bool else 'Give one number.'}")
    return float(array.item())


def as_column(name: str, value: Any, n_envs: int, device: th.device, is_margin: bool = True) -> th.Tensor:
    """A tensor env's margins or flags, as floats of shape `(n_envs,)`."""
    if not isinstance(value, th.Tensor):
        got = "None" if value is None else f"a {type(value).__name__}"
    elif value.numel() != n_envs or (value.ndim and len(value) != n_envs) or value.device.type != device.type:
        got = f"a tensor of shape {tuple(value.shape)} on {value.device}"
    elif is_margin and value.dtype == th.bool:
        raise ContractError(f"{name} is a tensor of bools. {_FLAG}")
    else:
        return value.detach().float().reshape(n_envs)
    raise ContractError(f"{name} is {got}. Give a tensor of shape ({n_envs},) on {device}.")
