"""The one-player SAC learners."""

from stable_baselines3.sac.policies import Actor

from safety_sb3 import backups
from safety_sb3.engine.players import OnePlayer
from safety_sb3.reach_avoid_mixin import ReachAvoidMixin
from safety_sb3.sac_base import AbstractSAC


class AbstractSAC1P(OnePlayer, AbstractSAC):
    """One-player SAC in the mode given as `mode=`. Parameters as for `AbstractSAC`."""

    def control_actor(self) -> Actor:
        return self.actor


class SafetySAC1P(AbstractSAC1P):
    """SAC that learns from which states failure can be avoided for ever. Parameters as for `AbstractSAC1P`."""

    mode = backups.AVOID


class ReachAvoidSAC1P(ReachAvoidMixin, AbstractSAC1P):
    """SAC that learns from which states the target can be reached safely. `AbstractSAC1P` with `terminal_type`."""


class CumulativeSAC1P(AbstractSAC1P):
    """Ordinary SAC with SB3's defaults, on the same envs and tools as the others. Parameters as for `AbstractSAC1P`."""

    mode = backups.CUMULATIVE
