"""Questions to a controller, with their inputs converted and their answers checked."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel

from safety_sb3._observations import Obs, batch_length, flat, from_user, map_parts, parts, settled
from safety_sb3.controller import Controller, Learned, memory_of, observed_space, unread_keys
from safety_sb3.errors import ContractError
from safety_sb3.networks.privileged import without
from safety_sb3.stepping.actions import clipped, members
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.game import Act, scripted, split
from safety_sb3.stepping.memory import Memory, forgotten, newest


def as_inputs(controller: Controller, obs: Obs) -> Obs:
    """A batch in the types and on the device that the controller's methods expect."""
    device = controller.device

    def convert(space: spaces.Space, part: th.Tensor) -> th.Tensor:
        return th.as_tensor(part, dtype=th.float32 if np.issubdtype(space.dtype, np.floating) else None, device=device)

    absent = [key for key in controller.traits.critic_only if key not in obs]
    return map_parts(convert, without(controller.observation_space, absent), obs)


def _ask(controller: Controller, method: str, width: int, obs: Obs, *more: th.Tensor) -> th.Tensor:
    """Call a method on the tensors that it expects, and return its answer as flat rows."""
    result = getattr(controller, method)(as_inputs(controller, obs), *more)
    n = next(iter(parts(obs).values())).shape[0]
    if not isinstance(result, th.Tensor) or result.shape[:1] != (n,) or result.numel() != n * width:
        got = f"the shape {tuple(result.shape)}" if isinstance(result, th.Tensor) else f"a {type(result).__name__}"
        raise ContractError(
            f"For {n} observations, {type(controller).__name__}.{method} gave {got}. "
            f"Return a tensor with a row of {width} for each."
        )
    if result.dtype == th.bool and method not in ("control", "is_familiar"):
        raise ContractError(
            f"{type(controller).__name__}.{method} gave bools, and False would count as 0, which is on the safe side. "
            "Return a signed number."
        )
    return flat(result)


@th.no_grad()
def controls(controller: Controller, obs: Obs) -> th.Tensor:
    """`control`, as flat rows of floats inside the action space."""
    rows = _ask(controller, "control", int(np.prod(controller.action_space.shape or ())), obs)
    return clipped(controller.action_space, rows)


@th.no_grad()
def disturbances(controller: Any, obs: Obs) -> th.Tensor:
    """`disturbance`, as flat rows."""
    return _ask(controller, "disturbance", math.prod(controller.disturbance_space.shape), obs)


def opponent(choice: Any, env: BatchedEnv, dim: int) -> Act:
    """As `game.scripted`, or a two-player model's disturbance, for the entries after `dim`. It sees the env's units."""
    box, memory = split(env.action_space, dim)[1], memory_of(choice)
    if hasattr(choice, "as_controller"):
        if (model := choice.as_controller()).disturbance_space is None:
            raise ContractError(f"A {type(choice).__name__} has no disturbance. Pass a two-player model or a function.")
        choice = TrainedPlayer(model, disturbances)
    if memory is None:
        act = scripted(choice, box)
        return lambda obs: act(newest(env.observation_space, obs))
    act = scripted(lambda window: choice.act(window).cpu(), box)
    return lambda window: act(memory.narrowed(window))


class TrainedPlayer:
    """A controller's `controls` or `disturbances`, as a function of what a user hands in."""

    def __init__(self, controller: Controller, method: Callable[[Any, Obs], th.Tensor]) -> None:
        self._controller, self._method, self.traits = controller, method, controller.traits

    def act(self, obs: Obs) -> th.Tensor:
        """For a batch of the controller's own inputs."""
        return self._method(self._controller, obs)

    def __call__(self, obs: Any) -> np.ndarray:
        return answer(self._controller, obs, self.act)


@th.no_grad()
def values(controller: Controller, obs: Obs) -> th.Tensor:
    """`value`, of shape `(n,)`."""
    return _ask(controller, "value", 1, obs)[:, 0]


def known_values(controller: Controller, obs: Obs) -> th.Tensor:
    """`values`, but NaN where the state is not familiar, as a learned controller has them already."""
    own = values(controller, obs)
    return own if isinstance(controller, Learned) else th.where(familiar(controller, obs), own, th.nan)


@th.no_grad()
def named_values(controller: Controller, obs: Obs) -> th.Tensor:
    """`margin_values`, of shape `(n, k)`."""
    return _ask(controller, "margin_values", len(controller.margin_names), obs)


@th.no_grad()
def familiar(controller: Controller, obs: Obs) -> th.Tensor:
    """`is_familiar`, of shape `(n,)`."""
    return _ask(controller, "is_familiar", 1, obs)[:, 0] > 0


def q_values(controller: Controller, obs: Obs, actions: th.Tensor) -> th.Tensor:
    """`q`, of shape `(n,)`."""
    return _ask(controller, "q", 1, obs, actions)[:, 0]


def checked_controls(controller: Controller, control: Any, obs: Obs) -> th.Tensor:
    """A user's action for each observation of a batch, or one for all, as flat rows."""
    space, n, control = controller.action_space, batch_length(obs), np.asarray(from_user(control), np.float64)
    width = math.prod(space.shape)
    if control.size != width and (control.size != n * width or len(control) != n):
        raise ContractError(f"{n} observations got controls of shape {control.shape}. Pass one of {space} for each.")
    rows = control.reshape(-1, width)
    if isinstance(space, spaces.Box):
        slack = 1e-5 * np.ravel(np.abs(space.low) + np.abs(space.high))
        is_inside = ((rows >= space.low.ravel() - slack) & (rows <= space.high.ravel() + slack)).all(1)
    else:
        is_inside = members(space, th.tensor(rows)).numpy()
    if not is_inside.all():
        outside = rows[~is_inside][0]
        raise ContractError(f"The control {outside} is outside {space}, where nothing was learned. Clip it first.")
    return th.as_tensor(rows, dtype=th.float32, device=controller.device).expand(n, width)


def as_observations(owner: Controller, obs: Any) -> tuple[Obs, bool]:
    """What a user hands in, as a batch of tensors, and whether it was one."""
    space = observed_space(owner)
    if type(obs) is np.ndarray and obs.ndim == 1 and type(space) is spaces.Box and obs.shape == space.shape:
        # What a control loop gives needs none of SB3's checks.
        return th.from_numpy(obs[None].copy()).to(owner.device), False
    obs = from_user(obs)
    if remedy := getattr(owner, "shape_remedy", ""):
        if (shape := np.shape(obs)[np.ndim(obs) == 2 :]) != (wanted := settled(space, shape).shape):
            raise ContractError(f"The observation has the shape {np.shape(obs)}, and not {wanted}. {remedy}")
        return th.tensor(np.atleast_2d(obs), device=owner.device), np.ndim(obs) == 2
    if (hidden := owner.traits.critic_only) and not isinstance(obs, dict):
        # Where the actor sees one key, its array will do.
        obs = dict.fromkeys(seen, obs) if len(seen := parts(without(space, hidden))) == 1 else obs
    if (unread := unread_keys(owner)) and isinstance(obs, dict):
        obs = {key: part for key, part in obs.items() if key not in unread}
    reader: Any = SimpleNamespace(observation_space=space, device=owner.device)
    return BaseModel.obs_to_tensor(reader, obs)


def as_tensors(owner: Controller, obs: Any, state: Any = None, episode_start: Any = None) -> tuple[Obs, bool]:
    """`as_observations`, as the controller takes them: with a memory, as windows."""
    batch, is_batch = as_observations(owner, obs)
    if (memory := owner.traits.memory) is None:
        return batch, is_batch
    n = batch_length(batch)
    if state is not None:
        state = as_state(memory, state, n).to(owner.device)
        if episode_start is not None:
            if (flags := np.ravel(from_user(episode_start))).size not in (1, n):
                raise ContractError(f"{n} observations got {flags.size} flags as episode_start. Pass one for each.")
            state = forgotten(state, flags.copy())
    return memory.window(batch, state), is_batch


def as_state(memory: Memory, state: Any, n: int) -> th.Tensor:
    """A state that a user hands back, which SB3's convention puts in a tuple."""
    rows = from_user(state[0] if isinstance(state, tuple | list) and len(state) == 1 else state)
    if np.shape(rows) != (n, memory.size):
        raise ContractError(
            f"The state has the shape {np.shape(rows)}, and {n} observations need {(n, memory.size)}. Pass the one "
            "that the last call of predict gave for these envs, or None as their episodes begin."
        )
    return th.tensor(rows, dtype=th.float32)


@th.no_grad()
def answer(owner: Controller, obs: Any, function: Callable[[Obs], th.Tensor], state: Any = None) -> np.ndarray:
    """Apply a function of batches of tensors to one observation or a batch. What is not finite gets NaN."""
    batch, is_batch = as_tensors(owner, obs, state)
    result = function(batch).numpy(force=True).copy()
    for part in parts(batch).values():
        # Clipping would turn an infinite observation into an ordinary one.
        result[~part.isfinite().reshape(batch_length(batch), -1).all(1).cpu().numpy()] = np.nan
    return result if is_batch else result.reshape(result.shape[1:])
