"""The driver that tries to crash from behind a filter."""

import math

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, to_device
from safety_sb3.questions import controls
from safety_sb3.shield.candidates import Candidates
from safety_sb3.shield.decision import readable
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.actions import ActionUnits

_LONGEST_HOLD = 300
_SHARES = 1.0, 0.7, 0.4, 0.15
"""Of the way from the fallback to the worst corner of the box."""


class Hostile:
    """Each episode draws one of two tactics, since either has a blind spot.

    One takes the action that Q rates lowest, of those that the filter will not simply discard. It cannot find the
    places where Q is too hopeful. The other ignores Q and holds a corner of the box for a random time. Without a Q,
    the first tactic does the opposite of the fallback.
    """

    def __init__(self, shield: SafetyFilter, n_envs: int) -> None:
        space, device = shield.controller.action_space, shield.controller.device
        self._shield, self._units = shield, ActionUnits(space, device)
        self._follows_q = th.zeros(n_envs, 1, dtype=th.bool, device=device)
        self._change = th.zeros(n_envs, 1, device=device)
        self._held = th.zeros(n_envs, math.prod(space.shape), device=device)

    def _corners(self) -> th.Tensor:
        drawn = self._units.uniform(len(self._held)).float()
        return drawn.sign() if self._units.is_box else drawn

    def reset(self, envs: np.ndarray) -> None:
        """Episodes begin where `envs` is true."""
        is_new = th.as_tensor(envs, device=self._held.device)[:, None]
        self._follows_q = th.where(is_new, th.rand_like(self._change) < 0.5, self._follows_q)
        self._change = th.where(is_new, _LONGEST_HOLD ** -th.rand_like(self._change).sqrt(), self._change)
        self._held = th.where(is_new, self._corners(), self._held)

    def __call__(self, obs: Obs) -> th.Tensor:
        self._held = th.where(th.rand_like(self._change) < self._change, self._corners(), self._held)
        obs, _ = readable(self._shield.controller.observation_space, to_device(obs, self._held.device))
        actions = th.where(self._follows_q, self._worst(obs), self._held)
        return self._units.clip(self._units.from_unit(actions)).float()

    @th.no_grad()
    def _worst(self, obs: Obs) -> th.Tensor:
        shield, model = self._shield, self._shield.controller
        switches = shield.kind == "ValueFilter"
        options, fallback = Candidates(model, obs), self._units.to_unit(controls(model, obs))[:, None]
        if not (model.has_q and isinstance(model.action_space, spaces.Box | spaces.Discrete)):
            return -fallback[:, 0].sign() if self._units.is_box else self._held
        if self._units.is_box:
            corner = -options.with_slope(fallback, fallback)[1].sign()
            if not switches:
                return corner[:, 0]
            tried = th.lerp(fallback, corner, th.tensor(_SHARES, device=corner.device)[:, None])
        else:
            tried = options.every_discrete()
        q = options.q(tried)
        if switches:
            q = th.where(shield.clears(q), q, th.inf)
        return tried[th.arange(len(q)), q.argmin(1)]
