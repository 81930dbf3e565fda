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
from safety_sb3.shield.filter import Case, Decision, SafetyFilter, readable
from safety_sb3.stepping.memory import newest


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

    _can_be_traced = False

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
        settings: Any = {"latch": original.latch, "emergency_action": original._emergency_action}
        super().__init__(original.model, original.threshold, certificate=certificate, **settings)

    def _kind(self) -> str:
        return self._original._kind()

    def _settings(self) -> dict[str, Any]:
        return {**self._original._settings(), "code_sha256": self._sha256}

    def _decide(self, obs: Obs, proposals: th.Tensor, latched: th.Tensor | None) -> Decision:
        if (self.threshold, self.latch) != (self._original.threshold, self._original.latch):
            raise ContractError("The threshold and the latch are part of the exported code. Export a new filter.")
        model, memory, n = self.controller, self.controller._memory, len(proposals)
        now = parts(newest(space := observed_space(model), obs))
        feed = {f"obs.{key}" if key else "obs": flat(now[key]) for key in parts(space)} | {"action": proposals}
        if self.latch:
            feed["latched"] = th.zeros(n, dtype=th.bool) if latched is None else latched
        if memory is not None:
            feed["state"] = th.nn.functional.pad(memory.past(obs), (1, 0), value=1)
        answers = self._run({name: rows.numpy(force=True) for name, rows in feed.items()})
        actions, value, intervened, *state = (th.as_tensor(rows, device=model.device) for rows in answers)
        # Episodes keep their memory in torch, which is only the code's own if every step leaves the two equal.
        if memory is not None and not th.equal(state[0], memory.after(obs, flat(actions))):
            raise ContractError("The exported code remembers other things than the model. Export it anew.")
        clean, is_readable = readable(model.observation_space, obs)
        return Decision(flat(actions), intervened.bool(), value, ~is_readable, familiar(model, clean))

    def _judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        decision = self._decide(case.obs, case.proposals, None)
        return ~decision.intervened, decision.value, decision.actions
