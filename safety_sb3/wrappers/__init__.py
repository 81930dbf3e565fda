"""Wrappers that change what kind of problem an env is."""

from safety_sb3.wrappers.fixed_disturbance import FixedDisturbance

__all__ = ["FixedDisturbance"]
