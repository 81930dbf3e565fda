"""How a learner holds what `refine` fitted."""

import warnings
from typing import Any

import torch as th

from safety_sb3.engine.collection import Collector
from safety_sb3.errors import ContractError
from safety_sb3.files import limits
from safety_sb3.learned import RefinedController
from safety_sb3.networks.fitted import Fit
from safety_sb3.networks.privileged import without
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
        return [*super()._excluded_save_params(), "_refined", "refinement", "_controller", "_built_from", "_writes"]

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """SB3's `get_parameters`. Those of a refined model include the fit."""
        parameters, fit = super().get_parameters(), self._refined
        return parameters if fit is None else parameters | {ENTRY: {"design": fit.design, "weights": fit.state_dict()}}

    def keep_refinement(self, refined: RefinedController | None, report: Any) -> None:
        """How `refine` changes the model in place.

        Args:
            refined: The controller to answer through from now on; None to go on as it is.
            report: The `RefinementReport`.
        """
        self._refined, self.refinement = self._refined if refined is None else refined.fit, report

    def _rebuilt_fit(self, stored: Any) -> Fit:
        design, weights = stored["design"], stored["weights"]
        design = design | {"margin_names": as_names(design["margin_names"])}
        if design["margin_names"] and len(design["margin_names"]) != design["n_pieces"]:
            raise ContractError("The fit's margin names do not match its networks. Use another copy of the checkpoint.")
        size = sum(100 + tensor.numel() * tensor.element_size() for tensor in weights.values())
        space = without(self._input_space, self.critic_only)
        # Building networks draws their first weights, which must not move the caller's generator.
        with limits.networks_within(size), th.random.fork_rng(devices=[]):
            fit = Fit(space, [player.actor.action_space for player in self._players], **design)
        fit.load_state_dict(weights)
        return fit.to(self.device).frozen()

    def after_new_weights(self, cause: str) -> None:
        """Drop all that followed from the policy's earlier weights.

        Args:
            cause: What replaced them, for the warning if a refinement is lost.
        """
        self._discard_fit(cause)
        self._reset_noise()
        self.as_controller()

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
