"""The filter that changes a proposal as little as it can."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import take_rows
from safety_sb3.errors import ContractError
from safety_sb3.shield.candidates import Candidates, is_large
from safety_sb3.shield.decision import Case
from safety_sb3.shield.filter import SafetyFilter

_RUNGS = (0.6, 1.001, 1.5), (1.001, 1.15, 1.6)
"""The distances tried towards the fallback and uphill, as multiples of the one that a linear Q would need."""


class BarrierFilter(SafetyFilter):
    """Takes an action near the proposal with `Q(s, a) - τ >= κ (V(s) - τ)`, or else the fallback.

    τ is the threshold, and V is the fallback's Q. The value may thus close only a share `1 - κ` of its distance to τ in
    a step, so interventions begin early and small. Distance is Euclidean, with each entry of a Box scaled to [-1, 1].
    Discrete actions are as near as their numbers, and are all tried.

    In a Box of `d` entries, a step evaluates Q at `d + 8` actions, in two passes and without gradients. The first pass
    finds Q's slope. The second tries six actions, uphill from the proposal and towards the fallback. The one that is
    returned meets the condition. It is the nearest if Q is linear in the action, and otherwise need not be.

    Args:
        model: A model with a Q-function: SAC, DQN, or any learner after `refine`.
        threshold: τ; by default the certificate's.
        kappa: κ, from 0 to 1; by default the certificate's, and otherwise 0.8. At 0 it intervenes when a `ValueFilter`
            would, and nearer to 1 earlier.
        kwargs: The keywords of `SafetyFilter`.
    """

    def __init__(self, model: Any, threshold: float | None = None, kappa: float | None = None, **kwargs: Any) -> None:
        super().__init__(model, threshold, **kwargs)
        if kappa is None:
            kappa = self.certificate.settings.get("kappa", 0.8) if self.certificate else 0.8
        if not 0 <= kappa <= 1:
            raise ContractError(f"kappa={kappa} is no share. Pass a number from 0 to 1.")
        self.kappa = float(kappa)
        if not self.controller.has_q:
            raise ContractError(
                f"BarrierFilter compares actions by Q, which {type(model).__name__} does not learn. "
                "Give it one with safety_sb3.refine(model, env), or use a ValueFilter. If refine warned that it did "
                "not help, it left the model without a Q: call it again with a higher effort."
            )
        if not isinstance(self.controller.action_space, spaces.Box | spaces.Discrete):
            raise ContractError(f"BarrierFilter cannot search {self.controller.action_space}. Use a ValueFilter.")

    def _level(self, value: th.Tensor) -> th.Tensor:
        return self.kappa * value + (1 - self.kappa) * self.threshold

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        if not is_large(case.proposals):
            return self._search(case)
        options = Candidates(self.controller, case.obs)
        both = options.q(options.units.to_unit(th.stack([case.fallback, case.proposals][not self.kappa :], 1)))
        passes, actions = self.clears(q := both[:, -1], self._level(both[:, 0])), case.fallback.clone()
        if len(rows := np.flatnonzero(~passes.numpy())):
            actions[rows] = self._search(Case(*(take_rows(part, rows) for part in case[:3])))[2]
        return passes, q, actions

    def _search(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        units = (options := Candidates(self.controller, case.obs)).units
        proposals, fallback = (units.to_unit(one)[:, None] for one in (case.proposals, case.fallback))
        if units.is_box:
            (value, q), slope = options.with_slope(fallback, proposals)
            level = self._level(value)
            tried = _remedies(proposals, fallback, slope, level - q, value - q)
            each = options.q(tried)
        else:
            each = options.q(tried := options.every_discrete())
            value, q = (each.gather(1, one[:, 0].long()) for one in (fallback, proposals))
            level = self._level(value)
        offsets = tried - proposals
        nearest, index = th.where(self.clears(each, level), (offsets * offsets).sum(2), th.inf).min(1, keepdim=True)
        best = units.from_unit(tried.gather(1, index[:, :, None].expand(-1, 1, tried.shape[2]))[:, 0])
        actions = th.where(nearest < th.inf, units.clip(best).float(), case.fallback)
        return self.clears(q, level)[:, 0], q[:, 0], actions


def _remedies(
    proposals: th.Tensor, fallback: th.Tensor, slope: th.Tensor, lack: th.Tensor, rise_to_fallback: th.Tensor
) -> th.Tensor:
    """Actions in the unit box at which Q should be higher than at the proposal by about `lack`."""
    # An entry that is at its bound cannot go further uphill, so the others must go further.
    uphill = slope * (proposals * slope.sign() < 0.98)
    ways = th.cat([fallback - proposals, uphill], 1)
    rises = th.cat([rise_to_fallback, (uphill * uphill).sum(2)], 1)
    steps = ways * (lack / rises.clamp(min=1e-20))[:, :, None]
    rungs = th.tensor(_RUNGS, device=lack.device)[:, :, None]
    return (proposals + (steps[:, :, None] * rungs).flatten(1, 2)).clamp(-1, 1)
