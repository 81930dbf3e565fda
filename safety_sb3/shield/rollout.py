"""The filter that simulates ahead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, from_user, map_parts, parts, to_numpy
from safety_sb3._torch import widest_float
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.questions import controls, disturbances, values
from safety_sb3.shield.filter import Case, DefaultInt, SafetyFilter, readable
from safety_sb3.shield.provenance import describe, describe_player
from safety_sb3.stepping import game
from safety_sb3.stepping.actions import as_actions

_HORIZON = DefaultInt(50)


class RolloutFilter(SafetyFilter):
    """Simulates the proposal and then the fallback, against the adversary, and passes the proposal if that goes well.

    It goes well if `g` stays at or above `clearance`, and the last state is valued at or above the threshold. In a
    mode with a target, arriving ends the simulation and passes, unless the model was refined with `nominal`. The idea
    is the gameplay filter of Hsu, Nguyen and Fisac (L4DC 2023), here with the value to close the horizon.

    Args:
        model: A learner in a margin mode.
        dynamics: `dynamics(obs, action)` steps a batch of NumPy observations. It returns `(next_obs, g)`, followed by
            the mode's signals: `(next_obs, g, l)` in reach-avoid. For a two-player model, the action is the joint one.
        horizon: The steps simulated, the proposal's among them; by default the certificate's, and otherwise 50.
        threshold: The value that the last state needs; by default the certificate's, and otherwise 0.
        clearance: The lowest `g` allowed on the way; by default the threshold, if that is positive. Leave room for
            what the dynamics or the adversary miss: a driver who pushes on ends up exactly this far from failure.
        adversary: For a two-player model: `"learned"`, `"none"`, `"random"`, a constant, or a function of a batch of
            observations. For one player, build any disturbance into `dynamics`.
        kwargs: `certificate`, `latch` and `emergency_action`, as for `SafetyFilter`.
    """

    _can_be_traced = False

    def __init__(
        self,
        model: Any,
        dynamics: Callable[[Any, np.ndarray], tuple[Any, ...]],
        horizon: int = _HORIZON,
        threshold: float | None = None,
        *,
        clearance: float | None = None,
        adversary: Any = "learned",
        **kwargs: Any,
    ) -> None:
        horizon = self._certified("horizon", horizon, kwargs.get("certificate"))
        clearance = self._certified("clearance", clearance, kwargs.get("certificate"))
        require_counts(horizon=horizon)
        if not (callable(dynamics) and (clearance is None or 0 <= clearance < np.inf)):
            raise ContractError(f"Pass a function as dynamics and clearance >= 0, not {dynamics!r} and {clearance}.")
        self.dynamics, self.horizon, self._clearance = dynamics, int(horizon), clearance
        self._described = {"dynamics": describe(dynamics), "adversary": describe_player(adversary)}
        super().__init__(model, threshold, **kwargs)
        if self.controller._memory is not None:
            raise ContractError("dynamics steps one observation, and this model reads a history. Use a BarrierFilter.")
        self._disturb: game.Act | None = None
        is_learned = isinstance(adversary, str) and adversary == "learned"
        if (box := self.controller.disturbance_space) is not None:
            self._disturb = partial(disturbances, self.controller) if is_learned else game.scripted(adversary, box)
        elif not is_learned:
            raise ContractError(f"{type(model).__name__} has no disturbance to choose. Build it into dynamics.")

    @property
    def clearance(self) -> float:
        """The lowest `g` allowed on the way. Unless it was given, it follows the threshold."""
        return max(self.threshold, 0.0) if self._clearance is None else float(self._clearance)

    @clearance.setter
    def clearance(self, clearance: float) -> None:
        self._clearance = clearance

    def _settings(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "clearance": self.clearance, **self._described, **super()._settings()}

    def _judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        model, actions = self.controller, case.proposals
        obs = seen = map_parts(_as_numbers, model.observation_space, case.obs)
        lowest = th.full((len(actions),), th.inf, device=actions.device)
        arrived = th.zeros_like(lowest, dtype=th.bool)
        for t in range(self.horizon):
            actions = controls(model, seen) if t else actions
            obs, g, signals = self._simulate(obs, seen, actions)
            seen, is_readable = readable(model.observation_space, obs)
            # minimum keeps a NaN, which then fails every comparison.
            lowest = th.where(arrived, lowest, th.minimum(lowest, th.where(is_readable & g.isfinite(), g, th.nan)))
            if model._ends_at_target and model.mode.arrived is not None:
                arrived |= model.mode.arrived(**signals)
            if (arrived | ~(lowest >= self.clearance)).all():
                break
        passes = (lowest >= self.clearance) & (arrived | self._clears(values(model, seen), self.threshold))
        return passes, lowest, case.fallback

    def _simulate(self, obs: Obs, seen: Obs, control: th.Tensor) -> tuple[Obs, th.Tensor, dict[str, th.Tensor]]:
        names, device = self.controller.mode.signals, control.device
        if self._disturb is None:
            actions = as_actions(self.controller.action_space, control)
        else:
            actions = th.cat([control, self._disturb(seen).to(device)], dim=1)
        result = self.dynamics(to_numpy(obs), to_numpy(actions))
        if not isinstance(result, tuple) or len(result) < 2 + len(names):
            raise ContractError(f"dynamics must return the tuple ({', '.join(['next_obs', 'g', *names])}).")
        after = map_parts(lambda old, new: th.tensor(from_user(new)).to(old), obs, result[0])
        g, *signals = (
            th.tensor(np.ravel(from_user(column)), device=device).float() for column in result[1 : 2 + len(names)]
        )
        shapes = [tuple(part.shape) for part in (*parts(after).values(), g, *signals)]
        expected = [tuple(part.shape) for part in parts(obs).values()] + [(len(control),)] * (1 + len(names))
        if shapes != expected:
            raise ContractError(f"dynamics returned the shapes {shapes}. Return {expected}.")
        return after, g, dict(zip(names, signals, strict=True))


def _as_numbers(space: spaces.Space, part: th.Tensor) -> th.Tensor:
    """Whole numbers in a Box of floats become floats, so that the simulated states are not rounded to their type."""
    is_whole = np.issubdtype(space.dtype, np.floating) and not part.is_floating_point()
    return part.to(widest_float(part.device)) if is_whole else part
