"""Numbers that stay fixed through an episode and are set at run time. A model's observation ends with them."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import like, namespace
from safety_sb3._observations import Obs, from_user
from safety_sb3.errors import ContractError, did_you_mean

Ranges: TypeAlias = dict[str, tuple[float, float]]
_RESERVED = "self", "state", "obs", "proposal"
"""The other arguments of the calls that take parameters."""


class BoxWithParameters(spaces.Box):
    """A flat Box whose last entries are `parameters`. Whatever is built for it thus knows their names and ranges."""

    def __init__(self, low: np.ndarray, high: np.ndarray, dtype: Any, parameters: Ranges) -> None:
        super().__init__(low, high, dtype=dtype)
        self.parameters = parameters


def parameters_of(space: spaces.Space) -> Ranges:
    """Empty if it has none."""
    return dict(space.parameters) if isinstance(space, BoxWithParameters) else {}


def extended(space: spaces.Space, parameters: Any) -> BoxWithParameters:
    """The space with these parameters at its end."""
    if not (isinstance(parameters, Mapping) and parameters):
        raise ContractError(f"parameters={parameters!r} is not usable. Pass a dict such as {{'limit': (0.5, 1.0)}}.")
    if not isinstance(space, spaces.Box) or len(space.shape) != 1 or space.dtype not in (np.float32, np.float64):
        raise ContractError(f"Parameters need a flat Box of floats, not {space}. Apply Gymnasium's FlattenObservation.")
    if earlier := parameters_of(space):
        raise ContractError(f"The env has the parameters {[*earlier]} already. Declare all of them in one call.")
    for name, ends in parameters.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name in _RESERVED:
            raise ContractError(f"{name!r} cannot name a parameter. Use an ASCII identifier other than {_RESERVED}.")
        is_pair = isinstance(ends, tuple | list | np.ndarray) and len(ends) == 2
        if not (
            is_pair and all(isinstance(end, Real) and abs(float(end)) < 1e38 for end in ends) and ends[0] <= ends[1]
        ):
            raise ContractError(f"The parameter {name} has the range {ends!r}. Pass two finite numbers, (low, high).")
    ranges = {name: (float(low), float(high)) for name, (low, high) in parameters.items()}
    lows, highs = np.hstack([[space.low, space.high], np.array([*ranges.values()], np.float32).T])
    return BoxWithParameters(lows, highs, space.dtype, ranges)


def split(space: spaces.Space, obs: Obs) -> tuple[Obs, dict[str, Any]]:
    """The plain observations, and the parameters by their names."""
    if not (names := parameters_of(space)):
        return obs, {}
    return obs[..., : -len(names)], {name: obs[..., i] for i, name in enumerate(names, -len(names))}


def joined(space: spaces.Space, obs: Any, given: Mapping[str, Any]) -> Any:
    """What a user hands in, as the model observes it. An observation that ends with the parameters needs none."""
    ranges = parameters_of(space)
    for name in given.keys() - ranges.keys():
        hint = f"It has {[*ranges]}.{did_you_mean(name, ranges)}" if ranges else "Declare it in with_margins."
        raise ContractError(f"This filter has no parameter {name!r}. {hint}")
    if not ranges:
        return obs
    rows = obs if isinstance(obs, th.Tensor) else np.asarray(from_user(obs))
    rows = rows.float() if isinstance(rows, th.Tensor) else rows.astype(np.float32)
    if not given and rows.shape[-1:] == space.shape:
        # A tensor is not read back from its device. `masked` stands in for this.
        for name, column in split(space, rows)[1].items() if isinstance(rows, np.ndarray) else ():
            _column(name, finite := np.extract(np.isfinite(column), column), *ranges[name], finite.shape)
        return rows
    if missing := [name for name in ranges if name not in given]:
        low, high = ranges[missing[0]]
        raise ContractError(f"The parameter {missing[0]} is missing. Pass {missing[0]}=, from {low} to {high}.")
    if rows.ndim > 2 or rows.shape[-1:] != (width := math.prod(space.shape or ()) - len(ranges),):
        raise ContractError(
            f"The observation has the shape {tuple(rows.shape)}. Beside {[*ranges]}, pass {width} entries, or a "
            "batch of such rows."
        )
    columns = np.stack([_column(name, given[name], *ranges[name], tuple(rows.shape[:-1])) for name in ranges], -1)
    return namespace(rows).concatenate([rows, like(columns, rows)], -1)


def _column(name: str, given: Any, low: float, high: float, shape: tuple[int, ...]) -> np.ndarray:
    if (values := np.asarray(from_user(given))).dtype.kind not in "iufb" or values.shape not in ((), shape):
        each = f", or one for each of the {shape[0]} observations" if shape else ""
        raise ContractError(f"{name}={given!r:.60} is not usable. Pass one number{each}.")
    # In float32, as the networks and the exports see it.
    single = values.clip(-3e38, 3e38).astype(np.float32)
    if not (is_within := (single >= np.float32(low)) & (single <= np.float32(high))).all():
        raise ContractError(
            f"{name}={values[~is_within][0]} is outside its range, {low} to {high}, where nothing was learned or "
            "certified. Keep to the range, or make a filter for a wider one."
        )
    return np.broadcast_to(single, shape)


def masked(space: spaces.Space, obs: Obs) -> Obs:
    """A batch of tensors, with NaN in the rows whose parameters are out of range. Exported code cannot raise."""
    if not (ranges := parameters_of(space)):
        return obs
    low, high = th.tensor([*zip(*ranges.values(), strict=True)], dtype=th.float32, device=obs.device)
    # Not from the end, since a history may follow.
    values = obs[:, (width := math.prod(space.shape or ())) - len(ranges) : width].float()
    return th.where(((values >= low) & (values <= high)).all(1, keepdim=True), obs, math.nan)


def taken_by(function: Callable[..., Any], ranges: Ranges, what: str) -> list[str]:
    """The parameters that a function names after its first argument."""
    try:
        arguments = [*inspect.signature(function, follow_wrapped=False).parameters.values()][1:]
    except ValueError:
        # A function that is written in C may have no signature, and names none.
        return []
    for one in arguments:
        if (
            one.default is one.empty
            and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            and one.name not in ranges
        ):
            raise ContractError(
                f"{what} takes {one.name!r}, which is no parameter.{did_you_mean(one.name, ranges)} "
                f"Declare it, as in parameters={{{one.name!r}: (low, high)}}."
            )
    return [name for name in ranges if any(name == one.name or one.kind is one.VAR_KEYWORD for one in arguments)]


def require_ranges(model: spaces.Space, env: spaces.Space, whole: bool = False) -> None:
    """Refuse an env that draws other parameters than a model has, or with `whole` only a part of their ranges."""
    own, drawn = parameters_of(model), parameters_of(env)
    is_within = [*own] == [*drawn] and all(own[k][0] <= drawn[k][0] and drawn[k][1] <= own[k][1] for k in own)
    if not is_within or (whole and own != drawn):
        why = "A certificate covers the whole of each range. " * is_within
        raise ContractError(
            f"The model has {own or 'no parameters'}, but the env draws {drawn or 'none'}. {why}Give with_margins "
            "the same parameters as in training, in the same order."
        )
