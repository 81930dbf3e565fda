"""Multi-step targets. Rollouts and replay fold their steps with the same recursion."""

from safety_sb3._arrays import Array, namespace, where
from safety_sb3.modes import Mode, Signals
from safety_sb3.networks.scales import ValueUnits


def nested_returns(
    mode: Mode,
    g: Array,
    signals: Signals,
    terminal: Array,
    v_next: Array,
    trace: Array,
    gamma: float,
    calibration: ValueUnits,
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
