"""The reach-avoid operator of Li et al. (arXiv 2408.07866), as a safety_sb3 mode."""

from typing import Any

import safety_sb3 as s3

SAFETY_SB3_API = 1


def backup(g: Any, v_next: Any, not_done: Any, gamma: float, l_x: Any) -> Any:
    """`min(g, max(l, γ V'))`, and `min(l, g)` at termination.

    Args:
        g: The safety margin of the state arrived in.
        v_next: The value of that state.
        not_done: False or 0 where the step ends the episode.
        gamma: The discount.
        l_x: The target margin of that state.
    """
    ahead = s3.where(not_done != 0, s3.maximum(l_x, gamma * v_next), l_x)
    return s3.minimum(g, ahead)


def in_target(l_x: Any) -> Any:
    """Where the target is reached.

    Args:
        l_x: The target margin.
    """
    return l_x >= 0


MODE = s3.Mode(
    name="lipschitz-reach-avoid",
    prefix="LipschitzReachAvoid",
    backup=backup,
    signals=("l_x",),
    arrived=in_target,
    # max(l, γ V') forgets an optimistic start only at the rate 1 - γ.
    initial_value=-2.0,
    # A state that stays safe and never arrives is worth exactly 0.
    strict=True,
)


@s3.hookimpl
def safety_sb3_modes() -> list[s3.ModeSpec]:
    """The one mode. safety_sb3 composes it with every algorithm."""
    return [s3.ModeSpec(MODE.name, MODE.prefix, "safety_sb3_lipschitz:MODE")]
