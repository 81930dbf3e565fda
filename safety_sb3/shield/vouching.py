"""Whether a certificate is about this very filter.

Weights and settings are data, and are compared as such. A user's code is known by what it does: the certificate holds
a *witness*, which is some inputs and what the code made of them.
"""

from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, from_parts, parts, storage_dtype, to_numpy
from safety_sb3.controller import Learned, observed_space
from safety_sb3.errors import ContractError
from safety_sb3.learned import RefinedController
from safety_sb3.questions import controls, familiar, known_values, q_values
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.decision import FilterState
from safety_sb3.shield.provenance import held_data
from safety_sb3.stepping.actions import ActionUnits, inside

CODE = "dynamics", "adversary", "driver"
"""The settings that only describe a function."""
_BUILT_IN = "ValueFilter", "BarrierFilter", "RolloutFilter"
_MOST_NUMBERS, _MOST_ROWS = 8000, 256
_TOLERANCE = 1e-4
"""Of the largest entry in a column. Machines round differently, by less."""


def is_built_in(shield: Any) -> bool:
    """Whether its class is one of this library's."""
    return type(shield).__module__.startswith("safety_sb3.")


def own_kind(shield: Any) -> str:
    """The name of a user's class, which is never that of one of ours."""
    return f"{'own ' * (type(shield).__name__ in _BUILT_IN)}{type(shield).__name__}"


def idle_action(space: Any) -> list[float]:
    """Zero, or the nearest to it, as a flat row."""
    return np.ravel(inside(space, np.zeros(space.shape))).astype(np.float32).tolist()


def settings_of(certificate: Certificate | None, space: Any) -> dict[str, Any]:
    """Those that it was made for."""
    if certificate is None or "hold_steps" in certificate.settings:
        return {} if certificate is None else certificate.settings
    # Format 2 wrote zero where no emergency action was given, and its look-ahead had one step of the driver.
    unset, plain = ("emergency_action", idle_action(space)), {"commit": 1, "noise": None, "stop_early": False}
    return (plain if "clearance" in certificate.settings else {}) | dict(
        item for item in certificate.settings.items() if item != unset
    )


def require_settings(certificate: Certificate, shield: Any) -> None:
    """Refuse a certificate for another kind of filter, or for other settings."""
    if certificate.filter is None:
        raise ContractError(
            "This certificate was made without nominal=, so it covers the model's own controller and no filter. A "
            "driver behind one may crash every time. Use certify(shield, env, nominal=driver)."
        )
    if (shield.threshold, shield.latch) != (certificate.threshold, certificate.latch):
        raise ContractError(
            f"The certificate is for threshold={certificate.threshold} and latch={certificate.latch}, not "
            f"{shield.threshold} and {shield.latch}. Leave those out, or leave the certificate out."
        )
    if certificate.filter != shield.kind:
        raise ContractError(
            f"The certificate covers no {shield.kind}, but a {certificate.filter}. Pass this filter to certify."
        )
    if (own := shield.settings()) == certificate.settings:
        return
    ignored = CODE if certificate.witness and certificate.witness["is_complete"] else ()
    wanted = {"release": None} | settings_of(certificate, shield.controller.action_space)
    if others := {name: value for name, value in wanted.items() if own.get(name) != value and name not in ignored}:
        raise ContractError(
            f"The certificate is for {others}, not { ({name: own.get(name) for name in others}) }. Leave those "
            "settings out, or certify this filter."
        )


def require_verdict(shield: Any, verdict: Any, fallback: th.Tensor) -> Any:
    """Refuse what a user's `judge` returned, unless it has the right form."""
    shapes = [tuple(fallback.shape[:1])] * 2 + [tuple(fallback.shape)]
    is_tuple = isinstance(verdict, tuple) and all(isinstance(one, th.Tensor) for one in verdict)
    if not (is_tuple and [tuple(one.shape) for one in verdict] == shapes and verdict[0].dtype == th.bool):
        raise ContractError(
            f"{type(shield).__name__}.judge must return three tensors, of the shapes {shapes}: bools for the "
            "proposals that pass, the figure that says so, and the actions that replace the others."
        )
    return verdict[0], verdict[1].float(), verdict[2].float()


def _runs_own_code(shield: Any) -> bool:
    model = shield.controller
    is_learned = isinstance(model.base if isinstance(model, RefinedController) else model, Learned)
    return (
        not (is_built_in(shield) and is_learned) or hasattr(shield, "foresee") or bool(getattr(model, "own_code", ()))
    )


def own_data(shield: Any, *known: str) -> Any:
    """A stamp of what a user's code may read besides the controller's data: globals, and attributes not `known`."""
    if shield.certificate.witness is None:
        return None
    methods = [getattr(type(shield), name) for name in ("judge", "step")] * (not is_built_in(shield))
    if not isinstance(model := shield.controller, Learned):
        methods += [getattr(type(model), name) for name in ("control", "value", "q")]
    methods += getattr(model, "own_code", [])
    private = [one for name, one in vars(shield).items() if name[0] == "_" and name not in known]
    return [held_data(one) for one in (*methods, private * (not is_built_in(shield)))]


def _behaviour(shield: Any, obs: Obs, actions: th.Tensor, with_rule: bool) -> np.ndarray:
    """What the user's code within a filter makes of these inputs, as a table."""
    columns = [*map(to_numpy, shield.foresee(obs, actions))] if hasattr(shield, "foresee") else []
    if with_rule:
        model, memory = shield.controller, shield.controller.traits.memory
        seen = obs if memory is None else memory.window(obs)
        columns += map(to_numpy, model.shown(seen) if hasattr(model, "shown") else ())
        columns += [to_numpy(controls(model, seen)), to_numpy(known_values(model, seen))]
        columns += (
            [to_numpy(th.where(familiar(model, seen), q_values(model, seen, actions), th.nan))] if model.has_q else []
        )
    if with_rule and not is_built_in(shield):
        given = to_numpy(actions).reshape(-1, *shield.controller.action_space.shape)
        columns += shield.step(FilterState(), to_numpy(obs), given)[0][:3]
    table = np.hstack([np.zeros((len(actions), 0)), *(np.reshape(one, (len(actions), -1)) for one in columns)])
    return np.nan_to_num(table, nan=-1e30, posinf=1e30, neginf=-1e30)


def witness_of(shield: Any, obs: Obs) -> dict[str, Any] | None:
    """For a filter on trial that runs a user's code, from a batch of observations that the env gave."""
    if not _runs_own_code(shield):
        return None
    model, rows = shield.controller, {key: parts(obs)[key] for key in parts(observed_space(shield.controller))}
    n = int(np.clip(_MOST_NUMBERS // sum(part[0].numel() for part in rows.values()), 1, _MOST_ROWS))
    rows = {key: part[:n].to(model.device) for key, part in rows.items()}
    units = ActionUnits(model.action_space, model.device)
    actions = units.clip(units.from_unit(units.uniform(len(next(iter(rows.values())))))).float()
    first, *others = (_behaviour(shield, from_parts(rows, obs), actions, True) for _ in range(3))
    # What is random cannot be compared.
    is_fixed = np.all([(first == other).all(0) for other in others], 0)
    return {
        "obs": {key: part.tolist() for key, part in rows.items()},
        "actions": actions.tolist(),
        "answers": [column.tolist() if fixed else None for column, fixed in zip(first.T, is_fixed, strict=True)],
        "is_complete": bool(is_fixed.all()),
    }


def require_behaviour(certificate: Certificate, shield: Any, n: int | None = None) -> None:
    """Refuse a filter on trial whose code answers the witness otherwise. With `n`, that is a few rows, and no rule."""
    if (witness := certificate.witness) is None or not _runs_own_code(shield):
        return
    device, space = shield.controller.device, observed_space(shield.controller)
    rows = {
        key: th.tensor(witness["obs"][key][:n], dtype=storage_dtype(own), device=device)
        for key, own in parts(space).items()
    }
    actions = th.tensor(witness["actions"][:n], dtype=th.float32, device=device)
    table = _behaviour(shield, from_parts(rows, space), actions, n is None)
    for found, wanted in zip(table.T, witness["answers"], strict=False):
        size = max((abs(one) for one in wanted or () if abs(one) < 1e30), default=0)
        if wanted is not None and not np.allclose(found, wanted[:n], rtol=0, atol=_TOLERANCE * size):
            raise ContractError(
                f"The controller, the dynamics or the rule of this {type(shield).__name__} answer otherwise than they "
                "did when the certificate was made. Undo that change, or certify this filter."
            )
