"""The filter that changes a proposal as little as it can."""

from functools import partial
from typing import Any

import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, map_parts
from safety_sb3.controller import q_values
from safety_sb3.errors import ContractError
from safety_sb3.shield.filter import Case, SafetyFilter
from safety_sb3.stepping.actions import ActionUnits

_POINTS = 32
"""On each segment that is searched, and spread over the box."""
_ROUNDS = 3


class BarrierFilter(SafetyFilter):
    """Takes the action nearest to the proposal with `Q(s, a) - τ >= κ (V(s) - τ)`, or else the fallback.

    τ is the threshold. The value may thus close only a share `1 - κ` of its distance to τ in a step, so interventions
    begin early and small. Distance is Euclidean, with each entry of a Box scaled to [-1, 1]; discrete actions are
    as near as their numbers. These are all tried. A Box is searched, so that the action returned meets the condition,
    but a nearer one may be missed where Q has several peaks.

    Args:
        model: A learner with a Q-function, such as SAC or DQN.
        threshold: τ; by default 0.
        kappa: κ, from 0 to 1. At 0 it intervenes when a `ValueFilter` would, and nearer to 1 earlier.
        kwargs: `latch` and `emergency_action`, as for `SafetyFilter`.
    """

    def __init__(self, model: Any, threshold: float | None = None, kappa: float = 0.8, **kwargs: Any) -> None:
        super().__init__(model, threshold, **kwargs)
        if not self.controller.has_q:
            raise ContractError(
                f"BarrierFilter compares actions by Q, which {type(model).__name__} does not learn. "
                "Use a SAC or DQN learner, or another filter."
            )
        if not isinstance(self.controller.action_space, spaces.Box | spaces.Discrete):
            raise ContractError(f"BarrierFilter cannot search {self.controller.action_space}. Use a ValueFilter.")
        if not 0 <= kappa <= 1:
            raise ContractError(f"kappa={kappa} is no share. Pass a number from 0 to 1.")
        self.kappa, space, device = kappa, self.controller.action_space, self.controller.device
        self._units, self._q = ActionUnits(space, device), partial(q_values, self.controller)
        if isinstance(space, spaces.Discrete):
            self._spread = th.arange(float(space.n), device=device)[:, None]
        else:
            sobol = th.quasirandom.SobolEngine(len(self._units.low)).draw(_POINTS)
            self._spread = self._units.from_unit(2 * sobol.to(device) - 1)

    def _judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        level = self.threshold + self.kappa * (self._q(case.obs, case.fallback) - self.threshold)
        q = self._q(case.obs, case.proposals)
        passes, actions = self._clears(q, level), case.fallback.clone()
        if not passes.all():
            obs = map_parts(lambda part: part[~passes], case.obs)
            actions[~passes] = self._search(obs, case.proposals[~passes], case.fallback[~passes], level[~passes])
        return passes, q, actions

    def _search(self, obs: Obs, proposals: th.Tensor, fallback: th.Tensor, level: th.Tensor) -> th.Tensor:
        units, n = self._units, len(proposals)

        def nearest(*groups: th.Tensor) -> th.Tensor:
            """Of candidates of shape `(n, k, width)`. Where none meets the condition, the very first."""
            candidates = units.clip(th.cat(groups, dim=1)).float()
            repeated = map_parts(lambda part: part.repeat_interleave(candidates.shape[1], dim=0), obs)
            meets = self._clears(self._q(repeated, candidates.flatten(0, 1)).reshape(n, -1), level[:, None])
            distances = (units.to_unit(candidates) - units.to_unit(proposals)[:, None]).norm(dim=2)
            return candidates[th.arange(n), th.where(meets, distances, th.inf).argmin(dim=1)]

        if not units.is_box:
            return nearest(fallback[:, None], self._spread.expand(n, -1, -1))
        shares = th.linspace(0, 1, _POINTS, device=proposals.device)[:, None]

        def segment(start: th.Tensor, end: th.Tensor, reach: float = 1.0) -> th.Tensor:
            return th.lerp(start[:, None], end[:, None], reach * shares)

        def tightened(actions: th.Tensor) -> th.Tensor:
            """Moved towards the proposals, as far as the condition allows."""
            actions = nearest(segment(actions, proposals))
            return nearest(segment(actions, proposals, 1 / (_POINTS - 1)))

        best = tightened(nearest(segment(fallback, proposals), self._spread.expand(n, -1, -1)))
        for _ in range(_ROUNDS if proposals.shape[1] > 1 else 0):
            # At the nearest action, the way from the proposal is along Q's gradient.
            length = (units.to_unit(best) - units.to_unit(proposals)).norm(dim=1, keepdim=True)
            ray = segment(proposals, proposals + self._uphill(obs, best) * length * units.half_width, 2.0)
            turned = tightened(nearest(ray, th.lerp(best[:, None], ray, 0.5)))
            best = nearest(best[:, None], turned[:, None])
        return best

    def _uphill(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        """The direction in which Q rises fastest in the unit box, of length 1."""
        with th.enable_grad():
            actions = actions.clone().requires_grad_()
            (grad,) = th.autograd.grad(self._q(obs, actions).sum(), actions)
        return th.nn.functional.normalize(grad * self._units.half_width, dim=1, eps=1e-30)
