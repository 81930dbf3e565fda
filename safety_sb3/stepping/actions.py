"""The action space as the engine sees it: rows of numbers, and the map between env units and the unit box."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import upload
from safety_sb3._observations import storage_dtype
from safety_sb3.errors import ContractError


def require_zero_start(space: spaces.Space | None) -> None:
    """Refuse categories that are not their own indices."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and space.start.any():
        raise ContractError(
            f"{space} does not count from 0, which the networks and the filters assume. Shift it with Gymnasium's "
            "TransformAction or TransformObservation wrapper."
        )


def require_usable_actions(space: spaces.Space) -> None:
    """Refuse an action space that no learner can act in."""
    require_zero_start(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        raise ContractError(f"The action space {space} is not flat. Wrap the env in safety_sb3.flatten_actions.")
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and len(space.shape) != 1:
        raise ContractError(
            f"The action space {space} has several axes, and SB3's networks take one. Give the env a flat one, or "
            "reshape it with Gymnasium's TransformAction wrapper."
        )
    # The largest float32 is a common way to write "unbounded".
    if isinstance(space, spaces.Box) and not (np.abs([space.low, space.high], dtype=float) < 1e37).all():
        raise ContractError(
            f"The action space {space} is unbounded, but what is safe depends on the actuators' limits. Give the env "
            "a Box with those. If Gymnasium's ClipAction widened it, remove that: learners clip their actions."
        )


class ActionUnits:
    """Converts batches of actions of shape `(n, action_dim)`. Discrete actions pass unchanged."""

    def __init__(self, space: spaces.Space, device: th.device) -> None:
        self.space, self.device = space, device
        self.is_box = isinstance(space, spaces.Box)
        if isinstance(space, spaces.Box):
            self.low, self.high = (
                upload(np.ravel(bound).astype(np.float32), device) for bound in (space.low, space.high)
            )
            self.centre = (self.high + self.low) / 2
            # An entry whose bounds coincide is held there by `clip`.
            self.half_width = th.where(self.high > self.low, (self.high - self.low) / 2, 1.0)

    def clip(self, actions: th.Tensor) -> th.Tensor:
        """A copy that lies inside the space."""
        if self.is_box:
            return actions.float().clamp(self.low, self.high)
        return actions.to(storage_dtype(self.space), copy=True)

    def from_unit(self, actions: th.Tensor) -> th.Tensor:
        """From [-1, 1] to the env's units."""
        return th.addcmul(self.centre, actions, self.half_width) if self.is_box else actions

    def to_unit(self, actions: th.Tensor) -> th.Tensor:
        """From the env's units to [-1, 1]."""
        return (actions - self.centre) / self.half_width if self.is_box else actions

    def uniform(self, n: int) -> th.Tensor:
        """`n` uniformly random actions; for a Box, in the unit box."""
        if isinstance(self.space, spaces.Discrete):
            return th.randint(int(self.space.n), (n, 1), device=self.device)
        if not self.is_box:
            counts = th.tensor(np.ravel(getattr(self.space, "nvec", np.full(self.space.shape or (), 2))))
            return (th.rand(n, len(counts)) * counts).long().to(self.device)
        return self.low.new_empty(n, len(self.low)).uniform_(-1, 1)


def inside(space: spaces.Space, action: np.ndarray) -> np.ndarray:
    """The action within its box, which stretching from [-1, 1] can round to just outside of."""
    return np.minimum(np.maximum(action, space.low), space.high) if isinstance(space, spaces.Box) else action


def _bounds(space: spaces.Box, rows: th.Tensor) -> list[th.Tensor]:
    return [th.tensor(np.ravel(bound).astype(np.float32), device=rows.device) for bound in (space.low, space.high)]


def _counts(space: Any, rows: th.Tensor) -> th.Tensor:
    counts = 2 if isinstance(space, spaces.MultiBinary) else np.ravel(getattr(space, "nvec", getattr(space, "n", 0)))
    return th.tensor(counts, dtype=rows.dtype, device=rows.device)


def clipped(space: spaces.Space, rows: th.Tensor) -> th.Tensor:
    """Flat rows of floats, as the nearest members of the space. NaN stays."""
    if isinstance(space, spaces.Box):
        return rows.clamp(*_bounds(space, rows))
    return th.minimum(rows.round().clamp(min=0.0), _counts(space, rows) - 1)


def members(space: Any, rows: th.Tensor) -> th.Tensor:
    """Which flat rows of numbers lie in the space."""
    if isinstance(space, spaces.Box):
        low, high = _bounds(space, rows)
        return ((rows >= low) & (rows <= high)).all(1)
    return ((rows >= 0) & (rows < _counts(space, rows)) & (rows == rows.floor())).all(1)


def as_actions(space: Any, rows: th.Tensor) -> th.Tensor:
    """Flat rows as a batch of the space's members."""
    return rows.reshape(-1, *space.shape).to(storage_dtype(space))
