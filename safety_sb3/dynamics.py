"""One step of a batch, without an env: the one form that a function and a learned model both take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, from_user, map_parts, parts, to_numpy
from safety_sb3._torch import widest_float
from safety_sb3.errors import ContractError


class Dynamics(ABC):
    """A model of one step, on batches in the env's units. Implement `__call__`."""

    @abstractmethod
    def __call__(self, obs: Obs, action: np.ndarray) -> tuple[Any, ...]:
        """`(next_obs, g)`, followed by the mode's signals: `(next_obs, g, l)` in reach-avoid.

        The margins are those of `next_obs`. A `g` of NaN says that the step is unknown, and never counts as safe.

        Args:
            obs: A NumPy array with a row for each state, or a dict of such.
            action: A row for each. With two players it is the joint action, the control first.
        """

    def simulate(
        self, space: spaces.Space, obs: Obs, actions: th.Tensor, signals: Sequence[str] = ()
    ) -> tuple[Obs, th.Tensor, dict[str, th.Tensor]]:
        """The same step on tensors, with its result checked: the next observations, `g`, and the signals by name.

        Args:
            space: The space of one observation.
            obs: A batch of observations.
            actions: An action for each.
            signals: The names of the signals that must follow `g`. Any further ones are left out.
        """
        obs = map_parts(_as_numbers, space, obs)
        result = self(to_numpy(obs), to_numpy(actions))
        if not isinstance(result, tuple) or len(result) < 2 + len(signals):
            raise ContractError(f"dynamics must return the tuple ({', '.join(['next_obs', 'g', *signals])}).")
        after = map_parts(lambda old, new: th.tensor(from_user(new)).to(old), obs, result[0])
        g, *others = (
            th.tensor(np.ravel(from_user(one)), device=actions.device).float() for one in result[1 : 2 + len(signals)]
        )
        shapes = [tuple(part.shape) for part in (*parts(after).values(), g, *others)]
        expected = [tuple(part.shape) for part in parts(obs).values()] + [(len(actions),)] * (1 + len(signals))
        if shapes != expected:
            raise ContractError(f"dynamics returned the shapes {shapes}. Return {expected}.")
        return after, g, dict(zip(signals, others, strict=True))


def _as_numbers(space: spaces.Space, part: th.Tensor) -> th.Tensor:
    """Whole numbers in a Box of floats become floats, so that the simulated states are not rounded to their type."""
    is_whole = np.issubdtype(space.dtype, np.floating) and not part.is_floating_point()
    return part.to(widest_float(part.device)) if is_whole else part


def as_dynamics(dynamics: Dynamics | Callable[..., tuple[Any, ...]]) -> Dynamics:
    """A `Dynamics` as it is, or one that calls a function.

    Args:
        dynamics: A `Dynamics`, or a function of the form of its `__call__`.
    """
    if not callable(dynamics) or isinstance(dynamics, type):
        raise ContractError(f"Pass a function as dynamics, or an instance of Dynamics, not {dynamics!r}.")
    return dynamics if isinstance(dynamics, Dynamics) else _OfFunction(dynamics)


class _OfFunction(Dynamics):
    def __init__(self, function: Callable[[Obs, np.ndarray], tuple[Any, ...]]) -> None:
        self._function = function

    def __call__(self, obs: Obs, action: np.ndarray) -> tuple[Any, ...]:
        return self._function(obs, action)
