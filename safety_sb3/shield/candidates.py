"""Q for several actions at each observation, in one pass through the networks."""

from typing import Any

import torch as th

from safety_sb3._observations import Obs, each_row, map_parts
from safety_sb3.controller import Controller, Learned
from safety_sb3.questions import as_inputs, q_values
from safety_sb3.stepping.actions import ActionUnits

_NUDGE = 0.7
"""The step of a finite difference, in the unit box. It is about as long as a correction. Over a short one Q changes so
little that rounding would show in the action, which would then differ between Python, ONNX and C."""


def is_large(proposals: th.Tensor) -> bool:
    """Most proposals of a good driver pass, and in a large batch it pays to search only for the others."""
    return not (th.compiler.is_compiling() or th.jit.is_tracing()) and proposals.is_cpu and len(proposals) >= 32


def nudged(actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Single actions with each entry in turn moved towards the box's middle, and by how much."""
    nudges = th.where(actions > 0, -_NUDGE, _NUDGE)
    return actions + nudges * th.eye(actions.shape[2], device=actions.device), nudges


class Candidates:
    """Actions have the shape `(n, k, width)`, in the unit box if they are a Box's. Values have the shape `(n, k)`."""

    def __init__(self, controller: Controller, obs: Obs) -> None:
        self._controller, self._obs, self.units = (
            controller,
            obs,
            ActionUnits(controller.action_space, controller.device),
        )
        self._shortcut = controller.q_at(obs) if isinstance(controller, Learned) else None

    def q(self, actions: th.Tensor) -> th.Tensor:
        """The value of each."""
        if self._shortcut is not None:
            return self._shortcut(actions)
        k = actions.shape[1]
        repeated = map_parts(lambda part: each_row(part, k), self._obs)
        model, controls = self._controller, self.units.from_unit(actions.flatten(0, 1))
        if isinstance(model, Learned):
            # The filter has checked the range already.
            return model.estimate_q(as_inputs(model, repeated), controls).reshape(-1, k)
        return q_values(model, repeated, controls).reshape(-1, k)

    def with_slope(self, other: th.Tensor, actions: th.Tensor) -> tuple[tuple[th.Tensor, th.Tensor], th.Tensor]:
        """The values of two single actions, and Q's slope at the second, by differences towards the box's middle."""
        around, nudges = nudged(actions)
        first, second, others = self.q(th.cat([other, actions, around], 1)).split([1, 1, actions.shape[2]], 1)
        return (first, second), (others - second)[:, None] / nudges

    def every_discrete(self) -> th.Tensor:
        """All actions of a Discrete space."""
        space: Any = self.units.space
        first = next(iter(self._obs.values())) if isinstance(self._obs, dict) else self._obs
        return th.arange(float(space.n), device=first.device)[None, :, None].expand(first.shape[0], -1, -1)
