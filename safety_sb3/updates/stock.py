"""The update of an SB3 class as it is, which A2C, plugins' algorithms and DQN with unusual networks take."""

from collections.abc import Callable
from typing import Any

from safety_sb3._swap import swapped


def stock_update(learner: Any, train: Callable[[], None], **buffers: Any) -> None:
    """Run SB3's `train` on a view of the learner's buffer, which hands it finished targets."""
    # It reads the buffer from an attribute, and has no hook for the targets.
    with swapped(learner, **buffers):
        train()
