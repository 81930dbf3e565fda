"""The one-player side of the naming law. The loops and updates go over a list of players, however long."""

from typing import Any

from safety_sb3.networks.actors import Player


class OnePlayer:
    """The mixin of a one-player algorithm, whose control chooses the whole action. List it first among the bases."""

    policy: Any

    def control_actor(self) -> Any:
        """The network that acts; by default the policy."""
        return self.policy

    def _make_players(self) -> list[Player]:
        return [Player("ctrl", self.control_actor(), slice(None), 1.0)]
