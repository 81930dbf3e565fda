"""Simulated futures in the user's dynamics, and the plan that is kept of one that went well."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th

from safety_sb3._observations import Obs, flat, map_parts, parts, take_rows
from safety_sb3.controller import Controller, ends_at_target
from safety_sb3.dynamics import Dynamics
from safety_sb3.questions import controls, disturbances
from safety_sb3.shield.decision import readable
from safety_sb3.stepping.actions import as_actions
from safety_sb3.stepping.game import Act

_SLACK, _ROUNDING, _SPREADS = 3e-3, 1e-6, 2.0
"""A plan holds within this share of a step's change, of an entry's size, and so many times the spread of its noise."""


class Future(NamedTuple):
    """A row for each simulated copy.

    Attributes:
        lowest: The lowest `g` on the way; NaN after a step that gave no numbers.
        arrived: Whether it ended at the target.
        is_whole: Whether it ran to the last step.
        end: The observation after that step, where it did.
        driven: Of the shape `(n, steps, width)`: each of the driver's steps, as its flat observation and its action.
    """

    lowest: th.Tensor
    arrived: th.Tensor
    is_whole: th.Tensor
    end: Obs
    driven: th.Tensor


@dataclass
class Lookahead:
    """Who plays in the simulation. Without a `forecast`, the driver is expected to hold its proposal."""

    model: Controller
    dynamics: Dynamics
    adversary: Act | None = None
    forecast: Act | None = None

    def step(self, obs: Obs, control: th.Tensor) -> tuple[Obs, th.Tensor, dict[str, th.Tensor]]:
        """One step, against the adversary."""
        if (model := self.model).disturbance_space is None:
            actions = as_actions(model.action_space, control)
        else:
            against = disturbances(model, obs) if self.adversary is None else self.adversary(obs)
            actions = th.cat([control, against.to(control)], dim=1)
        return self.dynamics.simulate(model.observation_space, obs, actions, model.mode.signals)

    def play(
        self, obs: Obs, first: th.Tensor, n_driven: int, n_steps: int, floor: float, noise: Any = None, copies: int = 1
    ) -> Future:
        """The driver's steps, of which `first` is the first, and then the fallback's, up to `n_steps` in all.

        A row stops once `g` is below `floor`, and with it the others of its group of `copies`. `noise[t]` is added to
        the observations after step `t`, and is repeated if it has fewer rows.
        """
        model, n, actions = self.model, len(first), first
        lowest, end = first.new_full((n,), th.inf), map_parts(th.zeros_like, obs)
        driven = first.new_full((n, n_driven, as_row(obs).shape[1] + first.shape[1]), th.nan)
        (arrived, is_whole), rows = th.zeros(2, n, dtype=th.bool, device=first.device), th.arange(n).to(first.device)
        has_target = ends_at_target(model) and model.mode.arrived is not None
        for t in range(n_steps):
            if t >= n_driven:
                actions = controls(model, obs)
            else:
                actions = self.forecast(obs).to(first) if t and self.forecast else first[rows]
                driven[rows, t] = th.cat([as_row(obs), actions], 1)
            obs, g, signals = self.step(obs, actions)
            if noise is not None:
                obs = obs + noise[t, rows % noise.shape[1]].view_as(obs)
            obs, is_readable = readable(model.observation_space, obs)
            # minimum keeps a NaN, which then fails every comparison.
            lowest[rows] = th.minimum(lowest[rows], th.where(is_readable & g.isfinite(), g, th.nan))
            goes_on = (lowest >= floor).view(-1, copies).all(1).repeat_interleave(copies)[rows]
            if has_target:
                arrived[rows] = model.mode.arrived(**signals)  # type: ignore[misc]
                goes_on &= ~arrived[rows]
            if not goes_on.all():
                rows, obs = rows[goes_on], take_rows(obs, np.flatnonzero(goes_on.cpu()))
            if not len(rows):
                break
        is_whole[rows] = True
        end = map_parts(lambda blank, part: blank.index_put([rows], part.to(blank)), end, obs)
        return Future(lowest, arrived, is_whole, end, driven)


def as_row(obs: Obs) -> th.Tensor:
    """Each observation's numbers."""
    return th.cat([flat(part) for _, part in sorted(parts(obs).items())], 1)


def plan_of(driven: th.Tensor, lowest: th.Tensor) -> th.Tensor:
    """From the copies of each future, of the shape `(n, copies, steps, width)`, to a plan `(n, steps, 2, width + 1)`.

    Each step has the observation and the action that are expected, and then how far each entry may be off. The last
    column is the future's lowest `g`. A step that is NaN is not planned.
    """
    centre = driven.median(1).values
    change = centre.diff(dim=1).abs().nan_to_num().amax(1, keepdim=True)
    reach = _SLACK * change + _ROUNDING * centre.abs() + _SPREADS * (driven.amax(1) - driven.amin(1))
    plan = th.stack([centre, reach], 2)
    return th.cat([plan, lowest[:, None, None, None].expand(-1, *plan.shape[1:3], 1)], 3)


def holds(plan: th.Tensor, given: th.Tensor, first: int = 0) -> th.Tensor:
    """Where these numbers are what the plan's first step expects, from its column `first` on."""
    centre, reach = plan[:, 0, :, first : first + given.shape[1]].unbind(1)
    return ((given - centre).abs() <= reach).all(1)
