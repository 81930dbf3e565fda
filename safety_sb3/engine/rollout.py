"""A released import path."""

from safety_sb3.storage.rollout import ModeRolloutBuffer as ModeRolloutBuffer
