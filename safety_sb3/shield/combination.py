"""Several filters, or several uses of one, as one filter."""

import os
from collections.abc import Sequence
from typing import Any

import torch as th
from gymnasium import spaces

from safety_sb3.controller import ends_at_target, observed_space
from safety_sb3.errors import ContractError
from safety_sb3.questions import controls
from safety_sb3.shield.agreement import agreed
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.candidates import is_large
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.decision import Case
from safety_sb3.shield.filter import SafetyFilter, ValueFilter
from safety_sb3.shield.filter_file import write_combination
from safety_sb3.shield.parts import FAR, CombinedController
from safety_sb3.stepping.actions import ActionUnits


def combine(
    parts: Sequence[tuple[SafetyFilter, Any]],
    certificate: Certificate | None = None,
    *,
    observation_space: spaces.Box | None = None,
    **kwargs: Any,
) -> SafetyFilter:
    """Several filters, or one filter used for each of several things, as one filter.

    A proposal passes if every use of every part passes it. Otherwise it looks for one action near the proposal that
    they all accept. If it finds none, it takes the one that leaves the lowest value highest. Two limits may each
    be kept and not both, so the parts' certificates say nothing of the whole: pass it to `certify`.

    It keeps a frozen copy of each part's model, with its threshold and its kappa. It has the parameters of all its
    parts, and those of one name get one value.

    Args:
        parts: Pairs of a filter and its view. Each is a `BarrierFilter`, or a `ValueFilter` with a Q, on a flat Box,
            and all have one action space. A view gives the filter its plain observation out of the whole one. None
            gives all of it. Indices of shape `(d,)` make one use, and `(k, d)` make k. A function takes a batch of
            NumPy observations, and returns the shape `(n, d)` or `(n, k, d)`, where k may change from call to call.
            It may also return a tuple of that and bools of shape `(n, k)`, which say what things are there.
        certificate: What `certify` returned for this combination.
        observation_space: That of the whole observation. By default it ends at the highest index, and with functions
            alone it may have any length.
        kwargs: `latch`, `release`, `emergency_action` and `hold_steps`, as for `SafetyFilter`. They are the whole's, so
            if a part latches or has an emergency action, say here what the whole does.
    """
    are_pairs = isinstance(parts, Sequence) and all(isinstance(one, Sequence) and len(one) == 2 for one in parts)
    if not (are_pairs and parts):
        raise ContractError("combine takes a list of pairs, such as [(shield, view), (other, None)].")
    for i, (shield, _) in enumerate(parts):
        _require_part(shield, f"Part {i}", parts[0][0])
        for names in () if certificate else (("latch", "release"), ("emergency_action",)):
            if getattr(shield, names[0]) and not kwargs.keys() & names:
                raise ContractError(f"Part {i} has its own {names[0]}. Give combine {'= or '.join(names)}= too.")
    shields, views = zip(*parts, strict=True)
    thresholds, kappas = [one.threshold for one in shields], [getattr(one, "kappa", 0.0) for one in shields]
    model = CombinedController([one.controller for one in shields], views, thresholds, observation_space)
    return Combination(model, min(thresholds), kappas, certificate=certificate, **kwargs)


def _require_part(shield: Any, name: str, first: SafetyFilter) -> None:
    if type(shield) not in (BarrierFilter, ValueFilter) or not (model := shield.controller).has_q:
        raise ContractError(
            f"{name}, a {type(shield).__name__}, cannot say by a Q which actions it accepts. Pass a BarrierFilter, or "
            "a ValueFilter whose model has a Q, as after refine. Of a combination, list the parts."
        )
    shield.require_ready()
    if model.action_space != first.controller.action_space:
        raise ContractError(
            f"{name} has the action space {model.action_space}, and part 0 {first.controller.action_space}. They must "
            "agree on one action, so train them with the same action space."
        )
    space, memory = observed_space(model), model.traits.memory
    if not (isinstance(space, spaces.Box) and len(space.shape) == 1) or (memory is not None and not memory.length):
        raise ContractError(f"{name} observes {space}, or is recurrent. Train it on a flat Box, with any history=.")
    if model.mode.strict and not (shield.threshold or 0) > 0:
        raise ContractError(f"{name} has a strict mode, where a value of 0 is no win. Give it a threshold above 0.")
    if ends_at_target(model):
        raise ContractError(f"{name} says nothing of what follows an arrival. Call refine(model, env, nominal=driver).")


class Combination(SafetyFilter):
    """What `combine` returns. Its threshold is the lowest of its parts', and the others keep their distance to it."""

    def __init__(self, model: CombinedController, threshold: float, kappas: list[float], **kwargs: Any) -> None:
        super().__init__(model, threshold, **kwargs)
        self._kappas = tuple(kappas)

    def settings(self) -> dict[str, Any]:
        return {"kappas": [*self._kappas], **super().settings()}

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        model: Any = self.controller
        uses, units = model.uses(case.obs), ActionUnits(model.action_space, case.proposals.device)
        proposals, fallback = (units.to_unit(one)[:, None] for one in (case.proposals, case.fallback))
        own = units.to_unit(uses.ask(controls, 0.0))[:, :, None]
        value, q = uses.q(th.cat([own, proposals[:, None].expand_as(own)], 2), FAR).unbind(2)
        offsets, kappas = uses.each(model.offsets), uses.each(self._kappas)
        levels = kappas * value + (1 - kappas) * (self.threshold + offsets)
        passes, given, best = (q >= levels).all(1), (proposals, fallback, q, levels), fallback
        if not is_large(case.proposals):
            best = agreed(uses, offsets, *given)
        elif len(rows := (~passes).nonzero()[:, 0]):
            best = best.index_put((rows,), agreed(uses.rows(rows), offsets, *(one[rows] for one in given)))
        return passes, (q - offsets).amin(1), units.clip(units.from_unit(best[:, 0])).float()

    def save(self, path: str | os.PathLike[str]) -> None:
        self.require_ready()
        model: Any = self.controller
        write_combination(self, [*map(ValueFilter, model.models, model.thresholds)], path)
