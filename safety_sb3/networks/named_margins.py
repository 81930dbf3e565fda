"""What a critic needs to learn a value for each named margin: an output for each, and units in which they compare."""

from dataclasses import dataclass, field

import numpy as np
import torch as th
from torch import nn

from safety_sb3._arrays import Array, like, namespace
from safety_sb3.modes import Mode
from safety_sb3.networks.scales import MarginScale, ValueUnits, last_layer
from safety_sb3.registry import get_mode
from safety_sb3.stepping.ports import Step

SOFTNESS = 0.1
"""In the networks' units. A margin whose value is this much above the lowest weighs 1/e as much for the actor."""
_RAMP = 0.003
"""The rise by the edge is spread over this much, just above 0."""


def soft_minimum(values: th.Tensor) -> th.Tensor:
    """Over the last axis."""
    return -SOFTNESS * (values / -SOFTNESS).logsumexp(-1)


def critic_loss(values: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """For each row, half the squared error of the lowest value, plus the mean of that of each margin's own.

    Where it is uncertain which limit breaks, each margin's mean outcome can be safe though the state is not. The first
    term keeps the lowest value true to the mean of the lowest outcome.
    """
    own = (values - targets).square() / 2
    if values.shape[1] == 1:
        return own[:, 0]
    return (values.min(1).values - targets.amin(1)).square() / 2 + own.mean(1)


def per_margin(columns: th.Tensor) -> th.Tensor:
    """A critic's output of shape `(n, k)`, without its last axis if there is only one column."""
    return columns[:, 0] if columns.shape[1] == 1 else columns


def widen(head: nn.Module, n_margins: int) -> None:
    """Give a new critic an output for each margin. Its parameters stay the objects that its optimiser holds."""
    layer = last_layer(head)
    layer.weight.data, layer.bias.data = layer.weight.data.repeat(n_margins, 1), layer.bias.data.repeat(n_margins)
    layer.out_features = n_margins


@dataclass(frozen=True, eq=False)
class NamedUnits(ValueUnits):
    """For values with a last axis over the margins. Each is first divided by its own size, and `scale` is of those."""

    sizes: np.ndarray = field(kw_only=True)
    signal_sizes: dict[str, float] = field(kw_only=True)
    ceilings: np.ndarray = field(kw_only=True)

    def _bend(self, x: Array) -> Array:
        # The curve that `ValueUnits` follows in straight pieces, which would be slow for many margins.
        if self.edge is None:
            return x
        curved = 0.3 * namespace(x).arcsinh(5 * x)
        return curved + (curved * (self.edge / _RAMP)).clip(0.0, self.edge)

    def to_network(self, value: Array) -> Array:
        return self._bend(value / like(self.scale * self.sizes, value))

    def signal_to_network(self, name: str, value: Array) -> Array:
        return self._bend(value / (self.scale * self.signal_sizes[name]))

    def to_env(self, value: Array) -> Array:
        if self.edge is not None:
            curved = value - (value * (self.edge / (_RAMP + self.edge))).clip(0.0, self.edge)
            value = namespace(value).sinh((curved / 0.3).clip(-20.0, 20.0)) / 5
        return value * like(self.scale * self.sizes, value)

    def capped(self, value: Array) -> Array:
        return namespace(value).minimum(value, like(self.ceilings * self.sizes, value))

    @property
    def is_linear(self) -> bool:
        return False


class NamedMarginScale(MarginScale):
    """Measures each margin's mean magnitude, its size, so that metres, radians and newtons can share one critic."""

    def __init__(self, edge: float | None, n_margins: int, signals: tuple[str, ...]) -> None:
        super().__init__(edge)
        self._signals = signals
        self._sums, self._ceilings = np.zeros(n_margins + len(signals)), np.full(n_margins, -np.inf, np.float32)

    def _sizes(self, count: float) -> tuple[np.ndarray, dict[str, float]]:
        sizes = np.where(self._sums > 0, self._sums / max(count, 1), 1).astype(np.float32)
        margins, signals = np.split(sizes, [len(self._ceilings)])
        return margins, dict(zip(self._signals, signals.tolist(), strict=True))

    def observe(self, mode: Mode, step: Step, usable: np.ndarray) -> None:
        assert step.margins is not None, "the learner has checked the env's names"
        margins, signals = step.margins[usable], {name: step.signals[name][usable, None] for name in self._signals}
        count, is_measuring = self.count, self.is_measuring
        if is_measuring:
            self._sums += np.abs(np.hstack([margins, *signals.values()])).sum(0)
            count += len(margins)
        sizes, signal_sizes = self._sizes(count)
        margins, signals = margins / sizes, {name: column / signal_sizes[name] for name, column in signals.items()}
        worth = mode.target(margins, 0.0, (~step.dones | step.timeouts)[usable, None], 0.0, signals)
        self._ceilings = np.maximum(self._ceilings, worth.max(0, initial=-np.inf))
        if is_measuring:
            self.update(get_mode(mode.name).target(margins, 0.0, False, 0.0, signals).min(1))

    def value_units(self, failure_penalty: float) -> NamedUnits:
        shared, (sizes, signal_sizes) = super().value_units(failure_penalty), self._sizes(self.count)
        ceilings = self._ceilings if self.count else np.full_like(sizes, np.inf)
        return NamedUnits(
            shared.scale, shared.failure_cost, edge=self.edge, sizes=sizes, signal_sizes=signal_sizes, ceilings=ceilings
        )

    def get_extra_state(self) -> th.Tensor:
        return th.cat([th.tensor(np.concatenate([self._sums, self._ceilings])), super().get_extra_state()])

    def set_extra_state(self, state: th.Tensor) -> None:
        ends = [len(self._sums), len(self._sums) + len(self._ceilings)]
        sums, ceilings, shared = state.cpu().tensor_split(ends)
        super().set_extra_state(shared)
        self._sums, self._ceilings = sums.numpy().copy(), ceilings.float().numpy()
