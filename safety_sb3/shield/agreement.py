"""One action that many uses accept. It is sought on their Q's slopes, and checked with their Q."""

import torch as th
from gymnasium import spaces

from safety_sb3.shield.candidates import nudged
from safety_sb3.shield.parts import FAR, Uses, chosen

_RUNGS = 1.02, 1.25, 1.7
"""Factors of safety on what each use asks for, since Q is not linear."""
_PROJECTIONS, _ASCENTS = 12, 8


def agreed(
    uses: Uses, offsets: th.Tensor, proposals: th.Tensor, fallback: th.Tensor, q: th.Tensor, levels: th.Tensor
) -> th.Tensor:
    """The nearest action tried at which each Q reaches its level, or else the one whose lowest `Q - offset` is highest.

    Actions are `(n, 1, width)`, in the unit box. The proposals' `q` and the levels are `(n, uses)`.
    """
    tried, space = fallback, uses.models[0].action_space
    if isinstance(space, spaces.Box):
        around, nudges = nudged(proposals)
        slopes = (uses.q(around[:, None], FAR) - q[:, :, None]) / nudges
        safest = _safest(proposals, fallback, slopes, q - offsets)
        tried = th.cat([fallback, _nearest(proposals, slopes, levels - q), safest, (safest + proposals) / 2], 1)
    elif isinstance(space, spaces.Discrete):
        tried = th.arange(float(space.n), device=q.device)[None, :, None].expand(q.shape[0], -1, -1)
    each, changes = uses.q(tried[:, None], FAR), tried - proposals
    is_accepted = (each >= levels[:, :, None]).all(1)
    distance, nearest = th.where(is_accepted, (changes * changes).sum(2), th.inf).min(1, keepdim=True)
    lowest, safest = (each - offsets[:, None]).amin(1).max(1, keepdim=True)
    best = chosen(tried, th.where(distance < th.inf, nearest, safest))
    # Where a Q is NaN, so is the search.
    return th.where((lowest > -th.inf)[:, :, None], best, fallback)


def _nearest(proposals: th.Tensor, slopes: th.Tensor, lack: th.Tensor) -> th.Tensor:
    """For each rung, the least change within the box that makes up each use's lack, by ascent on the dual problem."""
    rungs, lack = th.tensor(_RUNGS, device=lack.device), lack[:, :, None]
    wanted, slopes = th.where(lack > 0, lack * rungs, lack / rungs), slopes[:, :, None]
    steepness = (slopes * slopes).sum(3).clamp(min=1e-20)
    prices, actions = th.zeros_like(wanted), proposals
    for _ in range(_PROJECTIONS):
        short = wanted - (slopes * (actions - proposals)[:, None]).sum(3)
        # Uses that pull the same way would overshoot together.
        n_active = ((short > 0) | (prices > 0)).float().sum(1, keepdim=True)
        prices = (prices + 2 * short / steepness / (1 + n_active)).clamp(min=0)
        actions = (proposals + (prices[:, :, :, None] * slopes).sum(1)).clamp(-1, 1)
    return actions


def _safest(proposals: th.Tensor, actions: th.Tensor, slopes: th.Tensor, q: th.Tensor) -> th.Tensor:
    """From these actions, ever shorter steps uphill for the use whose Q is then lowest."""
    for step in range(_ASCENTS):
        uphill = chosen(slopes, (q + (slopes * (actions - proposals)).sum(2)).argmin(1, keepdim=True))
        actions = (actions + 0.7**step * uphill / uphill.abs().amax(2, keepdim=True).clamp(min=1e-20)).clamp(-1, 1)
    return actions
