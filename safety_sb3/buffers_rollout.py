"""Rollout buffers with nested returns, for PPO and A2C. Learners choose the right one themselves."""

from functools import cache
from typing import Any

from safety_sb3 import backups
from safety_sb3.buffers_tensor import (
    TensorCumulativeRolloutBuffer,
    TensorReachAvoidRolloutBuffer,
    TensorSafetyRolloutBuffer,
)
from safety_sb3.registry import get_mode
from safety_sb3.storage.rollout import ModeRolloutBuffer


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
        mode: One of `MODES`, or a plugin's, whose classes are composed.
    """
    found = get_mode(mode)
    return _CLASSES.get(found.name) or (
        _composed(found.name, found.prefix, False),
        _composed(found.name, found.prefix, True),
    )


@cache
def _composed(mode: str, prefix: str, on_device: bool) -> Any:
    def reduce(buffer: Any) -> tuple[Any, ...]:
        # Pickle cannot find the class by its name.
        return _blank, (mode, on_device), vars(buffer)

    attributes = {"mode": mode, "on_device": on_device, "__module__": __name__, "__reduce__": reduce}
    return type(f"{'Tensor' * on_device}{prefix}RolloutBuffer", (ModeRolloutBuffer,), attributes)


def _blank(mode: str, on_device: bool) -> Any:
    return object.__new__(rollout_buffer_classes(mode)[on_device])
