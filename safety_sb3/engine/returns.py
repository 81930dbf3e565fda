"""Multi-step targets. Rollouts and replay fold their steps with the same recursion."""

import math
from dataclasses import dataclass

from safety_sb3._arrays import Array, namespace, where
from safety_sb3.modes import Mode, Signals


@dataclass(frozen=True)
class Calibration:
    """What a learner has measured of its margins, in the env's units. The defaults change nothing.

    Args:
        scale: The value that a network output of 1 stands for.
        failure_cost: What is subtracted from `g` on a failed step.
        ceiling: The most that a bootstrapped value can be.
    """

    scale: float = 1.0
    failure_cost: float = 0.0
    ceiling: float = math.inf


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
    g = where(failed, g - calibration.failure_cost, g)
    not_done = ~(terminal | failed)
    v_next = v_next.clip(None, calibration.ceiling)
    bootstrap, returns = (1 - trace) * v_next, namespace(v_next).empty_like(v_next)
    for t in reversed(range(len(g))):
        ahead = v_next[t] if t == len(g) - 1 else bootstrap[t] + trace[t] * returns[t + 1]
        returns[t] = mode.target(g[t], ahead, not_done[t], gamma, {name: column[t] for name, column in signals.items()})
    return returns
