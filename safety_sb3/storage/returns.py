"""Multi-step targets. Rollouts and replay fold their steps with the same recursion."""

from safety_sb3._arrays import Array, maximum, namespace, where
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
    looks_past_failures: bool = False,
) -> Array:
    """`G[t] = backup(g[t], signals[t], (1 - trace[t]) v_next[t] + trace[t] G[t+1])`, with time on the first axis.

    `v_next[t]` is the value of the state that step `t` arrives in. `trace[t]` is λ where step `t+1` continues step
    `t`, and 0 where it does not. A step is the last of its backup where it is `terminal` or a failure.

    If the signals hold `MARGINS`, each of those is backed up in place of `g`, on a last axis that has length 1 in `g`.
    A failure ends the backups of all of them, or with `looks_past_failures` only those of the margins that failed.
    """
    any_failed = None
    if MARGINS in signals and MARGINS not in mode.signals:
        any_failed, g = mode.failed(g), signals[MARGINS]
        signals = {name: column for name, column in signals.items() if name != MARGINS}
        terminal = terminal & ~any_failed if looks_past_failures else terminal | any_failed
        trace = trace * ~any_failed
    failed = mode.failed(g)
    not_done, cost = ~(terminal | failed), units.failure_cost
    v_next = units.capped(v_next)
    if not units.is_linear:
        g, v_next = units.to_network(g), units.to_network(v_next)
        # Where outcomes are random, a narrow win must not outweigh a narrow failure.
        cost = max(cost / units.scale, units.edge or 0) if cost else 0.0
        signals = {name: units.signal_to_network(name, column) for name, column in signals.items()}
    g = where(failed, g - cost, g)
    if any_failed is not None:
        # Nothing is learned of failed states, so their values may not sink below the failure itself.
        v_next = where(any_failed, maximum(v_next, namespace(g).amin(g, -1)[..., None]), v_next)
    bootstrap, returns = (1 - trace) * v_next, namespace(v_next).empty_like(v_next)
    for t in reversed(range(len(g))):
        ahead = v_next[t] if t == len(g) - 1 else bootstrap[t] + trace[t] * returns[t + 1]
        returns[t] = mode.target(g[t], ahead, not_done[t], gamma, {name: column[t] for name, column in signals.items()})
    return returns if units.is_linear else units.to_env(returns)
