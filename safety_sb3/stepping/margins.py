"""Reading margins, and their names, in whatever form an env gives them."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3.errors import ContractError

_FLAG = "False would count as 0, which is on the good side. Give a signed distance, or 1.0 and -1.0."

MOST_NAMES = 4096


def as_names(names: Any) -> tuple[str, ...]:
    """An env's `margin_names`. None stands for none."""
    if names is None:
        return ()
    is_usable = isinstance(names, tuple | list) and all(isinstance(name, str) and name for name in names)
    if not is_usable or len(set(names)) != len(names) or len(names) > MOST_NAMES:
        raise ContractError(
            f"The margins' names are {names!r:.200}. Give a tuple of at most {MOST_NAMES} different strings."
        )
    return tuple(names)


def as_row(name: str, value: Any, names: tuple[str, ...]) -> np.ndarray:
    """One env's named margins."""
    row = value.numpy(force=True) if isinstance(value, th.Tensor) else np.asarray(value)
    if row.shape != (len(names),) or row.dtype.kind not in "iuf":
        remedy = _FLAG if row.dtype == bool else f"On every step, give an array of {len(names)} numbers in that order."
        raise ContractError(f"{name} is {value!r:.200}, and margin_names is {names!r:.200}. {remedy}")
    return row


def as_table(name: str, value: Any, names: tuple[str, ...], n_envs: int, device: th.device) -> th.Tensor:
    """A tensor env's named margins."""
    shape = n_envs, len(names)
    if isinstance(value, th.Tensor) and value.shape == shape and value.device.type == device.type:
        if value.dtype == th.bool:
            raise ContractError(f"{name} is a tensor of bools. {_FLAG}")
        return value.detach().float()
    got = f"a tensor of shape {tuple(value.shape)} on {value.device}" if isinstance(value, th.Tensor) else repr(value)
    raise ContractError(
        f"{name} is {got:.200}, and margin_names is {names!r:.200}. In every step, set it to a tensor of shape "
        f"{shape} on {device}."
    )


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
