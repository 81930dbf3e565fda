"""Wrappers that turn a simulator into a safety problem, or change what kind of problem it is."""

from safety_sb3.wrappers.actions import flatten_actions, incremental_actions, with_disturbance
from safety_sb3.wrappers.filtered import with_filter
from safety_sb3.wrappers.fixed_disturbance import FixedDisturbance
from safety_sb3.wrappers.hardware import with_delay, with_noise
from safety_sb3.wrappers.margins import with_margins
from safety_sb3.wrappers.repeat import repeat_actions
from safety_sb3.wrappers.stages import with_handover, within_target
from safety_sb3.wrappers.starts import with_starts

__all__ = [
    "FixedDisturbance",
    "flatten_actions",
    "incremental_actions",
    "repeat_actions",
    "with_delay",
    "with_disturbance",
    "with_filter",
    "with_handover",
    "with_margins",
    "with_noise",
    "with_starts",
    "within_target",
]
