"""A control problem, written once for NumPy and torch."""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3.errors import ContractError


class System(ABC):
    """Dynamics, margins and starts. Every method takes states on the last axis, as arrays or as tensors.

    A subclass is a frozen dataclass of positive parameters.
    """

    state_dim: ClassVar[int]
    obs_dim: ClassVar[int]
    horizon: ClassVar[int]
    """The default time limit, in steps."""

    def __post_init__(self: Any) -> None:
        for field in fields(self):
            if not 0 < getattr(self, field.name) < np.inf:
                raise ContractError(f"{field.name}={getattr(self, field.name)} is not usable. Pass a positive number.")

    @property
    @abstractmethod
    def control_bound(self) -> float:
        """The one control lies within plus and minus this."""

    @abstractmethod
    def start(self, uniform: Array) -> Array:
        """Map draws from the unit cube to starts, uniform over the states that have not failed."""

    @abstractmethod
    def step(self, state: Array, control: Array) -> Array:
        """The state one time step later. `control` has no action axis."""

    @abstractmethod
    def g(self, state: Array) -> Array:
        """The safety margin."""

    def l(self, state: Array) -> Array | None:  # noqa: E743
        """The target margin, or None without a target."""
        return None

    def observe(self, state: Array) -> Array:
        """What the controller sees."""
        return state

    def spaces(self, discrete: bool) -> tuple[spaces.Space, spaces.Space]:
        """The observation space and the action space."""
        actions = spaces.Discrete(3) if discrete else spaces.Box(-self.control_bound, self.control_bound, (1,))
        largest = float(np.finfo(np.float32).max)
        return spaces.Box(-largest, largest, (self.obs_dim,)), actions

    def control(self, action: Array, discrete: bool) -> Array:
        """The control that an action stands for. Discrete 0, 1 and 2 are the lowest, none and the highest."""
        bound = self.control_bound
        return ((action - 1) * bound if discrete else action[..., 0]).clip(-bound, bound)
