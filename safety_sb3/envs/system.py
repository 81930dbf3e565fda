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

    A subclass is a frozen dataclass of positive parameters. Its `disturbance` may be 0, which leaves one player.
    """

    disturbance: float
    state_dim: ClassVar[int]
    obs_dim: ClassVar[int]

    def __post_init__(self: Any) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, bool) or not (0 < value < np.inf or (field.name, value) == ("disturbance", 0)):
                raise ContractError(f"{field.name}={value} is not usable. Pass a positive number.")

    @property
    @abstractmethod
    def control_bound(self) -> float:
        """The one control lies within plus and minus this."""

    @abstractmethod
    def start(self, uniform: Array) -> Array:
        """Map draws from the unit cube to starts, uniform over the states that have not failed."""

    @abstractmethod
    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        """The state one time step later. The inputs have no action axis."""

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
        if discrete and self.disturbance:
            raise ContractError("A game has a Box action. Pass discrete=False, or disturbance=0.")
        bounds = np.array(self._bounds, np.float32)
        actions = spaces.Discrete(3) if discrete else spaces.Box(-bounds, bounds)
        largest = float(np.finfo(np.float32).max)
        return spaces.Box(-largest, largest, (self.obs_dim,)), actions

    @property
    def _bounds(self) -> list[float]:
        return [self.control_bound, self.disturbance] if self.disturbance else [self.control_bound]

    def inputs(self, action: Array, discrete: bool) -> list[Array]:
        """The control and any disturbance in an action. Discrete 0, 1 and 2 are the lowest, none and the highest."""
        if discrete:
            return [(action - 1) * self.control_bound]
        return [action[..., i].clip(-bound, bound) for i, bound in enumerate(self._bounds)]
