"""The seam between learning and using. Evaluation, certificates, filters, the league and export know only this."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from torch import nn

from safety_sb3 import backups
from safety_sb3._fingerprint import hash_of_data, layers_of, space_as_data
from safety_sb3._observations import Obs, batch_length, flat, from_user, map_parts, parts, shapes_of
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.networks.actors import frozen_copy
from safety_sb3.registry import get_mode
from safety_sb3.stepping.actions import clipped, require_usable_actions
from safety_sb3.stepping.batching import BatchedEnv, channels_first
from safety_sb3.stepping.game import Act, scripted, split_box
from safety_sb3.stepping.user_normalizer import Statistics, in_env_units


class Controller(nn.Module, ABC):
    """Something that acts and judges, on batches of tensors in the env's units. Implement `control` and `value`.

    `evaluate`, `certify`, the filters, the league and `export_onnx` take one wherever they take a learner. An
    observation is a tensor with a row for each state, or a dict of such. Images are bytes, with their channels first.

    Args:
        observation_space: The space of one observation.
        action_space: The space of one control.
        mode: What the value claims: `"safety"`, `"reach-avoid"`, or another mode or its name.
        disturbance_space: The Box of one disturbance, if `disturbance` is implemented.

    Attributes:
        margin_names: The names of the columns of `margin_values`, if that is implemented.
        needs_env: Whether it reads more than the observation from its env, such as action masks.
        steps_learned: The env steps behind it, for the league's table.
    """

    action_space: Any
    margin_names: tuple[str, ...] = ()
    needs_env = False
    steps_learned = 0

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        mode: str | Mode = backups.AVOID,
        disturbance_space: spaces.Box | None = None,
    ) -> None:
        super().__init__()
        require_usable_actions(action_space)
        self.observation_space, self.action_space = channels_first(observation_space), action_space
        self.mode, self.disturbance_space = get_mode(mode), disturbance_space

    @abstractmethod
    def control(self, obs: Obs) -> th.Tensor:
        """An action for each observation. It is clipped to the action space afterwards.

        Args:
            obs: A batch of observations.
        """

    @abstractmethod
    def value(self, obs: Obs) -> th.Tensor:
        """A number for each observation, in the margins' units. `>= 0` claims that `control` wins from there.

        Args:
            obs: A batch of observations.
        """

    def q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        """Optional: the value of taking an action first. With it, filters judge the proposal and not only the state.

        Args:
            obs: A batch of observations.
            control: A flat row of floats for each.
        """
        raise ContractError(f"{type(self).__name__} has no Q-function. Implement its method q.")

    def margin_values(self, obs: Obs) -> th.Tensor:
        """Optional: a value for each of `margin_names`, of shape `(n, k)`. Their minimum is `value`.

        Args:
            obs: A batch of observations.
        """
        raise ContractError(f"{type(self).__name__} has no value for each margin. Implement its method margin_values.")

    def disturbance(self, obs: Obs) -> th.Tensor:
        """Optional: the adversary's action for each observation, which `adversary="learned"` plays.

        Args:
            obs: A batch of observations.
        """
        raise ContractError(f"{type(self).__name__} has a disturbance_space. Implement its method disturbance.")

    def is_familiar(self, obs: Obs) -> th.Tensor:
        """A bool for each observation: false far outside what it was trained on, where a filter then passes nothing.

        By default, false for an entry that is outside its Box by more than the Box is wide.

        Args:
            obs: A batch of observations.
        """
        first = next(iter(parts(obs).values()))
        checks = [th.ones_like(flat(first)[:, 0], dtype=th.bool)]
        for key, space in parts(self.observation_space).items():
            if isinstance(space, spaces.Box) and space.dtype != np.uint8:
                low, high = (th.tensor(np.ravel(one), dtype=th.float32) for one in (space.low, space.high))
                rows, width = flat(parts(obs)[key]), high - low
                checks.append(((rows >= (low - width).to(rows)) & (rows <= (high + width).to(rows))).all(1))
        return reduce(th.logical_and, checks)

    @property
    def has_q(self) -> bool:
        """Whether `q` is implemented."""
        return type(self).q is not Controller.q

    @property
    def device(self) -> th.device:
        """Where its tensors are."""
        return next((tensor.device for tensor in chain(self.parameters(), self.buffers())), th.device("cpu"))

    @property
    def statistics(self) -> Statistics | None:
        """Those of a normalising wrapper that it was trained behind. It applies them itself."""
        return None

    def as_controller(self) -> Self:
        """Itself. Learners and two-stage controllers have this method too, which is how tools take any of them."""
        return self

    def for_env(self, env: BatchedEnv, deterministic: bool = True) -> "Controller":
        """The controller to play on an env; by default itself, in evaluation mode.

        Args:
            env: The batch of envs that is about to be reset and played.
            deterministic: False asks for exploration noise, if it has any.
        """
        return self.eval()

    def past_disturbances(self) -> list[Act]:
        """The adversaries that `adversary="worst"` tries; by default none."""
        return []

    def snapshot(self) -> Self:
        """A frozen copy on the CPU, which later training leaves as it is."""
        return frozen_copy(self, self).cpu().requires_grad_(False).eval()

    def fingerprint(self) -> str:
        """The SHA-256 by which a certificate names it. It covers the data of all its attributes, but no code."""
        return hash_of_data(self, (Controller,))

    def _q_at(self, obs: Obs) -> Callable[[th.Tensor], th.Tensor] | None:
        """A shortcut for `shield.candidates.Candidates.q`, if it has one."""
        return None

    def _design(self) -> list[Any]:
        """As plain data, what decides its answers and is not in `fingerprint`."""
        return [
            *map(space_as_data, (self.observation_space, self.action_space, self.disturbance_space)),
            layers_of(self),
        ]

    def _design_fingerprint(self) -> str:
        return hash_of_data(self._design(), ())

    @property
    def _ends_at_target(self) -> bool:
        """Whether its value says nothing of what follows an arrival."""
        return self.mode.arrived is not None and self.mode._ends_with_arrival

    def revision(self) -> Any:
        """A stamp that changes whenever the fingerprint does. A certified filter reads it at every step."""
        return self.fingerprint()


class Learned(Controller):
    """A controller of this library's learners. Stored certificates name it by its weights alone."""

    @abstractmethod
    def _weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        """Its tensors under the names that checkpoints give them, and whatever else says how they are read."""

    def fingerprint(self) -> str:
        tensors, design = self._weights()
        digest = hashlib.sha256(json.dumps([self.mode.name, self.statistics, *design], sort_keys=True).encode())
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} {tuple(tensor.shape)}".encode())
            digest.update(tensor.numpy(force=True).tobytes())
        return digest.hexdigest()


def as_controller(source: Any, user: str, *, claims: bool = False, alone: bool = False) -> Controller:
    """What the tool named `user` works with. It may need a value that `claims` safety, or to act `alone`."""
    name = type(source).__name__
    if not hasattr(source, "as_controller"):
        raise ContractError(f"{user} needs a safety_sb3 learner or a safety_sb3.Controller, not a {name}.")
    controller: Controller = source.as_controller()
    if alone and controller.needs_env:
        raise ContractError(
            f"{user} gives a controller only the observation, and {name} needs more from its env, such as action "
            "masks. Use another algorithm."
        )
    if claims and not controller.mode.is_margin:
        raise ContractError(
            f"{user} needs a value whose sign means safe, and {name}'s is a sum of rewards. "
            "Train a Safety or ReachAvoid learner on a margin."
        )
    return controller


def require_spaces(controller: Controller, env: BatchedEnv, control: spaces.Space) -> None:
    """Refuse an env whose observations, or whose part `control` of the action, have other shapes."""
    own = controller.observation_space, controller.action_space
    if list(map(shapes_of, own)) != [shapes_of(env.observation_space), shapes_of(control)]:
        raise ContractError(
            f"The model observes {own[0]} and controls {own[1]}, but the env has {env.observation_space} and "
            f"{control}. Build the env as it was built for training."
        )


def as_inputs(controller: Controller, obs: Obs) -> Obs:
    """A batch in the types and on the device that the controller's methods expect."""
    device = controller.device

    def convert(space: spaces.Space, part: th.Tensor) -> th.Tensor:
        return th.as_tensor(part, dtype=th.float32 if np.issubdtype(space.dtype, np.floating) else None, device=device)

    return map_parts(convert, controller.observation_space, obs)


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
    return _ask(controller, "disturbance", controller.disturbance_space.shape[0], obs)


def opponent(choice: Any, env: BatchedEnv, dim: int) -> Act:
    """As `game.scripted`, or a two-player model's disturbance, for the entries after `dim`. It sees the env's units."""
    if hasattr(choice, "as_controller"):
        if (model := choice.as_controller()).disturbance_space is None:
            raise ContractError(f"A {type(choice).__name__} has no disturbance. Pass a two-player model or a function.")
        choice = partial(answer, model, function=partial(disturbances, model))
    act, raw = scripted(choice, split_box(env.action_space, dim)[1]), in_env_units(env)
    return lambda obs: act(raw(obs))


@th.no_grad()
def values(controller: Controller, obs: Obs) -> th.Tensor:
    """`value`, of shape `(n,)`."""
    return _ask(controller, "value", 1, obs)[:, 0]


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


def as_tensors(owner: Any, obs: Any) -> tuple[Obs, bool]:
    """What a user hands in, as a batch for the `observation_space` and `device` of `owner`, and whether it was one."""
    return BaseModel.obs_to_tensor(owner, from_user(obs))


@th.no_grad()
def answer(owner: Any, obs: Any, function: Callable[[Obs], th.Tensor]) -> np.ndarray:
    """Apply a function of batches of tensors to one observation or a batch. What is not finite gets NaN."""
    batch, is_batch = as_tensors(owner, obs)
    result = function(batch).numpy(force=True).copy()
    for part in parts(batch).values():
        # Clipping would turn an infinite observation into an ordinary one.
        result[~part.isfinite().reshape(batch_length(batch), -1).all(1).cpu().numpy()] = np.nan
    return result if is_batch else result.reshape(result.shape[1:])
