"""Observations are a tensor or a dict of tensors; these helpers treat both alike."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import upload

Obs: TypeAlias = Any
"""A batch of observations: an array, or a dict of arrays for a Dict space."""

WHOLE = ""
"""The key under which `parts` lists an observation that is not a dict."""

_ARRAYS = (th.Tensor, np.ndarray, spaces.Box)


class AnyWidth(spaces.Box):
    """Flat observations whose length may change from step to step."""

    def __init__(self) -> None:
        super().__init__(-np.inf, np.inf, (0,), np.float32)

    def __repr__(self) -> str:
        return "a flat Box of any length"


def settled(space: spaces.Space, shape: Any) -> spaces.Space:
    """The space, with the length of this flat shape if it has none of its own."""
    is_open = isinstance(space, AnyWidth) and len(shape or ()) == 1
    return spaces.Box(-np.inf, np.inf, tuple(shape)) if is_open else space


def _has_keys(obs: Obs) -> bool:
    # Asking an abstract class is slow, and this runs many times a step.
    return type(obs) not in _ARRAYS and isinstance(obs, Mapping)


def parts(obs: Obs) -> Mapping[str, Any]:
    """The arrays of an observation, or the subspaces of a space, by key."""
    if not _has_keys(obs):
        return {WHOLE: obs}
    return obs.spaces if isinstance(obs, spaces.Dict) else obs


def from_parts(arrays: dict[str, Any], like: Obs) -> Obs:
    """The inverse of `parts`: a dict if `like` is a dict or a Dict space, else the one array."""
    return arrays if _has_keys(like) else arrays[WHOLE]


def map_parts(function: Callable[..., Any], first: Obs, *others: Obs) -> Obs:
    """Apply `function` key by key. The first argument, which may be a space, decides the keys."""
    if _has_keys(first):
        return {key: function(part, *(other[key] for other in others)) for key, part in parts(first).items()}
    return function(first, *others)


def to_device(obs: Obs, device: th.device) -> Obs:
    """The observation as tensors on `device`; shares memory where it can."""
    if type(obs) is np.ndarray and device.type == "cpu":
        return th.from_numpy(obs)
    return map_parts(lambda part: th.as_tensor(part, device=device), obs)


def to_numpy(obs: Obs) -> Obs:
    """A copy of the observation's tensors in NumPy."""
    return map_parts(lambda part: part.detach().to("cpu", copy=True).numpy(), obs)


def storage_dtype(space: spaces.Space) -> th.dtype:
    """How values of `space` are kept: images stay bytes, categories are integers, the rest is what networks take."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return th.int64
    return th.uint8 if space.dtype == np.uint8 else th.float32


def choose_rows(rows: th.Tensor, chosen: Obs, others: Obs) -> Obs:
    """The rows of `chosen` where `rows` is true, and of `others` elsewhere."""
    return map_parts(lambda a, b: th.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, others)


def take_rows(obs: Obs, rows: np.ndarray) -> Obs:
    """A copy of the rows of a batch of tensors that have these indices."""

    def take(part: th.Tensor) -> th.Tensor:
        if part.is_cpu and not part.requires_grad:
            return th.from_numpy(part.numpy().take(rows, 0))
        return part.index_select(0, upload(rows, part.device))

    return map_parts(take, obs)


def flat(batch: th.Tensor) -> th.Tensor:
    """One row of floats for each entry of a batch."""
    return (batch if batch.ndim == 2 else batch.reshape(batch.shape[0], -1)).float()


def shapes_of(space: spaces.Space) -> Any:
    """What must agree for networks to fit a space."""
    return map_parts(lambda part: (part.shape, spaces.flatdim(part)), space)


def batch_length(obs: Obs) -> int:
    """The number of observations in a batch."""
    return len(next(iter(parts(obs).values())))


def is_batch_of_tensors(space: spaces.Space, obs: Obs) -> bool:
    """Whether these are members of the space as networks take them."""
    if isinstance(space, AnyWidth):
        return isinstance(obs, th.Tensor) and obs.ndim == 2
    given = parts(obs)
    return all(
        isinstance(part := given.get(key), th.Tensor) and part.ndim > 0 and part.shape[1:] == own.shape
        for key, own in parts(space).items()
    )


def device_of(obs: Obs) -> th.device:
    """Where a batch of tensors is."""
    return next(iter(parts(obs).values())).device


def from_user(obs: Any) -> Any:
    """Observations or actions in NumPy, however they were handed in."""
    if isinstance(obs, Mapping):
        return {key: from_user(part) for key, part in obs.items()}
    if isinstance(obs, th.Tensor):
        return obs.detach().cpu().numpy()
    # SB3 recognises the (obs, info) pair of Gymnasium's reset, and explains it.
    return obs if isinstance(obs, tuple) else np.asarray(obs)


def each_row(batch: th.Tensor, times: int) -> th.Tensor:
    """As `repeat_interleave`, in a form that exports to few nodes."""
    return batch[:, None].expand(-1, times, *batch.shape[1:]).flatten(0, 1)
