"""An actor on its own: acting in the env's units, and frozen as it is now."""

from copy import copy, deepcopy
from typing import Any

import torch as th
from torch import nn

from safety_sb3._observations import Obs, to_device
from safety_sb3.engine.players import join
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.game import Act


def acting(actor: Any, deterministic: bool = True) -> Act:
    """The actor's own part of the action, in the env's units."""
    units = ActionUnits(actor.action_space, actor.device)

    @th.no_grad()
    def act(obs: Obs) -> th.Tensor:
        actions = join([actor._predict(to_device(obs, units.device), deterministic)])
        return units.clip(units.from_unit(actions) if actor.squash_output else actions)

    return act


class Frozen(nn.Module):
    """A copy of one of a policy's actors, with the observation statistics that it was used to."""

    def __init__(self, actor: Any, policy: Any) -> None:
        super().__init__()
        # The distribution caches tensors of the last update, which cannot be deep-copied.
        substitutes = {id(actor.action_dist): copy(actor.action_dist), id(actor.optimizer): None}
        if actor is policy:
            substitutes[id(policy.dstb_actor)] = None
        self.actor, self.normalizer = deepcopy((actor, getattr(policy, "obs_normalizer", None)), substitutes)
        self.eval()
