"""The map between margins in the env's units and values in the networks'. It is saved and moved with the policy."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch as th
from torch import nn

from safety_sb3._arrays import Array, like, maximum, minimum
from safety_sb3.modes import PESSIMISTIC, Mode
from safety_sb3.registry import get_mode
from safety_sb3.stepping.ports import Step


@dataclass(frozen=True)
class ValueUnits:
    """What a learner has measured of its margins, in the env's units. The defaults change nothing.

    Args:
        scale: The value that a network output of 1 stands for.
        failure_cost: What is subtracted from `g` on a failed step.
        ceiling: The most that a bootstrapped value can be.
        edge: If given, the networks' units are not linear in the margins. They are finer near 0, and rise by this much
            more just above it. The order of values and their signs stay, so the undiscounted backups are the same.
    """

    scale: float = 1.0
    failure_cost: float = 0.0
    ceiling: float = math.inf
    edge: float | None = None

    def to_network(self, value: Array) -> Array:
        """From the env's units to the networks'."""
        return value / self.scale if self.edge is None else _follow(_pieces(self.scale, self.edge)[0], value)

    def to_env(self, value: Array) -> Array:
        """The inverse of `to_network`."""
        return value * self.scale if self.edge is None else _follow(_pieces(self.scale, self.edge)[1], value)

    def signal_to_network(self, name: str, value: Array) -> Array:
        """`to_network` for one of the mode's signals."""
        return self.to_network(value)

    def capped(self, value: Array) -> Array:
        """Values in the env's units, at most the ceiling."""
        return value.clip(None, self.ceiling)

    @property
    def is_linear(self) -> bool:
        """Whether a backup gives the same in the env's units as in the networks'."""
        return self.edge is None


def _follow(pieces: np.ndarray, value: Array) -> Array:
    # Each piece adds what lies between its end nearer to 0 and the value, so that 0 and every sign are kept exactly.
    near, low, high, slope = like(pieces.reshape(4, -1, *[1] * value.ndim), value)
    return (minimum(maximum(value - near, low), high) * slope).sum(0)


@lru_cache(maxsize=16)
def _pieces(scale: float, edge: float) -> np.ndarray:
    """For each direction, the ends and slopes of its straight pieces. The curve is about `0.3 asinh(5 x / scale)`."""
    margins = scale * np.array([-3, -2, -0.6, -0.2, 0, 0.002, 0.2, 0.6, 2, 3])
    units = np.array([-1.02, -0.9, -0.55, -0.26, 0, 0.003, 0.26, 0.55, 0.9, 1.02]) + edge * (margins > 0)
    tables = []
    for x, y in ((margins, units), (units, margins)):
        near = np.where(x[1:] > 0, x[:-1], x[1:])
        tables.append([near, [-np.inf, *x[1:-1]] - near, [*x[1:-1], np.inf] - near, np.diff(y) / np.diff(x)])
    return np.array(tables, np.float32)


class MarginScale(nn.Module):
    """Measures the margins, so that the networks see the same problem in metres and in millimetres.

    It is fed what each step would be worth with no future: `g`, or `min(l, g)`. Both margins are divided by the one
    scale and never shifted, which leaves every backup exact.
    """

    SAMPLES = 10_000
    """The scale is fixed after this many steps, so that the networks do not chase it."""

    def __init__(self, edge: float | None = None) -> None:
        super().__init__()
        self.edge = None if edge is None else float(edge)
        self.count, self.total, self.lowest, self.highest = 0.0, 0.0, math.inf, -math.inf

    @property
    def is_measuring(self) -> bool:
        """Whether the scale still takes steps."""
        return self.count < self.SAMPLES

    def observe(self, mode: Mode, step: Step, usable: np.ndarray) -> None:
        """Measure the usable rows of a step."""
        # A backup of minima and averages cannot exceed g.
        if mode.edge is None or step.g.max() > self.highest:
            self.raise_ceiling(mode.target(step.g, 0.0, ~step.dones | step.timeouts, 0.0, step.signals)[usable])
        if self.is_measuring:
            self.update(get_mode(mode.name).target(step.g, 0.0, False, 0.0, step.signals)[usable])

    def update(self, worth: np.ndarray) -> None:
        """Add a batch of steps to the scale, each with its terminal value."""
        self.count += len(worth)
        self.total += float(np.abs(worth).sum())
        self.lowest = float(worth.min(initial=self.lowest))

    def raise_ceiling(self, worth: np.ndarray) -> None:
        """Note a batch of steps, each with its backup at γ = 0."""
        self.highest = float(worth.max(initial=self.highest))

    def value_units(self, failure_penalty: float) -> ValueUnits:
        """The scale, what follows from it, and the ceiling: no state is worth more than the best step ever seen."""
        if self.count == 0:
            return ValueUnits(edge=self.edge)
        scale = max(2 * self.total / self.count, self.lowest / PESSIMISTIC) or 1.0
        return ValueUnits(scale, failure_penalty * scale, self.highest, self.edge)

    def get_extra_state(self) -> th.Tensor:
        # The edge says how the networks are read, so it travels with their weights.
        edge = [] if self.edge is None else [self.edge]
        return th.tensor([self.count, self.total, self.lowest, self.highest, *edge], dtype=th.float64)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.count, self.total, self.lowest, self.highest, *edge = state.tolist()
        self.edge = edge[0] if edge else None


def last_layer(head: nn.Module) -> nn.Linear:
    """The layer of a critic that gives its values."""
    return [module for module in head.modules() if isinstance(module, nn.Linear)][-1]


def start_at(head: nn.Module, value: float) -> None:
    """Make a critic give about `value` everywhere."""
    layer = last_layer(head)
    layer.weight.data *= 0.01
    layer.bias.data.fill_(value)
