"""The one-player PPO learners."""

from safety_sb3 import backups
from safety_sb3.engine.players import OnePlayer
from safety_sb3.ppo_base import AbstractPPO
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin


class AbstractPPO1P(OnePlayer, AbstractPPO):
    """One-player PPO in the mode given as `mode=`. Parameters as for `AbstractPPO`."""


class SafetyPPO1P(AbstractPPO1P):
    """PPO that learns from which states failure can be avoided for ever. Parameters as for `AbstractPPO1P`."""

    mode = backups.AVOID


class ReachAvoidPPO1P(ReachAvoidMixin, AbstractPPO1P):
    """PPO that learns from which states the target can be reached safely. `AbstractPPO1P` with `terminal_type`."""


class CumulativePPO1P(AbstractPPO1P):
    """Ordinary PPO with SB3's defaults, on the same envs and tools as the others. Parameters as for `AbstractPPO1P`."""

    mode = backups.CUMULATIVE
