"""The two sides of a game's action, and the ways of choosing a disturbance."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3._observations import Obs, batch_length, to_numpy
from safety_sb3.errors import ContractError
from safety_sb3.stepping.actions import ActionUnits, members
from safety_sb3.stepping.batching import BatchedEnv, attribute

Act = Callable[[Obs], th.Tensor]
"""From a batch of observations to flat actions in the env's units, as tensors."""

_CPU = th.device("cpu")


def declared_control_dim(env: BatchedEnv) -> Any:
    """The env's attribute `ctrl_action_dim`, or None."""
    return attribute(env, "ctrl_action_dim")


def refuse_game(env: BatchedEnv, player: str) -> None:
    """For one player who chooses the whole action."""
    dim = declared_control_dim(env)
    if isinstance(dim, Integral) and 0 < int(dim) < spaces.flatdim(env.action_space):
        raise ContractError(
            f"The env is a game (ctrl_action_dim={dim}), and {player} would steer its disturbance in its own favour. "
            "Use a 2P learner, or wrap the env in safety_sb3.FixedDisturbance."
        )


def has_disturbance(control: spaces.Space, whole: spaces.Space) -> bool:
    """Whether an env's action has entries beyond a controller's."""
    return isinstance(whole, spaces.Box | spaces.MultiDiscrete) and get_action_dim(whole) > get_action_dim(control)


def control_dim(env: BatchedEnv, given: Any) -> int:
    """How many entries of the env's action are the control: as given, or as the env declares."""
    declared = declared_control_dim(env)
    dim = declared if given is None else given
    split(env.action_space, dim)
    if declared not in (None, dim):
        raise ContractError(f"ctrl_action_dim={dim}, but the env declares {declared}. Leave the argument out.")
    return int(dim)


def split(space: spaces.Space, dim: Any) -> tuple[Any, Any]:
    """The control's and the disturbance's parts of a joint action: two Boxes, or two Discretes."""
    if not (isinstance(space, spaces.MultiDiscrete) and space.shape == (2,)):
        return split_box(space, dim)
    if isinstance(dim, bool) or dim != 1:
        raise ContractError(f"ctrl_action_dim={dim!r} does not split {space} into two choices. Pass 1.")
    return space[0], space[1]


def split_box(space: spaces.Space, dim: Any) -> tuple[spaces.Box, spaces.Box]:
    """`split`, for what plays continuous games only."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 1 or space.shape[0] < 2:
        raise ContractError(
            f"A game needs one flat Box action, the control's entries and then the disturbance's, but the env has "
            f"{space}. Pass an env with such a Box of two or more entries, or use a one-player learner. For a "
            "MultiDiscrete of two choices, there is DQN2P in safety-sb3-zoo."
        )
    if isinstance(dim, bool) or not isinstance(dim, Integral) or not 0 < int(dim) < space.shape[0]:
        raise ContractError(
            f"ctrl_action_dim={dim!r} does not split an action of {space.shape[0]} entries. Pass the number of leading "
            f"entries that are the control, a whole number from 1 to {space.shape[0] - 1}, or set it on the env."
        )
    dtype: Any = space.dtype
    first, rest = (
        spaces.Box(space.low[part], space.high[part], dtype=dtype) for part in (slice(dim), slice(dim, None))
    )
    return first, rest


def scripted(choice: Any, space: Any) -> Act:
    """A player that is no network: `"none"` or None, `"random"`, a constant, or a function of NumPy observations."""
    units, width = ActionUnits(space, _CPU), get_action_dim(space)
    if isinstance(choice, str) and choice not in ("none", "random"):
        raise ContractError(f"{choice!r} is no disturbance. Pass 'none', 'random', an array, a callable or a 2P model.")
    if isinstance(choice, str) and choice == "random":
        return lambda obs: units.from_unit(units.uniform(batch_length(obs)))
    if choice is None or isinstance(choice, str):
        if not units.is_box:
            raise ContractError(
                f"No choice of {space} is known to mean 'none'. Pass the number of the one that does, or 'random'."
            )
        # The idle disturbance: zero, or as near to it as the box allows.
        choice = np.zeros(width)

    def act(obs: Obs) -> th.Tensor:
        n = batch_length(obs)
        rows = th.as_tensor(choice(to_numpy(obs)) if callable(choice) else choice, dtype=th.float32, device=_CPU)
        if tuple(rows.shape) not in {(n, width), (width,), *({(n,), ()} if width == 1 else ())}:
            raise ContractError(f"{n} observations got actions of shape {tuple(rows.shape)}. Give {(n, width)}.")
        if rows.isnan().any():
            raise ContractError(f"A player chose the action {rows.numpy()}, which holds nan. Give finite numbers.")
        if not (units.is_box or members(space, rows.reshape(-1, width)).all()):
            raise ContractError(f"A player chose the action {rows.numpy()}, which is not in {space}. Give a member.")
        return units.clip(rows.reshape(-1, width)).expand(n, width)

    return act


def together(control: Act, disturb: Act) -> Act:
    """The joint action of two players."""

    def act(obs: Obs) -> th.Tensor:
        first = control(obs)
        return th.cat([first, disturb(obs).to(first)], dim=1)

    return act
