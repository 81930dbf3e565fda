"""The Bellman backups, elementwise on numbers, NumPy arrays or torch tensors.

`g >= 0` outside the failure set and `l >= 0` inside the target. Both belong to the state that a step arrives in, and
`v_next` is that state's value.
"""

from safety_sb3._arrays import Array, maximum, minimum, where
from safety_sb3.errors import ContractError

__all__ = [
    "AVOID",
    "CUMULATIVE",
    "MODES",
    "REACH_AVOID",
    "SAFETY_MODES",
    "avoid_target",
    "cumulative_target",
    "maximum",
    "minimum",
    "reach_avoid_target",
    "target",
    "where",
]

AVOID = "safety"
"""Name of the mode that keeps out of the failure set for ever."""
REACH_AVOID = "reach-avoid"
"""Name of the mode that reaches the target without failing first."""
CUMULATIVE = "cumulative"
"""Name of the mode that sums rewards: ordinary RL."""
SAFETY_MODES = (AVOID, REACH_AVOID)
"""The names of the two built-in modes whose reward is a margin."""
MODES = (AVOID, REACH_AVOID, CUMULATIVE)
"""The names of the built-in modes."""


def avoid_target(g: Array, v_next: Array, not_done: Array, gamma: float) -> Array:
    """The safety backup of Fisac et al. (ICRA 2019): `(1-γ) g + γ min(g, V')`, and `g` at termination.

    Args:
        g: The safety margin of the state arrived in.
        v_next: The value of that state.
        not_done: False or 0 where the step ends the episode. A time limit is not an ending.
        gamma: The discount.
    """
    return where(not_done != 0, (1 - gamma) * g + gamma * minimum(g, v_next), g)


def reach_avoid_target(
    g: Array, l: Array, v_next: Array, not_done: Array, gamma: float, terminal_type: str = "all"
) -> Array:
    """The reach-avoid backup of Hsu et al. (RSS 2021): `(1-γ) min(l, g) + γ min(g, max(l, V'))`.

    Args:
        g: The safety margin of the state arrived in.
        l: The target margin of that state.
        v_next: The value of that state.
        not_done: False or 0 where the step ends the episode. A time limit is not an ending.
        gamma: The discount.
        terminal_type: The value at termination: `min(l, g)` for `"all"`, `g` for `"g"`.
    """
    if terminal_type not in ("all", "g"):
        raise ContractError(f"terminal_type={terminal_type!r} is unknown. Pass 'all' for min(l, g) or 'g' for g.")
    now = minimum(l, g)
    running = (1 - gamma) * now + gamma * minimum(g, maximum(l, v_next))
    return where(not_done != 0, running, now if terminal_type == "all" else g)


def cumulative_target(reward: Array, v_next: Array, not_done: Array, gamma: float) -> Array:
    """The ordinary backup: `r + γ V'`, and `r` at termination.

    Args:
        reward: The step's reward.
        v_next: The value of the state arrived in.
        not_done: False or 0 where the step ends the episode. A time limit is not an ending.
        gamma: The discount.
    """
    return where(not_done != 0, reward + gamma * v_next, reward)


def target(
    mode: str,
    g: Array,
    v_next: Array,
    not_done: Array,
    gamma: float,
    l: Array | None = None,
    terminal_type: str = "all",
) -> Array:
    """The backup of the mode with the given name.

    Args:
        mode: One of `MODES`.
        g: The safety margin of the state arrived in; the reward for `"cumulative"`.
        v_next: The value of that state.
        not_done: False or 0 where the step ends the episode. A time limit is not an ending.
        gamma: The discount.
        l: The target margin. `"reach-avoid"` needs it, and the other modes ignore it.
        terminal_type: See `reach_avoid_target`.
    """
    if mode == AVOID:
        return avoid_target(g, v_next, not_done, gamma)
    if mode == CUMULATIVE:
        return cumulative_target(g, v_next, not_done, gamma)
    if mode != REACH_AVOID:
        raise ContractError(f"mode={mode!r} is unknown. Pass one of {MODES}.")
    if l is None:
        raise ContractError("The reach-avoid backup got l=None. Pass the target margin as l.")
    return reach_avoid_target(g, l, v_next, not_done, gamma, terminal_type)
