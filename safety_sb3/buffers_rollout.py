"""Rollout buffers with nested returns, for PPO and A2C. Learners choose the right one themselves."""

from safety_sb3 import backups
from safety_sb3.buffers_tensor import (
    TensorCumulativeRolloutBuffer,
    TensorReachAvoidRolloutBuffer,
    TensorSafetyRolloutBuffer,
)
from safety_sb3.engine.rollout import ModeRolloutBuffer
from safety_sb3.modes import get_mode

__all__ = ["CumulativeRolloutBuffer", "ReachAvoidRolloutBuffer", "SafetyRolloutBuffer", "rollout_buffer_classes"]


class SafetyRolloutBuffer(ModeRolloutBuffer):
    """Nests the safety backup. It takes the parameters of SB3's `RolloutBuffer`, and Dict observations too."""

    mode = backups.AVOID


class ReachAvoidRolloutBuffer(ModeRolloutBuffer):
    """Nests the reach-avoid backup. The constructor also takes `terminal_type`, and `add` needs `l_x=`."""

    mode = backups.REACH_AVOID


class CumulativeRolloutBuffer(ModeRolloutBuffer):
    """Nests the ordinary backup, which gives exactly SB3's GAE."""

    mode = backups.CUMULATIVE


_CLASSES = {
    backups.AVOID: (SafetyRolloutBuffer, TensorSafetyRolloutBuffer),
    backups.REACH_AVOID: (ReachAvoidRolloutBuffer, TensorReachAvoidRolloutBuffer),
    backups.CUMULATIVE: (CumulativeRolloutBuffer, TensorCumulativeRolloutBuffer),
}


def rollout_buffer_classes(mode: str) -> tuple[type[ModeRolloutBuffer], type[ModeRolloutBuffer]]:
    """The NumPy and the tensor buffer class of a mode.

    Args:
        mode: One of `MODES`.
    """
    return _CLASSES[get_mode(mode).name]
