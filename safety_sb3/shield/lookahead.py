"""Simulated futures in the user's dynamics, and the plan that is kept of one that went well."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th

from safety_sb3._observations import Obs, batch_length, flat, map_parts, parts, take_rows
from safety_sb3.controller import Controller, ends_at_target
from safety_sb3.dynamics import Dynamics
from safety_sb3.questions import controls, disturbances
from safety_sb3.shield.decision import readable
from safety_sb3.stepping.actions import as_actions
from safety_sb3.stepping.game import Act

GLANCE = 5
"""The fallback's steps between two looks at whether it has settled."""
_SLACK, _ROUNDING = 3e-3, 1e-6
"""A plan holds within this share of a step's change, and of an entry's size."""


class Future(NamedTuple):
    """A row for each simulated copy.

    Attributes:
        lowest: The lowest `g` on the way; NaN after a step that gave no numbers.
        arrived: Whether it ended at the target, or settled.
        is_whole: Whether it ran to the last step.
        end: The observation after that step, where it did.
        driven: Of the shape `(n, steps, width)`: each of the driver's steps, as its flat observation and its action.
    """

    lowest: np.ndarray
    arrived: np.ndarray
    is_whole: np.ndarray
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
        self,
        obs: Obs,
        script: Any,
        n_driven: int,
        n_steps: int,
        floor: float,
        noise: Any = None,
        copies: int = 1,
        settles: Callable[[Obs], th.Tensor] | None = None,
    ) -> Future:
        """The driver's steps, and then the fallback's, up to `n_steps` in all.

        `script` has the driver's first actions, as `(n, steps, width)`. Where one is NaN, the fallback acts.
        A row stops once `g` is below `floor`, and with it the others of its group of `copies`. It arrives at the
        target, or where the fallback `settles`. `noise[t]` is added to the observations after step `t`, and is
        repeated if it has fewer rows.
        """
        model, n, end = self.model, batch_length(obs), map_parts(th.zeros_like, obs)
        driven = th.full((n, n_driven, step_width(model)), th.nan, dtype=th.float32, device=model.device)
        # The books are kept in NumPy, which costs less than torch for each of these many small steps.
        lowest, (arrived, is_whole), rows = np.full(n, np.inf, np.float32), np.zeros((2, n), bool), np.arange(n)
        target: Any = model.mode.arrived if ends_at_target(model) else None
        for t in range(n_steps):
            if t >= n_driven:
                actions = controls(model, obs)
            else:
                if self.forecast is not None and t >= script.shape[1]:
                    actions = self.forecast(obs).to(script)
                else:
                    actions = script[rows, min(t, script.shape[1] - 1)]
                actions = th.where(actions.isnan(), controls(model, obs), actions) if actions.isnan().any() else actions
                driven[rows, t] = th.cat([as_row(obs), actions], 1)
            obs, g, signals = self.step(obs, actions)
            if noise is not None:
                obs = obs + noise[t, rows % noise.shape[1]].view_as(obs)
            obs, is_readable = readable(model.observation_space, obs)
            margins = g.numpy(force=True)
            is_known = is_readable.numpy(force=True) & np.isfinite(margins)
            # minimum keeps a NaN, which then fails every comparison.
            lowest[rows] = np.minimum(lowest[rows], np.where(is_known, margins, np.nan))
            if target is not None:
                arrived[rows] = target(**signals).numpy(force=True)
            if settles is not None and t >= n_driven and (t - n_driven + 1) % GLANCE == 0:
                arrived[rows] |= settles(obs).numpy(force=True)
            if not (goes_on := (lowest.reshape(-1, copies).min(1) >= floor)[rows // copies] & ~arrived[rows]).all():
                rows, obs = rows[goes_on], take_rows(obs, np.flatnonzero(goes_on))
            if not len(rows):
                break
        is_whole[rows] = True
        end = map_parts(lambda blank, part: blank.index_put([th.as_tensor(rows)], part.to(blank)), end, obs)
        return Future(lowest, arrived, is_whole, end, driven)


def step_width(model: Controller) -> int:
    """The numbers in an observation and an action."""
    return sum(math.prod(space.shape) for space in (*parts(model.observation_space).values(), model.action_space))


def as_row(obs: Obs) -> th.Tensor:
    """Each observation's numbers."""
    return th.cat([flat(part) for _, part in sorted(parts(obs).items())], 1)


def plan_of(driven: th.Tensor, lowest: th.Tensor, n_seen: int) -> th.Tensor:
    """From the copies of each future, of the shape `(n, copies, steps, width)`, to a plan `(n, steps, 2, width + 1)`.

    Each step has the observation and the action that are expected, and then how far each entry may be off. The last
    column is the future's lowest `g`. A step that is NaN is not planned. The observation, which has `n_seen` entries,
    may also be off by the spread of the copies.
    """
    centre = driven.median(1).values
    change = centre.diff(dim=1, prepend=centre[:, :1]).abs().nan_to_num().amax(1, keepdim=True)
    reach, (low, high) = _SLACK * change + _ROUNDING * centre.abs(), driven[..., :n_seen].aminmax(dim=1)
    centre[..., :n_seen], reach[..., :n_seen] = (low + high) / 2, reach[..., :n_seen] + high - low
    plan = th.stack([centre, reach], 2)
    return th.cat([plan, lowest[:, None, None, None].expand(-1, *plan.shape[1:3], 1)], 3)


def pause_of(plan: th.Tensor, lowest: th.Tensor) -> th.Tensor:
    """For futures that went badly: a plan that leaves half of its steps to the fallback, wherever that goes.

    The next step's future would most often go badly too, and such a one takes longest to simulate.
    """
    pause, n = th.full_like(plan, th.nan), (plan.shape[1] + 1) // 2
    pause[:, :n, 1], pause[:, :n, 0, -1] = th.inf, lowest[:, None]
    return pause


def is_paused(plan: th.Tensor) -> th.Tensor:
    """Where the plan's first step is of `pause_of`."""
    return plan[:, 0, 1, 0] == th.inf


def holds(plan: th.Tensor, given: th.Tensor, action: th.Tensor | None = None) -> th.Tensor:
    """Where these numbers are what the plan's first step expects: an observation, and perhaps an action.

    A given `action` is expected in place of the plan's.
    """
    centre, reach = plan[:, 0, :, : given.shape[1]].unbind(1)
    centre = centre if action is None else th.cat([centre[:, : -action.shape[1]], action], 1)
    return ((given - centre).abs() <= reach).all(1)
