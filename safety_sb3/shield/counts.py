"""What a filter in use keeps count of, and says."""

import warnings
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import flat, parts
from safety_sb3._parameters import joined
from safety_sb3.controller import Controller, observed_space
from safety_sb3.errors import ContractError
from safety_sb3.networks.ranges import within
from safety_sb3.questions import as_tensors
from safety_sb3.shield.decision import BAD_INPUT, CAUSES, RANGE, Decision, FilterState


class Counts:
    """Decisions by their cause. Those of tensors are summed on their device."""

    def __init__(self) -> None:
        self.n_decisions, self._of_arrays = 0, np.zeros(len(CAUSES), np.int64)
        self._of_tensors: Any = 0

    def add(self, decision: Decision) -> None:
        """Count one decision, or a batch."""
        if isinstance(code := decision.code, th.Tensor):
            self._of_tensors = self._of_tensors + (code[:, None] == th.arange(len(CAUSES), device=code.device)).sum(0)
        else:
            self._of_arrays += np.bincount(code := np.ravel(code), minlength=len(CAUSES))
        self.n_decisions += len(code)

    def by_cause(self) -> dict[str, int]:
        """The interventions for each cause."""
        total = self._of_arrays + th.as_tensor(self._of_tensors).cpu().numpy()
        return dict(zip(CAUSES[1:], total[1:].tolist(), strict=True))


def warn_of(shield: Any, decision: Decision, state: FilterState, obs: Any, /, **parameters: Any) -> None:
    """Say why a decision of arrays was made without the value, or refuse if the filter has been blind for too long."""
    codes = np.ravel(decision.code).tolist()
    if BAD_INPUT in codes and (n_blind := int(state.n_blind.max())):
        stray = ", or a parameter is outside its range" * bool(shield.parameters)
        if n_blind > shield.hold_steps and shield.emergency_action is None:
            raise ContractError(
                f"The observation or the fallback has not been finite for {n_blind} steps in a row{stray}, and no "
                "action is known to be safe. Stop the machine, or build the filter with an emergency_action that does."
            )
        action = "The last action is held" if n_blind <= shield.hold_steps else "Using emergency_action"
        warnings.warn(f"An observation or the fallback is not finite{stray}. {action}.", stacklevel=3)
    elif RANGE in codes:
        obs = joined(observed_space(shield.controller), obs, parameters)
        warnings.warn(f"{out_of_range(shield.controller, obs)}. The fallback acts there.", stacklevel=3)


def out_of_range(model: Controller, obs: Any) -> str:
    """Which entry makes a model unfamiliar with what a user handed in."""
    if not getattr(model, "has_learned", True):
        return "The model has made no update yet, and knows no state"
    batch, known = as_tensors(model, obs)[0], model.known_range()
    for key, entries in within(known, batch).items():
        for column in (~entries & flat(parts(batch)[key]).isfinite()).any(0).nonzero()[:1, 0].tolist():
            name, (low, high) = f"obs[{key!r}]" if key else "obs", known[key][:, column].tolist()
            # Not its reading, or Python would repeat the warning at every step.
            return f"Entry {column} of {name} is far outside the training range, which allows {low:.4g} to {high:.4g}"
    return "An observation is far outside the training range"
