"""Multi-step targets. Rollouts and replay fold their steps with the same recursion."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from safety_sb3._arrays import Array, like, maximum, minimum, namespace, where
from safety_sb3.modes import Mode, Signals


@dataclass(frozen=True)
class Calibration:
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


def nested_returns(
    mode: Mode,
    g: Array,
    signals: Signals,
    terminal: Array,
    v_next: Array,
    trace: Array,
    gamma: float,
    calibration: Calibration,
) -> Array:
    """`G[t] = backup(g[t], signals[t], (1 - trace[t]) v_next[t] + trace[t] G[t+1])`, with time on the first axis.

    `v_next[t]` is the value of the state that step `t` arrives in. `trace[t]` is λ where step `t+1` continues step
    `t`, and 0 where it does not. A step is the last of its backup where it is `terminal` or a failure.
    """
    failed = mode.failed(g)
    not_done, cost = ~(terminal | failed), calibration.failure_cost
    v_next = v_next.clip(None, calibration.ceiling)
    if calibration.edge is not None:
        g, v_next = calibration.to_network(g), calibration.to_network(v_next)
        # Where outcomes are random, a narrow win must not outweigh a narrow failure.
        cost = max(cost / calibration.scale, calibration.edge) if cost else 0.0
        signals = {name: calibration.to_network(column) for name, column in signals.items()}
    g = where(failed, g - cost, g)
    bootstrap, returns = (1 - trace) * v_next, namespace(v_next).empty_like(v_next)
    for t in reversed(range(len(g))):
        ahead = v_next[t] if t == len(g) - 1 else bootstrap[t] + trace[t] * returns[t + 1]
        returns[t] = mode.target(g[t], ahead, not_done[t], gamma, {name: column[t] for name, column in signals.items()})
    return returns if calibration.edge is None else calibration.to_env(returns)
