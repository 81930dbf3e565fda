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
    rows = [action.reshape(len(action), -1) for action in actions]
    return rows[0] if len(rows) == 1 else th.cat(rows, dim=1)


class OnePlayer:
    """The control chooses the whole action."""

    policy: Any

    def _control_actor(self) -> Any:
        return self.policy

    def _make_players(self) -> list[Player]:
        return [Player("ctrl", self._control_actor(), slice(None), 1.0)]
