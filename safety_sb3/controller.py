"""The seam between learning and using. Evaluation, certificates, filters, the league and export know only this."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from itertools import chain
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3 import backups
from safety_sb3._fingerprint import hash_of_data, layers_of, space_as_data
from safety_sb3._observations import Obs, flat, parts, shapes_of
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.networks.actors import frozen_copy
from safety_sb3.networks.privileged import without
from safety_sb3.registry import get_mode
from safety_sb3.stepping.actions import require_usable_actions
from safety_sb3.stepping.batching import BatchedEnv, channels_first
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.memory import PAST, Memory
from safety_sb3.stepping.user_normalizer import Statistics


class Controller(nn.Module, ABC):
    """Something that acts and judges, on batches of tensors in the env's units. Implement `control` and `value`.

    `evaluate`, `certify`, the filters, the league and `export_onnx` take one wherever they take a learner. An
    observation is a tensor with a row for each state, or a dict of such. Images are bytes, with their channels first.

    Args:
        observation_space: The space of one observation.
        action_space: The space of one control.
        mode: What the value claims: `"safety"`, `"reach-avoid"`, or another mode or its name.
        disturbance_space: The space of one disturbance, if `disturbance` is implemented.

    Attributes:
        margin_names: The names of the columns of `margin_values`, if that is implemented.
        needs_env: Whether it reads more than the observation from its env, such as action masks.
        steps_learned: The env steps behind it, for the league's table.
    """

    action_space: Any
    margin_names: tuple[str, ...] = ()
    needs_env = False
    steps_learned = 0
    _memory: Memory | None = None
    """With one, its `observation_space` is that of the memory's windows."""
    _critic_only: tuple[str, ...] = ()
    """Keys that its control does not read. Unless its value does, they are not in its `observation_space`."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        mode: str | Mode = backups.AVOID,
        disturbance_space: spaces.Box | spaces.Discrete | None = None,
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

    def _tape_stamp(self) -> Any:
        """What decides its answers and is not in `revision`. None if that is unknown, so that no tape may play it."""
        return None

    def _has_only_known_code(self) -> bool:
        """Whether all that it runs is known to do nothing that a tape would miss."""
        return False

    def _design(self) -> list[Any]:
        """As plain data, what decides its answers and is not in `fingerprint`."""
        return [
            *map(space_as_data, (self.observation_space, self.action_space, self.disturbance_space)),
            layers_of(self),
        ]

    def _design_fingerprint(self) -> str:
        return hash_of_data(self._design(), ())

    @property
    def _risk(self) -> float | None:
        """The probability of losing that a value of 0 was fitted to stand for, if it was."""
        return None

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


def as_controller(
    source: Any, user: str, *, claims: bool = False, alone: bool = False, observed: bool = False
) -> Controller:
    """What the tool named `user` works with.

    It may need a value that `claims` safety, to act `alone`, or a value of what is `observed` by the actor.
    """
    name = type(source).__name__
    if not hasattr(source, "as_controller"):
        raise ContractError(f"{user} needs a safety_sb3 learner or a safety_sb3.Controller, not a {name}.")
    controller: Controller = source.as_controller()
    if alone and controller.needs_env:
        raise ContractError(
            f"{user} gives a controller only the observation, and {name} needs more from its env, such as action "
            "masks. Use another algorithm."
        )
    if observed and (keys := [key for key in controller._critic_only if key in parts(controller.observation_space)]):
        raise ContractError(
            f"{user} sees only what the actor sees, and this {name}'s value reads {keys} too. Fit a value on the "
            "actor's view first, with safety_sb3.refine(model, env)."
        )
    if claims and not controller.mode.is_margin:
        raise ContractError(
            f"{user} needs a value whose sign means safe, and {name}'s is a sum of rewards. "
            "Train a Safety or ReachAvoid learner on a margin."
        )
    return controller


def memory_of(player: Any) -> Memory | None:
    """That of a learner, a controller or a trained adversary. Nothing else has one."""
    return memory if isinstance(memory := getattr(player, "_memory", None), Memory) else None


def observed_space(owner: Any) -> spaces.Space:
    """What the env must give a learner or a controller, which is its `observation_space` without any past."""
    space, memory = owner.observation_space, memory_of(owner)
    return space if memory is None else without(space, [PAST]) if isinstance(space, spaces.Dict) else memory.space


def unread_keys(owner: Any) -> list[str]:
    """The keys that the env may give too, and that nothing in a controller reads."""
    return [key for key in getattr(owner, "_critic_only", ()) if key not in parts(owner.observation_space)]


def require_spaces(controller: Controller, env: BatchedEnv, control: spaces.Space) -> None:
    """Refuse an env whose observations, or whose part `control` of the action, have other shapes."""
    own = observed_space(controller), controller.action_space
    given = without(env.observation_space, unread_keys(controller)), control
    if list(map(shapes_of, own)) != list(map(shapes_of, given)):
        raise ContractError(
            f"The model observes {own[0]} and controls {own[1]}, but the env has {env.observation_space} and "
            f"{control}. Build the env as it was built for training."
        )
