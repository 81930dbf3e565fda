"""SB3's actors as players: their part of the action, and their units."""

from dataclasses import dataclass
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from safety_sb3._observations import Obs
from safety_sb3.stepping.actions import ActionUnits


@dataclass(eq=False)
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

    def __post_init__(self) -> None:
        self.units = ActionUnits(self.actor.action_space, self.actor.device)

    @property
    def optimizer(self) -> th.optim.Optimizer:
        """That of its actor."""
        return self.actor.optimizer

    def act(self, obs: Obs, deterministic: bool, **inputs: Any) -> th.Tensor:
        """Flat actions as the actor puts them out. `inputs` are its further keywords, such as action masks."""
        return join([self.actor._predict(obs, deterministic, **inputs)])

    def to_env(self, actions: th.Tensor) -> th.Tensor:
        """What `act` gave, in the env's units and within its bounds."""
        return self.units.clip(self.units.from_unit(actions) if self.actor.squash_output else actions)


def join(actions: list[th.Tensor]) -> th.Tensor:
    """The flat joint action from each player's batch of actions."""
    rows = [action.reshape(action.shape[0], -1) for action in actions]
    return rows[0] if len(rows) == 1 else th.cat(rows, dim=1)


class ActionBox(nn.Module):
    """Stretches a Gaussian policy's means from [-1, 1] to the env's box."""

    centre: th.Tensor
    half_width: th.Tensor

    def __init__(self, units: ActionUnits) -> None:
        super().__init__()
        self.register_buffer("centre", units.centre)
        self.register_buffer("half_width", units.half_width)

    def stretch(self, _layer: nn.Module, _inputs: Any, mean: th.Tensor) -> th.Tensor:
        return th.addcmul(self.centre, mean, self.half_width)


def fit_to_action_box(policy: ActorCriticPolicy) -> None:
    """Make a Gaussian policy start and learn as it would in [-1, 1], while its actions stay in the env's units."""
    units = ActionUnits(policy.action_space, policy.device)
    if not units.is_box or policy.squash_output or ((units.low == -1) & (units.high == 1)).all():
        return
    policy.action_box = ActionBox(units)
    policy.action_net.register_forward_hook(policy.action_box.stretch)
    log_width = units.half_width.log()
    # gSDE with full_std=False has one column for all actions.
    policy.log_std.data += log_width if policy.log_std.shape[-1] == len(log_width) else log_width.mean()
