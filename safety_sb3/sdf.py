"""Signed distances to shapes, for NumPy and torch: negative inside, positive outside.

Points have their coordinates on the last axis. The distance to an obstacle is a safety margin `g`. The negated
distance to an arena is one too, and the negated distance to a target is a target margin `l`.
"""

from functools import reduce
from typing import Any

import numpy as np

from safety_sb3._arrays import Array, like, maximum, minimum, namespace
from safety_sb3.errors import ContractError

__all__ = ["ball", "box", "half_space", "intersection", "union"]


def ball(points: Array, centre: Array, radius: Array) -> Array:
    """The signed distance to a ball.

    Args:
        points: Of shape `(..., d)`.
        centre: `d` coordinates, or one number for all.
        radius: Its radius.
    """
    points, centre = _beside(points, centre=centre)
    if _is_constant(radius) and not np.all(np.asarray(radius) >= 0):
        raise ContractError(f"radius={radius} makes no ball. Pass 0 or more.")
    return _length(points - centre) - like(radius, points)


def box(points: Array, low: Array, high: Array) -> Array:
    """The signed distance to a box whose sides are parallel to the axes.

    Args:
        points: Of shape `(..., d)`.
        low: Its `d` lower bounds, or one for all. Bounds may be infinite.
        high: Its upper bounds.
    """
    if _is_constant(low, high) and not np.all(np.less_equal(low, high)):
        raise ContractError(f"low={low} and high={high} make no box. Pass low <= high.")
    points, low, high = _beside(points, low=low, high=high)
    beyond = maximum(low - points, points - high)
    return _length(beyond.clip(0, None)) + namespace(points).amax(beyond.clip(None, 0), -1)


def half_space(points: Array, normal: Array, offset: Array = 0.0) -> Array:
    """The signed distance to the half-space `normal · x <= offset`.

    Args:
        points: Of shape `(..., d)`.
        normal: `d` numbers that point out of it, of any length.
        offset: The right-hand side.
    """
    if _is_constant(normal) and not np.any(normal):
        raise ContractError(f"normal={normal} has no direction. Pass a vector that points out of the half-space.")
    points, normal = _beside(points, normal=normal)
    normal = normal + namespace(points).zeros_like(points)
    return ((points * normal).sum(-1) - like(offset, points)) / _length(normal)


def union(first: Array, *others: Array) -> Array:
    """The signed distance to a union of shapes. It is exact outside; inside, its sign is, and it may be too shallow.

    Args:
        first: The signed distances to one shape.
        others: Those to the others.
    """
    return reduce(minimum, others, first)


def intersection(first: Array, *others: Array) -> Array:
    """The signed distance to an intersection. It is exact inside; outside, its sign is, and it may be too short.

    Args:
        first: The signed distances to one shape.
        others: Those to the others.
    """
    return reduce(maximum, others, first)


def _is_constant(*values: Array) -> bool:
    """Whether they can be checked without waiting for a device."""
    return namespace(*values) is np


def _beside(points: Array, **vectors: Array) -> list[Any]:
    """The points as floats, and vectors of their kind and dimension."""
    points = (np.asarray(points) if namespace(points) is np else points) * 1.0
    arrays = [like(vector, points) for vector in vectors.values()]
    for name, array in zip(vectors, arrays, strict=True):
        if points.ndim == 0 or array.shape[-1:] not in ((), points.shape[-1:]):
            raise ContractError(
                f"{name} has the shape {tuple(array.shape)}, and the points {tuple(points.shape)}. Give both their "
                "coordinates on the last axis, as in obs[..., :2]."
            )
    return [points, *arrays]


def _length(vectors: Array) -> Array:
    return namespace(vectors).linalg.norm(vectors, None, -1)
