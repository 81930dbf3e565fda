"""What goes into a filter's step, and what comes out."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, flat, from_user, map_parts, parts
from safety_sb3.errors import ContractError
from safety_sb3.stepping.actions import members

CAUSES = "", "value", "range", "bad input", "latch", "outside"
PASSED, VALUE, RANGE, BAD_INPUT, LATCH, OUTSIDE = range(len(CAUSES))


class Decision(NamedTuple):
    """What a filter made of a proposal, or of each in a batch.

    Attributes:
        action: The action to take, in the env's units.
        intervened: Whether that is another than the proposal, as clipped to the action space.
        value: What the proposal was judged by. NaN where the cause is `"range"` or `"bad input"`.
        code: The cause as a number, from 0 to 5 in the order that `cause` lists.
    """

    action: Any
    intervened: Any
    value: Any
    code: Any

    @property
    def cause(self) -> Any:
        """Why it stepped in: `""` if it did not, `"value"`, `"range"`, `"bad input"`, `"latch"` or `"outside"`."""
        return np.array(CAUSES)[from_user(self.code)]


class FilterState(NamedTuple):
    """What a filter carries from one step to the next, as tensors with a row for each env. None is as at the start.

    Attributes:
        latched: Where the fallback keeps control.
        memory: What a model with a memory holds.
        last_action: The flat action that is held if the next observation is not finite.
        n_blind: For how many steps in a row it has not been.
        plan: The steps that a `RolloutFilter` has committed to.
    """

    latched: Any = None
    memory: Any = None
    last_action: Any = None
    n_blind: Any = None
    plan: Any = None


class Case(NamedTuple):
    """What a rule judges, as batches of tensors. All of it is finite, and the actions are flat rows inside their space.

    Attributes:
        obs: The observations, as the controller takes them.
        proposals: What the driver asks for.
        fallback: What the controller would do.
        plan: For a `RolloutFilter`, a copy of its state's plan, which it renews in place.
    """

    obs: Obs
    proposals: th.Tensor
    fallback: th.Tensor
    plan: th.Tensor | None = None


def readable(space: spaces.Space, obs: Obs) -> tuple[Obs, th.Tensor]:
    """The observations with each unreadable row zeroed, so that it breaks no other, and which rows are readable."""
    checks = [
        is_finite(flat(part)) if isinstance(own, spaces.Box) else members(own, flat(part))
        for own, part in ((own, parts(obs)[key]) for key, own in parts(space).items())
    ]
    rows = th.stack(checks).all(0) if len(checks) > 1 else checks[0]

    def clean(own: spaces.Space, part: th.Tensor) -> th.Tensor:
        if part.dtype == th.uint8 and isinstance(own, spaces.Box):
            return part
        return th.where(rows.reshape(-1, *[1] * (part.ndim - 1)), part, 0)

    return map_parts(clean, space, obs), rows


def is_finite(rows: th.Tensor) -> th.Tensor:
    """For each flat row, in a form that exports to few nodes."""
    return (rows.abs() < math.inf).all(1)


def as_given(space: Any, actions: Any, n: int) -> np.ndarray:
    """A user's actions as flat rows, with all their digits."""
    given, width = np.asarray(from_user(actions), np.float64), math.prod(space.shape)
    if given.size != n * width or (n > 1 and len(given) != n):
        raise ContractError(f"{n} observations got actions of shape {given.shape}. Pass one of {space} for each.")
    return given.reshape(n, width)


@np.errstate(over="ignore")
def as_floats(space: spaces.Space, given: np.ndarray) -> np.ndarray:
    """In float32. Rounding must not turn 1 + 1e-9 into a category."""
    rows = given if isinstance(space, spaces.Box) else np.where(given == np.floor(given), given, np.nan)
    return rows.astype(np.float32)
