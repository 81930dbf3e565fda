"""The filter that simulates ahead."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium.spaces import Box

from safety_sb3._observations import Obs, batch_length, choose_rows, each_row, map_parts, parts, take_rows, to_numpy
from safety_sb3._parameters import parameters_of
from safety_sb3.controller import memory_of, name_of, shown_to, statistics_behind
from safety_sb3.dynamics import as_dynamics
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.questions import controls, known_values
from safety_sb3.shield.decision import Case, FilterState, as_floats, as_given
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.shield.lookahead import Lookahead, as_row, holds, is_paused, pause_of, plan_of, step_width
from safety_sb3.shield.provenance import describe, describe_player
from safety_sb3.shield.vouching import idle_action, require_behaviour
from safety_sb3.stepping import game
from safety_sb3.stepping.actions import clipped, members
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.user_normalizer import standardized

_RECHECKED, _COPIES = 4, 4
_FEW = 4
"""If the committed steps go badly, it tries so many times fewer."""


class RolloutFilter(SafetyFilter):
    """Simulates the driver and then the fallback, against the adversary, and passes the proposal if that goes well.

    It goes well if `g` stays at or above `clearance`, and the last state is valued at or above the threshold. In a
    mode with a target, arriving ends the simulation and passes, unless the model was refined with `nominal`. The idea
    is the gameplay filter of Hsu, Nguyen and Fisac (L4DC 2023), here with the value to close the horizon.

    With `commit` above 1, a simulation vouches for that many steps of the driver, as in the gatekeeper of Agrawal, Chen
    and Panagou (IROS 2023). They pass without another while the observations and the proposals are as foreseen. If
    that many go badly, it tries a quarter of them. If a proposal is unforeseen, and does not pass by itself, the filter
    finishes the plan that it verified. With no plan left, the fallback then keeps control for half of `commit`.
    `protect` chooses all these settings by measurement.

    Args:
        model: A learner in a margin mode.
        dynamics: `dynamics(obs, action)` steps a batch of NumPy observations. It returns `(next_obs, g)`, followed by
            the mode's signals: `(next_obs, g, l)` in reach-avoid. For a two-player model, the action is the joint one.
            A `Dynamics` does too.
        horizon: The steps simulated, the driver's among them; by default the certificate's, and otherwise 50.
        threshold: The value that the last state needs; by default the certificate's.
        clearance: The lowest `g` allowed on the way; by default the threshold, if that is positive. Leave room for
            what the dynamics or the adversary miss: a driver who pushes on ends up exactly this far from failure.
        adversary: For a two-player model: `"learned"`, `"none"`, `"random"`, a constant, or a function of a batch of
            observations. For one player, build any disturbance into `dynamics`.
        commit: The driver's steps in a simulation; by default the certificate's, and otherwise 1.
        driver: What forecasts those steps: a model or a function of a batch of observations, without a memory. By
            default the proposal is expected to stay as it is.
        noise: The deviation of a step's error, as a number or one for each entry of the observation; by default the
            certificate's. Four simulations with such noise must then all go well.
        stop_early: Whether a simulation ends, and goes well, as soon as the fallback has brought the value to the
            threshold. That is much cheaper, and needs a high threshold. By default as certified, and otherwise not.
        kwargs: The keywords of `SafetyFilter`.
    """

    def __init__(
        self,
        model: Any,
        dynamics: Any,
        horizon: int | None = None,
        threshold: float | None = None,
        *,
        clearance: float | None = None,
        adversary: Any = "learned",
        commit: int | None = None,
        driver: Any = None,
        noise: Any = None,
        stop_early: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, threshold, **kwargs)
        certified, model = self.certificate.settings if self.certificate else {}, self.controller
        self.horizon = certified.get("horizon", 50) if horizon is None else horizon
        self._clearance = certified.get("clearance") if clearance is None else clearance
        commit = certified.get("commit", 1) if commit is None else commit
        require_counts(horizon=self.horizon, commit=commit)
        if commit > self.horizon or (commit == 1 and driver is not None):
            raise ContractError(f"commit={commit} is not usable. Pass at most the horizon, and above 1 with a driver.")
        if not (self._clearance is None or 0 <= self._clearance < np.inf):
            raise ContractError(f"Pass clearance >= 0, not {clearance}.")
        if model.traits.memory is not None:
            raise ContractError("dynamics steps one observation, and this model reads a history. Use a BarrierFilter.")
        is_learned = isinstance(adversary, str) and adversary == "learned"
        if model.disturbance_space is None and not is_learned:
            raise ContractError(f"{name_of(model)} has no disturbance to choose. Build it into dynamics.")
        self._scripted = None if is_learned else game.scripted(adversary, model.disturbance_space)
        self._forecast = None if driver is None else forecast_of(driver, model.observation_space, model.action_space)
        self._described = {
            "adversary": describe_player(adversary),
            "driver": None if driver is None else describe(driver),
        }
        self.horizon, self.commit, self.dynamics = int(self.horizon), int(commit), dynamics
        self.noise = _deviations(certified.get("noise") if noise is None else noise, model.observation_space)
        self.stop_early = bool(certified.get("stop_early") if stop_early is None else stop_early)
        self.initial_state()

    @property
    def dynamics(self) -> Any:
        """As it was given."""
        return self._given

    @dynamics.setter
    def dynamics(self, dynamics: Any) -> None:
        self._dynamics = as_dynamics(dynamics)
        self._given, self._described = dynamics, self._described | {"dynamics": describe(dynamics)}

    @property
    def clearance(self) -> float:
        """The lowest `g` allowed on the way. Unless it was given, it follows the threshold."""
        return max(self.threshold or 0.0, 0.0) if self._clearance is None else float(self._clearance)

    @clearance.setter
    def clearance(self, clearance: float) -> None:
        self._clearance = clearance

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"clearance": self.clearance, "noise": self.noise, **self._described}

    def check_certificate(self) -> None:
        if self.certificate and (self.certificate.settings.get("driver") is None) != (self._forecast is None):
            raise ContractError("Pass the driver= that this filter was certified with, or none if it had none.")
        super().check_certificate()
        if self.certificate is not None:
            # What a function reads can change at any time.
            require_behaviour(self.certificate, self, _RECHECKED)

    def initial_state(self, n: int = 1) -> FilterState:
        state = super().initial_state(n)
        if self.commit == 1:
            return state
        if self.latch:
            raise ContractError("A latch would break off the steps that were committed to. Pass commit=1, or no latch.")
        width = step_width(self.controller) + 1
        return state._replace(plan=state.last_action.new_full((n, self.commit, 2, width), th.nan))

    def foresee(self, obs: Obs, actions: th.Tensor) -> list[th.Tensor]:
        """What one simulated step gives. A certificate knows the dynamics, the adversary and the driver by this.

        Args:
            obs: A batch of observations.
            actions: A flat control for each.
        """
        after, g, signals = self._lookahead.step(obs, actions)
        return [*parts(after).values(), g, *signals.values(), *([self._forecast(obs)] if self._forecast else [])]

    @property
    def _lookahead(self) -> Lookahead:
        return Lookahead(self.controller, self._dynamics, self._scripted, self._forecast)

    def _fallback(self, obs: Obs, plan: Any) -> tuple[th.Tensor, Any]:
        fallback = controls(self.controller, obs)
        if (blank := self.initial_state(len(fallback)).plan) is None or plan is None or plan.shape != blank.shape:
            return fallback, blank
        # The fallback was verified from the plan's end, and not from its middle. So the plan is finished first.
        is_kept = holds(left := th.cat([plan[:, 1:], blank[:, :1]], 1), row := as_row(obs))
        return choose_rows(is_kept, left[:, 0, 0, row.shape[1] : -1], fallback), left

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        if (plan := case.plan) is None:
            passes, lowest, _ = self._verified(case.obs, case.proposals[:, None], 1)
            return passes, lowest, case.fallback
        seen, actions = as_row(case.obs), case.fallback.clone()
        # Under noise, what was verified is the driver's answer to each state, and not one action.
        expected = self._forecast(case.obs).to(actions) if self.noise and self._forecast else None
        passes, lowest = holds(plan, th.cat([seen, case.proposals], 1), expected), plan[:, 0, 0, -1].clone()
        if len(rows := np.flatnonzero(~(passes | is_paused(plan)).cpu())):
            passes[rows], lowest[rows] = self._replanned(plan, rows, case.obs, case.proposals[:, None], self.commit)
        # Near the edge, a few of the driver's steps may go well where all do not. Stepping in later costs it less.
        if self.commit >= _FEW and len(rows := rows[~passes.numpy(force=True)[rows]]):
            few = round(self.commit / _FEW)
            passes[rows], lowest[rows] = self._replanned(plan, rows, case.obs, case.proposals[:, None], few)
        is_adrift = ~(passes | holds(plan, seen) | is_paused(plan))
        # The machine has left its plan. What remains of that may still be a better way out than the fallback.
        if len(rows := np.flatnonzero((is_adrift & plan[:, 0, 0, 0].isfinite()).cpu())):
            rest = plan[:, :, 0, seen.shape[1] : -1]
            rows = rows[self._replanned(plan, rows, case.obs, rest, self.commit)[0].cpu().numpy()]
            actions[rows], is_adrift[rows] = plan[rows, 0, 0, seen.shape[1] : -1], False
        plan[is_adrift] = pause_of(plan[is_adrift], lowest[is_adrift])
        return passes, lowest, actions

    def _replanned(
        self, plan: th.Tensor, rows: np.ndarray, obs: Obs, script: th.Tensor, n_driven: int
    ) -> tuple[th.Tensor, th.Tensor]:
        """Simulate some rows, and make each future that goes well the plan. Returns which do, and their lowest `g`."""
        passes, lowest, driven = self._verified(obs := take_rows(obs, rows), script[rows], n_driven)
        steps = plan_of(driven, lowest, as_row(obs).shape[1])
        steps = th.cat([steps, th.full_like(plan[rows, n_driven:], th.nan)], 1)
        plan[rows] = choose_rows(passes, steps, plan[rows])
        return passes, lowest

    def _verified(self, obs: Obs, script: th.Tensor, n_driven: int) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Which futures go well in all their copies, their lowest `g`, and the driver's steps in each copy."""
        copies, noise = 1, None
        if self.noise is not None:
            # The same draws at each step keep the filter a function of its inputs. Each comes with its opposite.
            draws = th.randn(self.horizon, _COPIES // 2, len(self.noise), generator=th.Generator().manual_seed(0))
            copies, noise = _COPIES, (th.cat([draws, -draws], 1) * th.tensor(self.noise)).to(script)
        obs, script = (map_parts(lambda part: each_row(part, copies), one) for one in (obs, script))
        settles = self._is_settled if self.stop_early else None
        future = self._lookahead.play(obs, script, n_driven, self.horizon, self.clearance, noise, copies, settles)
        lowest, arrived, is_whole = (th.as_tensor(one, device=script.device) for one in future[:3])
        ends_well = arrived | (is_whole & self._is_settled(future.end))
        passes = ((lowest >= self.clearance) & ends_well).view(-1, copies).all(1)
        return passes, lowest.view(-1, copies).amin(1), future.driven.unflatten(0, (-1, copies))

    def _is_settled(self, obs: Obs) -> th.Tensor:
        return self.clears(known_values(self.controller, obs))


def can_be_asked_ahead(driver: Any) -> bool:
    """Whether it has no memory, which a question about the future would spoil."""
    is_player = callable(driver) or hasattr(driver, "predict")
    return is_player and not hasattr(driver, "reset") and memory_of(driver) is None


def forecast_of(driver: Any, observed: Any, space: Any) -> Act:
    """What a model, or a function of NumPy observations, would propose. Nothing stands for a proposal that is NaN."""
    if not can_be_asked_ahead(driver):
        raise ContractError(
            f"The filter asks the driver about states to come, which {describe_player(driver)} cannot answer. Pass a "
            "model or a function that has no memory, or leave driver out."
        )
    statistics = statistics_behind(driver)

    def forecast(obs: Obs) -> th.Tensor:
        seen = to_numpy(standardized(shown_to(driver, observed, obs), statistics))
        given = driver.predict(seen, deterministic=True)[0] if hasattr(driver, "predict") else driver(seen)
        rows = th.as_tensor(as_floats(space, as_given(space, given, batch_length(obs))))
        rows = clipped(space, rows) if isinstance(space, Box) else rows
        return choose_rows(members(space, rows), rows, th.tensor(idle_action(space)))

    return forecast


def _deviations(noise: Any, space: Any) -> list[float] | None:
    if noise is None:
        return None
    if not (isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)):
        raise ContractError(f"Noise cannot be added to {space}. Leave noise out, and raise the clearance.")
    sizes, n = np.ravel(noise).astype(float), math.prod(space.shape)
    plain = n - len(parameters_of(space))
    if len(sizes) not in (1, plain, n) or not ((sizes >= 0) & (sizes < np.inf)).all():
        raise ContractError(
            f"noise={noise} is not usable. Pass a deviation >= 0, or one for each of the {plain} entries."
        )
    # Parameters are known exactly.
    return np.pad(np.broadcast_to(sizes[:plain], plain), (0, n - plain)).tolist()
