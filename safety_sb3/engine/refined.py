"""How a learner holds what `refine` fitted, and answers through it."""

import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, batch_length, from_user
from safety_sb3.engine.collection import Collector
from safety_sb3.errors import ContractError
from safety_sb3.files import limits
from safety_sb3.networks.fitted import Fit
from safety_sb3.networks.privileged import without
from safety_sb3.stepping.actions import members
from safety_sb3.stepping.margins import as_names

ENTRY = "refined"
"""The fit's name among a learner's parameters, and so in a checkpoint."""


class Refinable(Collector):
    """A learner that `refine` can give a better controller and a measured value.

    Attributes:
        refinement: The `RefinementReport` of the last `refine` in this process, or None.
    """

    refinement: Any = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_refined", "refinement"]

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """SB3's `get_parameters`. Those of a refined model include the fit."""
        parameters, fit = super().get_parameters(), self._refined
        return parameters if fit is None else parameters | {ENTRY: {"design": fit.design, "weights": fit.state_dict()}}

    @property
    def _deployed_space(self) -> spaces.Space:
        """What a fit sees."""
        return without(self._input_space, self.critic_only)

    def _rebuilt_fit(self, stored: Any) -> Fit:
        design, weights = stored["design"], stored["weights"]
        design = design | {"margin_names": as_names(design["margin_names"])}
        if design["margin_names"] and len(design["margin_names"]) != design["n_pieces"]:
            raise ContractError("The fit's margin names do not match its networks. Use another copy of the checkpoint.")
        size = sum(100 + tensor.numel() * tensor.element_size() for tensor in weights.values())
        # Building networks draws their first weights, which must not move the caller's generator.
        with limits.networks_within(size), th.random.fork_rng(devices=[]):
            fit = Fit(self._deployed_space, [player.actor.action_space for player in self._players], **design)
        fit.load_state_dict(weights)
        return fit.to(self.device).frozen()

    def _discard_fit(self, cause: str) -> None:
        if self._refined is not None:
            warnings.warn(
                f"{cause} discards what refine fitted, and goes on from the learner's own networks. Refine anew.",
                stacklevel=3,
            )
        self._refined = self.refinement = None

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        self._discard_fit("learn")
        return result

    def _answer_q(self, obs: Any, control: Any, state: Any = None) -> np.ndarray:
        def q(batch: Obs) -> th.Tensor:
            return self._q_of_control(batch, self._checked_controls(from_user(control), batch_length(batch)))

        return self._answer(obs, q, state)

    def _q_of_control(self, obs: Obs, controls: th.Tensor) -> th.Tensor:
        own, *others = self._players
        if self._refined is not None:
            return self._refined.q(obs, [controls, *(self._deployed(1, obs) for _ in others)])
        obs = self._for_critic(obs)
        actions = self._joint_action(obs, own.units.to_unit(controls))
        return self._margin_values(self.network_q(obs, actions)).amin(1)  # type: ignore[attr-defined]

    def _joint_action(self, obs: Obs, controls: th.Tensor) -> th.Tensor:
        return controls

    def _deployed(self, index: int, obs: Obs, deterministic: bool = True, **inputs: Any) -> th.Tensor:
        """A player's flat actions in the env's units, from the fit if that acts for it."""
        if self._refined is not None and self._refined.acts_for(index):
            return self._refined.act(index, obs)
        player = self._players[index]
        return player.to_env(self._choose(player, self._for_actor(obs), deterministic, **inputs))

    def _checked_controls(self, control: Any, n: int) -> th.Tensor:
        space = self.policy.action_space
        width = int(np.prod(space.shape or ()))
        control = np.asarray(control, np.float64)
        if control.size != width and (control.size != n * width or len(control) != n):
            raise ContractError(
                f"{n} observations got controls of shape {control.shape}. Pass one of {space} for each."
            )
        rows = control.reshape(-1, width)
        if isinstance(space, spaces.Box):
            slack = 1e-5 * np.ravel(np.abs(space.low) + np.abs(space.high))
            is_inside = ((rows >= space.low.ravel() - slack) & (rows <= space.high.ravel() + slack)).all(1)
        else:
            is_inside = members(space, th.tensor(rows)).numpy()
        if not is_inside.all():
            outside = rows[~is_inside][0]
            raise ContractError(f"The control {outside} is outside {space}, where nothing was learned. Clip it first.")
        return th.as_tensor(rows, dtype=th.float32, device=self.device).expand(n, width)
