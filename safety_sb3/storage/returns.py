"""Multi-step targets. Rollouts and replay fold their steps with the same recursion."""

from safety_sb3._arrays import Array, namespace, where
from safety_sb3.modes import Mode, Signals
from safety_sb3.networks.scales import ValueUnits

MARGINS = "margins"
"""The signal under which a buffer keeps named margins."""


def nested_returns(
    mode: Mode,
    g: Array,
    signals: Signals,
    terminal: Array,
    v_next: Array,
    trace: Array,
    gamma: float,
    units: ValueUnits,
) -> Array:
    """`G[t] = backup(g[t], signals[t], (1 - trace[t]) v_next[t] + trace[t] G[t+1])`, with time on the first axis.

    `v_next[t]` is the value of the state that step `t` arrives in. `trace[t]` is λ where step `t+1` continues step
    `t`, and 0 where it does not. A step is the last of its backup where it is `terminal` or a failure.

    If the signals hold `MARGINS`, each of those is backed up in place of `g`, on a last axis that has length 1 in `g`.
    """
    if MARGINS in signals and MARGINS not in mode.signals:
        # Breaking one limit ends the backups of all.
        terminal, g = terminal | mode.failed(g), signals[MARGINS]
        signals = {name: column for name, column in signals.items() if name != MARGINS}
    failed = mode.failed(g)
    not_done, cost = ~(terminal | failed), units.failure_cost
    v_next = units.capped(v_next)
    if not units.is_linear:
        g, v_next = units.to_network(g), units.to_network(v_next)
        # Where outcomes are random, a narrow win must not outweigh a narrow failure.
        cost = max(cost / units.scale, units.edge or 0) if cost else 0.0
        signals = {name: units.signal_to_network(name, column) for name, column in signals.items()}
    g = where(failed, g - cost, g)
    bootstrap, returns = (1 - trace) * v_next, namespace(v_next).empty_like(v_next)
    for t in reversed(range(len(g))):
        ahead = v_next[t] if t == len(g) - 1 else bootstrap[t] + trace[t] * returns[t + 1]
        returns[t] = mode.target(g[t], ahead, not_done[t], gamma, {name: column[t] for name, column in signals.items()})
    return returns if units.is_linear else units.to_env(returns)
