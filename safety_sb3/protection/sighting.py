"""The settings of a filter that looks ahead, measured in the user's dynamics. That takes no step of the env."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import take_rows
from safety_sb3.dynamics import Dynamics
from safety_sb3.errors import ContractError
from safety_sb3.networks.fitted import Fit, as_rows
from safety_sb3.protection.modelling import StepModel
from safety_sb3.questions import known_values
from safety_sb3.refinement.descent import nearness, some_rows
from safety_sb3.shield.lookahead import GLANCE, Lookahead
from safety_sb3.stepping.actions import as_actions

_RUN, _COMPARED, _STARTS = 8, 4000, 512
"""Errors are summed over runs of steps, since those of a wrong model add up faster than noise does."""
_EXACT = 0.01
"""Dynamics whose errors are below this share of a step's change need no noise."""
_CLEARANCE = 0.03
"""In units of the smallest margin's typical size."""


class Sight(NamedTuple):
    """Keywords of `RolloutFilter`."""

    horizon: int
    commit: int
    clearance: float
    noise: list[float] | None

    def warier(self) -> Self:
        """For another try, after episodes failed."""
        noise = self.noise and [1.5 * size for size in self.noise]
        return self._replace(horizon=round(1.3 * self.horizon), clearance=3 * self.clearance, noise=noise)


def errors_of(dynamics: Dynamics, fit: Fit, model: StepModel) -> tuple[list[float] | None, float]:
    """The noise that stands for what the dynamics miss of the env's newest steps, and their mean error in `g`."""
    space, batch = fit.features.space, (batch := model.transitions.batch()).take(~batch.lost)
    rows = batch.episode.argsort(stable=True)[-_COMPARED:]
    batch = batch.take(rows[len(rows) % _RUN * (len(rows) > _RUN) :])
    actions = batch.action if len(fit.player_spaces) > 1 else as_actions(fit.player_spaces[0], batch.action)
    after, g, _ = dynamics.simulate(space, fit.features.from_rows(batch.obs), actions)
    errors, changes = batch.next_obs - as_rows(space, after), (batch.next_obs - batch.obs).abs().mean(0)
    # A NaN says that the step is unknown.
    is_known, real = errors.isfinite().all(1) & g.isfinite(), batch.margins.amin(1)
    sizes, moves = errors[is_known].abs().mean(0), changes > 0
    if not is_known.any() or (sizes > changes)[moves].float().mean() > 0.5:
        raise ContractError(
            "dynamics foresees the env's steps worse than a model in which nothing moves. Check its time step, its "
            "units and the order of its entries, or leave it out."
        )
    if ((g >= 0) != (real >= 0))[is_known].float().mean() > 0.5:
        raise ContractError("dynamics and the env disagree on which states have failed. Check the sign of its g.")
    g_error = float((g - real)[is_known].abs().median())
    if (sizes <= _EXACT * changes)[moves].all() or not isinstance(space, spaces.Box) or space.dtype.kind != "f":
        return None, g_error
    runs = th.stack([run.sum(0) for run in th.where(is_known[:, None], errors, 0).split(_RUN)])
    return (math.sqrt(math.pi / 2 / _RUN) * runs.abs().mean(0)).tolist(), g_error


@th.no_grad()
def measured(
    dynamics: Dynamics, controller: Any, fit: Fit, model: StepModel, recovery: int, may_commit: bool
) -> tuple[float, Sight]:
    """The value from which the fallback is safe for good, and how far to look for it.

    The fallback plays for long from states near the edge. The level lies between the highest value on a way that
    failed in the end, and the values at which the others came to rest.
    """
    noise, g_error = errors_of(dynamics, fit, model)
    states = model.safe_steps()[0]
    obs = fit.features.observations(states[some_rows(states, 40 * _STARTS)])
    weights = nearness(known_values(controller, obs).nan_to_num(-9) - 0.1, 0.15)
    obs = take_rows(obs, th.multinomial(weights, _STARTS).cpu().numpy())
    ahead, rows = Lookahead(controller, dynamics), np.arange(_STARTS)
    values = np.full((math.ceil(max(4 * recovery, 200) / GLANCE), _STARTS), -np.inf)
    for row in values:
        draws = noise and th.randn(GLANCE, len(rows), len(noise), device=states.device) * states.new_tensor(noise)
        future = ahead.play(obs, None, 0, GLANCE, 0.0, draws)
        obs, rows = take_rows(future.end, np.flatnonzero(future.is_whole)), rows[future.is_whole]
        if not len(rows):
            break
        row[rows] = known_values(controller, obs).nan_to_num(-np.inf).numpy(force=True)
    lost, saved = np.delete(values, rows, 1).max(0).clip(0), values[:, rows]
    at_rest = float(np.quantile(saved[-1].clip(0), 0.1)) if len(rows) else 1.0
    # With noise, some fail from anywhere.
    level = float(f"{max((min(np.quantile([0, *lost], 0.98), at_rest) + at_rest) / 2, 0.02):.2g}")
    arrivals = (is_in := saved >= level).argmax(0)[is_in.any(0)]
    commit = int(np.clip(round(recovery / 8), 2, 8)) if may_commit else 1
    # A few take very long, and the filter's slowest step would too.
    n_steps = GLANCE * math.ceil(np.clip(recovery / GLANCE, *2 + np.quantile([0, *arrivals], [0.75, 0.98])))
    return level, Sight(commit + n_steps, commit, _CLEARANCE * float(fit.scales.min()) + 3 * g_error, noise)
