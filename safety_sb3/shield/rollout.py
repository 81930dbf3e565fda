"""The filter that simulates ahead."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, parts
from safety_sb3.controller import ends_at_target, name_of
from safety_sb3.dynamics import as_dynamics
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.questions import controls, disturbances, known_values
from safety_sb3.shield.decision import Case, readable
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.shield.provenance import describe, describe_player
from safety_sb3.shield.vouching import require_behaviour
from safety_sb3.stepping import game
from safety_sb3.stepping.actions import as_actions

_RECHECKED = 4


class RolloutFilter(SafetyFilter):
    """Simulates the proposal and then the fallback, against the adversary, and passes the proposal if that goes well.

    It goes well if `g` stays at or above `clearance`, and the last state is valued at or above the threshold. In a
    mode with a target, arriving ends the simulation and passes, unless the model was refined with `nominal`. The idea
    is the gameplay filter of Hsu, Nguyen and Fisac (L4DC 2023), here with the value to close the horizon.

    Args:
        model: A learner in a margin mode.
        dynamics: `dynamics(obs, action)` steps a batch of NumPy observations. It returns `(next_obs, g)`, followed by
            the mode's signals: `(next_obs, g, l)` in reach-avoid. For a two-player model, the action is the joint one.
            A `Dynamics` does too.
        horizon: The steps simulated, the proposal's among them; by default the certificate's, and otherwise 50.
        threshold: The value that the last state needs; by default the certificate's.
        clearance: The lowest `g` allowed on the way; by default the threshold, if that is positive. Leave room for
            what the dynamics or the adversary miss: a driver who pushes on ends up exactly this far from failure.
        adversary: For a two-player model: `"learned"`, `"none"`, `"random"`, a constant, or a function of a batch of
            observations. For one player, build any disturbance into `dynamics`.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(model, threshold, **kwargs)
        certified, model = self.certificate.settings if self.certificate else {}, self.controller
        self.horizon = certified.get("horizon", 50) if horizon is None else horizon
        self._clearance = certified.get("clearance") if clearance is None else clearance
        require_counts(horizon=self.horizon)
        if not (self._clearance is None or 0 <= self._clearance < np.inf):
            raise ContractError(f"Pass clearance >= 0, not {clearance}.")
        if model.traits.memory is not None:
            raise ContractError("dynamics steps one observation, and this model reads a history. Use a BarrierFilter.")
        is_learned = isinstance(adversary, str) and adversary == "learned"
        if model.disturbance_space is None and not is_learned:
            raise ContractError(f"{name_of(model)} has no disturbance to choose. Build it into dynamics.")
        self._scripted = None if is_learned else game.scripted(adversary, model.disturbance_space)
        self.horizon, self._described, self.dynamics = (
            int(self.horizon),
            {"adversary": describe_player(adversary)},
            dynamics,
        )

    @property
    def dynamics(self) -> Any:
        """As it was given."""
        return self._given

    @dynamics.setter
    def dynamics(self, dynamics: Any) -> None:
        self._dynamics = as_dynamics(dynamics)
        self._given, self._described = (
            dynamics,
            {"dynamics": describe(dynamics), "adversary": self._described["adversary"]},
        )

    @property
    def clearance(self) -> float:
        """The lowest `g` allowed on the way. Unless it was given, it follows the threshold."""
        return max(self.threshold or 0.0, 0.0) if self._clearance is None else float(self._clearance)

    @clearance.setter
    def clearance(self, clearance: float) -> None:
        self._clearance = clearance

    def settings(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "clearance": self.clearance, **self._described, **super().settings()}

    def check_certificate(self) -> None:
        super().check_certificate()
        if self.certificate is not None:
            # What a function reads can change at any time.
            require_behaviour(self.certificate, self, _RECHECKED)

    def foresee(self, obs: Obs, actions: th.Tensor) -> list[th.Tensor]:
        """What one simulated step gives. A certificate knows the dynamics and the adversary by this.

        Args:
            obs: A batch of observations.
            actions: A flat control for each.
        """
        after, g, signals = self._simulate(obs, obs, actions)
        return [*parts(after).values(), g, *signals.values()]

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        model, actions, obs, seen = self.controller, case.proposals, case.obs, case.obs
        lowest = th.full((len(actions),), th.inf, dtype=th.float32, device=actions.device)
        arrived = th.zeros_like(lowest, dtype=th.bool)
        for t in range(self.horizon):
            actions = controls(model, seen) if t else actions
            obs, g, signals = self._simulate(obs, seen, actions)
            seen, is_readable = readable(model.observation_space, obs)
            # minimum keeps a NaN, which then fails every comparison.
            lowest = th.where(arrived, lowest, th.minimum(lowest, th.where(is_readable & g.isfinite(), g, th.nan)))
            if ends_at_target(model) and model.mode.arrived is not None:
                arrived |= model.mode.arrived(**signals)
            if (arrived | ~(lowest >= self.clearance)).all():
                break
        passes = (lowest >= self.clearance) & (arrived | self.clears(known_values(model, seen)))
        return passes, lowest, case.fallback

    def _simulate(self, obs: Obs, seen: Obs, control: th.Tensor) -> tuple[Obs, th.Tensor, dict[str, th.Tensor]]:
        if (model := self.controller).disturbance_space is None:
            actions = as_actions(model.action_space, control)
        else:
            against = disturbances(model, seen) if self._scripted is None else self._scripted(seen)
            actions = th.cat([control, against.to(control)], dim=1)
        return self._dynamics.simulate(model.observation_space, obs, actions, model.mode.signals)
