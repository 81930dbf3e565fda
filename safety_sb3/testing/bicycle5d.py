"""Where safety-stable-baselines has its car."""

from safety_sb3._migration import BICYCLE

raise ImportError(BICYCLE)
