"""SB3's actors in the env's units."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from safety_sb3.stepping.actions import ActionUnits


class _ActionBox(nn.Module):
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
    policy.action_box = _ActionBox(units)
    policy.action_net.register_forward_hook(policy.action_box.stretch)
    log_width = units.half_width.log()
    # gSDE with full_std=False has one column for all actions.
    policy.log_std.data += log_width if policy.log_std.shape[-1] == len(log_width) else log_width.mean()
