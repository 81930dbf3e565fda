"""A filter whose decisions come from exported code, so that the code itself can be evaluated and certified."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, flat, parts
from safety_sb3.controller import observed_space
from safety_sb3.errors import ContractError
from safety_sb3.questions import familiar
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.decision import BAD_INPUT, LATCH, RANGE, VALUE, Case, Decision, FilterState, is_finite, readable
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.actions import as_actions


class ExportedFilter(SafetyFilter):
    """Stands for a filter that runs outside torch. `evaluate`, `certify` and `with_filter` take it like any other.

    Its threshold is fixed, so `certify` tests that one alone. Its certificate names the code, and no other filter
    accepts it. Which starts are certified is still decided by the model's value in torch.

    Args:
        original: The filter that was exported.
        run: Plays the exported graph on a batch. It takes the inputs that `export_onnx` describes, as a dict of arrays,
            and returns the outputs in their order. Observations and actions come as flat rows of float32.
        sha256: A hash of the exported code.
        certificate: What `certify` returned for this code.
    """

    def __init__(
        self,
        original: SafetyFilter,
        run: Callable[[dict[str, np.ndarray]], Any],
        sha256: str,
        *,
        certificate: Certificate | None = None,
    ) -> None:
        self._original, self._run, self._sha256 = original, run, sha256
        if certificate is not None and "code_sha256" not in certificate.settings:
            raise ContractError("That certificate was not made by running exported code. Pass this filter to certify.")
        settings = {name: getattr(original, name) for name in ("latch", "emergency_action", "hold_steps")}
        super().__init__(original.model, original.threshold, certificate=certificate, **settings)

    @property
    def kind(self) -> str:
        return self._original.kind

    def settings(self) -> dict[str, Any]:
        return {**self._original.settings(), "code_sha256": self._sha256}

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        raise ContractError("The rule is inside the exported code. Call the filter, or its step.")

    def _advance(self, state: FilterState, obs: Obs, proposals: th.Tensor) -> tuple[Decision, FilterState]:
        if (self.threshold, self.latch) != (self._original.threshold, self._original.latch):
            raise ContractError("The threshold and the latch are part of the exported code. Export a new filter.")
        model, pairs = self.controller, zip(self.initial_state(len(proposals)), state, strict=True)
        state = FilterState(*(first if rows is None else rows for first, rows in pairs))
        feed = {f"obs.{key}" if key else "obs": flat(parts(obs)[key]) for key in parts(observed_space(model))}
        feed |= {"action": proposals, "latched": state.latched, "state": state.memory}
        feed |= {"last_action": state.last_action, "n_blind": state.n_blind}
        answers = self._run({name: rows.numpy(force=True) for name, rows in feed.items() if rows is not None})
        actions, value, intervened, *memory = (th.as_tensor(rows, device=model.device) for rows in answers)
        # The code gives no cause, but all besides the value can be told from its inputs.
        window = obs if model.traits.memory is None else model.traits.memory.window(obs, state.memory)
        clean, sees = readable(model.observation_space, window)
        code = th.where(th.as_tensor(False if state.latched is None else state.latched), LATCH, VALUE)
        code = th.where(sees & is_finite(proposals), th.where(familiar(model, clean), code, RANGE), BAD_INPUT)
        intervened, n_blind = intervened.bool(), th.where(sees, 0, state.n_blind + 1)
        after = FilterState(intervened if self.latch else None, next(iter(memory), None), flat(actions), n_blind)
        return Decision(as_actions(model.action_space, actions), intervened, value, code * intervened), after
