"""Rollout buffers for a `TensorVecEnv`: the same as those in `buffers_rollout`, with tensors on `device` as columns."""

from safety_sb3 import backups
from safety_sb3.storage.rollout import ModeRolloutBuffer


class TensorSafetyRolloutBuffer(ModeRolloutBuffer):
    """`SafetyRolloutBuffer` on a device, with the same parameters."""

    mode, on_device = backups.AVOID, True


class TensorReachAvoidRolloutBuffer(ModeRolloutBuffer):
    """`ReachAvoidRolloutBuffer` on a device, with the same parameters."""

    mode, on_device = backups.REACH_AVOID, True


class TensorCumulativeRolloutBuffer(ModeRolloutBuffer):
    """`CumulativeRolloutBuffer` on a device, with the same parameters."""

    mode, on_device = backups.CUMULATIVE, True
