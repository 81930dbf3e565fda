"""Who chooses which part of the action. The loops and updates go over a list of players, however long."""

from dataclasses import dataclass
from typing import Any

import torch as th


@dataclass(frozen=True)
class Player:
    """One decision maker.

    Args:
        name: What the logs call it.
        actor: The network that it acts with: an actor-critic policy, a SAC actor or a Q-network.
        columns: Its entries of the flat action. The players' columns follow each other in list order.
        sign: 1 if it maximises the value, -1 if it minimises it.
    """

    name: str
    actor: Any
    columns: slice
    sign: float


def join(actions: list[th.Tensor]) -> th.Tensor:
    """The flat joint action from each player's batch of actions."""
    rows = [action.reshape(action.shape[0], -1) for action in actions]
    return rows[0] if len(rows) == 1 else th.cat(rows, dim=1)


class OnePlayer:
    """The mixin of a one-player algorithm, whose control chooses the whole action. List it first among the bases."""

    policy: Any

    def control_actor(self) -> Any:
        """The network that acts; by default the policy."""
        return self.policy

    def _make_players(self) -> list[Player]:
        return [Player("ctrl", self.control_actor(), slice(None), 1.0)]
