"""A filter whose decisions come from exported code, so that the code itself can be evaluated and certified."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, flat, parts
from safety_sb3._parameters import masked, split
from safety_sb3.controller import observed_space
from safety_sb3.errors import ContractError
from safety_sb3.questions import familiar
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.decision import BAD_INPUT, LATCH, RANGE, Case, Decision, FilterState, is_finite, readable
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.actions import as_actions, members

_SETTINGS = "threshold", "latch", "release", "emergency_action", "hold_steps"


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
        hold: Whether the graph was exported with `hold=True`. If not, this holds the last action where it gives none.
        start_level: The lowest value of the starts to certify; by default the original's.
    """

    def __init__(
        self,
        original: SafetyFilter,
        run: Callable[[dict[str, np.ndarray]], Any],
        sha256: str,
        *,
        certificate: Certificate | None = None,
        hold: bool = False,
        start_level: float | None = None,
    ) -> None:
        self._original, self._run, self._sha256, self._holds = original, run, sha256, hold
        self._start_level = original.start_level if start_level is None else start_level
        if certificate is not None and "code_sha256" not in certificate.settings:
            raise ContractError("That certificate was not made by running exported code. Pass this filter to certify.")
        model, settings = original.controller, {name: getattr(original, name) for name in _SETTINGS}
        if not hold and original.emergency_action is not None:
            settings["hold_steps"] = 0
        super().__init__(model, certificate=certificate, **settings)
        # The code stays as it is when the model trains on, so the value of the starts must too.
        self.model, self._pinned = original.model, model.snapshot().to(model.device)
        self._in_code = [getattr(self, name) for name in _SETTINGS]

    @property
    def kind(self) -> str:
        return self._original.kind

    @property
    def start_level(self) -> float | None:
        return self._start_level if self.certificate is None else self.certificate.start_level

    def settings(self) -> dict[str, Any]:
        return self._original.settings() | super().settings() | {"code_sha256": self._sha256}

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        raise ContractError("The rule is inside the exported code. Call the filter, or its step.")

    def _advance(self, state: FilterState, obs: Obs, proposals: th.Tensor) -> tuple[Decision, FilterState]:
        if [getattr(self, name) for name in _SETTINGS] != self._in_code:
            raise ContractError(
                "The threshold and the other settings are part of the exported code. Export a new filter."
            )
        model, pairs = self.controller, zip(self.initial_state(len(proposals)), state, strict=True)
        state = FilterState(*(first if rows is None else rows for first, rows in pairs))
        plain, given = split(space := observed_space(model), obs)
        feed = {f"obs.{key}" if key else "obs": flat(parts(plain)[key]) for key in parts(space)}
        feed |= {f"parameter.{name}": rows.float() for name, rows in given.items()}
        feed |= {"action": proposals, "latched": state.latched, "state": state.memory}
        feed |= {"last_action": state.last_action, "n_blind": state.n_blind} if self._holds else {}
        answers = self._run({name: rows.numpy(force=True) for name, rows in feed.items() if rows is not None})
        actions, value, intervened, *carried = (th.as_tensor(rows, device=model.device) for rows in answers)
        # The code gives no cause, but all besides the value can be told from its inputs.
        obs = masked(space, obs)
        window = obs if model.traits.memory is None else model.traits.memory.window(obs, state.memory)
        clean, sees = readable(model.observation_space, window)
        if not self._holds and self.emergency_action is None:
            sees = sees & members(model.action_space, flat(actions))
            actions = th.where(sees[:, None], flat(actions), state.last_action)
        held, n_blind, *memory = carried if self._holds else (actions, th.where(sees, 0, state.n_blind + 1), *carried)
        code = th.where(th.as_tensor(False if state.latched is None else state.latched), LATCH, self._cause(clean))
        is_sound = (n_blind == 0) & is_finite(proposals)
        is_sound &= isinstance(model.action_space, spaces.Box) or members(model.action_space, proposals)
        code = th.where(is_sound, th.where(familiar(model, clean), code, RANGE), BAD_INPUT)
        intervened = intervened.bool()
        after = FilterState(intervened if self.latch else None, next(iter(memory), None), flat(held), n_blind.long())
        decision = Decision(
            as_actions(model.action_space, actions).clone(), intervened.clone(), value, code * intervened
        )
        return decision, after
