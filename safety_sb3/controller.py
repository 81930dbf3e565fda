"""The seam between learning and using. Evaluation, certificates, filters, the league and export know only this."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce, wraps
from itertools import chain
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from safety_sb3 import backups
from safety_sb3._fingerprint import hash_of_data, layers_of, space_as_data
from safety_sb3._observations import Obs, flat, parts, settled, shapes_of
from safety_sb3._parameters import require_ranges, split
from safety_sb3._torch import Watch
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.networks import ranges
from safety_sb3.networks.copies import frozen_copy
from safety_sb3.networks.privileged import without
from safety_sb3.registry import get_mode
from safety_sb3.stepping.actions import require_usable_actions, require_zero_start
from safety_sb3.stepping.batching import BatchedEnv, channels_first, margin_names_of
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.memory import PAST, Memory
from safety_sb3.stepping.user_normalizer import Statistics, fits, learned_behind
from safety_sb3.tensor_env import TensorVecEnv


@dataclass(frozen=True)
class Traits:
    """What tools must know of a controller that this library made. A user's own has the defaults."""

    learner: str | None = None
    """The class that trained it."""
    memory: Memory | None = None
    """With one, its `observation_space` is that of the memory's windows."""
    critic_only: tuple[str, ...] = ()
    """Keys that its control does not read. Unless its value does, they are not in its `observation_space`."""
    time_scale: int = 1
    """How many of the env's steps training counted as one."""
    risk: float | None = None
    """The probability of losing that a value of 0 was fitted to stand for, if it was."""
    runs_on: bool = False
    """Whether a reach-avoid value also requires that no failure follows the arrival."""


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
    traits = Traits()

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        mode: str | Mode = backups.AVOID,
        disturbance_space: spaces.Box | spaces.Discrete | None = None,
    ) -> None:
        super().__init__()
        require_usable_actions(action_space)
        for space in (disturbance_space, *parts(observation_space).values()):
            require_zero_start(space)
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
        checks = [entries.all(1) for entries in ranges.within(self.known_range(), obs).values()]
        return reduce(th.logical_and, checks) if checks else _everywhere(obs)

    def known_range(self) -> ranges.Range:
        """The limits behind `is_familiar`: for each key of a Dict, or else for `""`, the lowest and the highest row."""
        return ranges.of_space(self.observation_space, self.device)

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
        return frozen_copy(self).cpu().requires_grad_(False).eval()

    def fingerprint(self) -> str:
        """The SHA-256 by which a certificate names it. It covers the data of all its attributes, but no code."""
        return hash_of_data(self, (Controller,))

    def revision(self) -> Any:
        """A stamp that changes whenever the fingerprint does. A certified filter reads it at every step."""
        return self.fingerprint()


def _on_tensors(method: Callable[..., th.Tensor]) -> Any:
    """A learner's methods of the same names take arrays, and a filter's `model` may be either."""

    @wraps(method)
    def checked(self: Controller, obs: Obs, *args: Any, **kwargs: Any) -> th.Tensor:
        if any(isinstance(part, np.ndarray | list | tuple) for part in parts(obs).values()):
            raise ContractError(
                "This is a Controller, whose methods take a tensor with a row for each observation. Pass "
                "torch.as_tensor(rows), or ask its filter: shield.covers(obs) and shield.step take arrays."
            )
        return method(self, obs, *args, **kwargs)

    return checked


class Learned(Controller):
    """A controller of this library's making. Its values are NaN wherever it is not familiar with the state.

    Certificates name it by its weights and its design, and by no class.
    """

    has_learned = True
    """False if its networks are as they were built, and would call states safe."""
    _watch: Watch | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in vars(cls).keys() & {"control", "disturbance", "value", "is_familiar"}:
            setattr(cls, name, _on_tensors(vars(cls)[name]))

    @abstractmethod
    def estimates(self, obs: Obs) -> th.Tensor:
        """`margin_values` as the networks give them, whether or not they know the state."""

    def estimate_q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        """The same for `q`."""
        return super().q(obs, control)

    @_on_tensors
    def value(self, obs: Obs) -> th.Tensor:
        return self.where_known(obs, self.estimates(obs).amin(1))

    @_on_tensors
    def margin_values(self, obs: Obs) -> th.Tensor:
        return self.where_known(obs, self.estimates(obs))

    @_on_tensors
    def q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        return self.where_known(obs, self.estimate_q(obs, control))

    def where_known(self, obs: Obs, values: th.Tensor) -> th.Tensor:
        """The values, with NaN in the rows where they would claim something of a state that is not familiar."""
        if not self.mode.is_margin:
            return values
        is_known = self.is_familiar(obs)
        return th.where(is_known if values.ndim == 1 else is_known[:, None], values, th.nan)

    @property
    def has_q(self) -> bool:
        return type(self).estimate_q is not Learned.estimate_q

    @_on_tensors
    def is_familiar(self, obs: Obs) -> th.Tensor:
        is_within = super().is_familiar(obs)
        return is_within if self.has_learned else th.zeros_like(is_within)

    def revision(self) -> Any:
        return self.stamp_of(self)

    def stamp_of(self, network: nn.Module) -> object:
        """The same object for as long as nothing in this network changes."""
        if self._watch is None or self._watch.networks[0] is not network:
            self._watch = Watch(network)
        return self._watch.stamp()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watch": None}

    @abstractmethod
    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        """Its tensors under the names that checkpoints give them, and whatever else says how they are read."""

    @abstractmethod
    def design(self) -> list[Any]:
        """As plain data, what decides its answers and is not in `weights`."""

    def fingerprint(self) -> str:
        tensors, design = self.weights()
        digest = hashlib.sha256(json.dumps([self.mode.name, self.statistics, *design], sort_keys=True).encode())
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} {tuple(tensor.shape)}".encode())
            digest.update(tensor.numpy(force=True).tobytes())
        return digest.hexdigest()

    def design_fingerprint(self) -> str:
        """The SHA-256 of `design`."""
        return hash_of_data(self.design(), ())

    def is_plain(self) -> bool:
        """Whether it runs only the code of this library, SB3 and torch's layers, so that a trace of it is complete."""
        return False

    def q_at(self, obs: Obs) -> Callable[[th.Tensor], th.Tensor] | None:
        """A shortcut from `(n, k, width)` controls in the unit box to their `estimate_q`, if it has one."""
        return None


def _everywhere(obs: Obs) -> th.Tensor:
    return th.ones_like(flat(next(iter(parts(obs).values())))[:, 0], dtype=th.bool)


def design_fingerprint(controller: Controller) -> str:
    """The hash of what decides a controller's answers and is not in its `fingerprint`."""
    if isinstance(controller, Learned):
        return controller.design_fingerprint()
    own = controller.observation_space, controller.action_space, controller.disturbance_space
    return hash_of_data([*map(space_as_data, own), layers_of(controller)], ())


def name_of(controller: Controller) -> str:
    """The class that trained it, or else its own."""
    return controller.traits.learner or type(controller).__name__


def ends_at_target(controller: Controller) -> bool:
    """Whether its value says nothing of what follows an arrival."""
    mode = controller.mode
    return mode.arrived is not None and mode.ends_with_arrival and not controller.traits.runs_on


def outer_statistics(controller: Controller) -> Statistics | None:
    """Those that its env must apply, since a wrapper such as a frame stack came between them and the networks."""
    statistics = controller.statistics
    return None if fits(statistics, controller.observation_space) else statistics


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
    if observed and (
        keys := [key for key in controller.traits.critic_only if key in parts(controller.observation_space)]
    ):
        raise ContractError(
            f"{user} sees only what the actor sees, and this {name}'s value reads {keys} too. Fit a value on the "
            "actor's view first, with safety_sb3.refine(model, env)."
        )
    if observed and outer_statistics(controller):
        raise ContractError(
            f"{user} takes the env's own units, but {name} was trained with a wrapper that reshapes observations "
            "outside its normalising one. Train it with the normalising wrapper outermost, or without one."
        )
    if claims and not controller.mode.is_margin:
        raise ContractError(
            f"{user} needs a value whose sign means safe, and {name}'s is a sum of rewards. "
            "Train a Safety or ReachAvoid learner on a margin."
        )
    return controller


def memory_of(player: Any) -> Memory | None:
    """That of a learner, a controller or a trained adversary. Nothing else has one."""
    traits = getattr(player.as_controller() if hasattr(player, "as_controller") else player, "traits", None)
    return traits.memory if isinstance(traits, Traits) else None


def statistics_behind(model: Any) -> Statistics | None:
    """Those of the normalising wrapper whose observations a learner's, or a stock SB3 model's, `predict` expects."""
    if hasattr(model, "as_controller"):
        return model.as_controller().statistics
    return learned_behind(model.get_vec_normalize_env()) if isinstance(model, BaseAlgorithm) else None


def observed_space(controller: Controller) -> spaces.Space:
    """What the env must give it, which is its `observation_space` without any past."""
    space, memory = controller.observation_space, controller.traits.memory
    return space if memory is None else without(space, [PAST]) if isinstance(space, spaces.Dict) else memory.space


def shown_to(driver: Any, space: spaces.Space, obs: Obs) -> Obs:
    """Observations of this space without their parameters, unless the driver is a model that was trained with them."""
    is_ours = hasattr(driver, "as_controller")
    own = observed_space(driver.as_controller()) if is_ours else getattr(driver, "observation_space", None)
    return obs if getattr(own, "shape", None) == space.shape else split(space, obs)[0]


def unread_keys(controller: Controller) -> list[str]:
    """The keys that the env may give too, and that nothing in it reads."""
    return [key for key in controller.traits.critic_only if key not in parts(controller.observation_space)]


def require_spaces(controller: Controller, env: BatchedEnv, control: spaces.Space) -> None:
    """Refuse an env whose observations, or whose part `control` of the action, have other shapes."""
    # protect takes an env and its limits apart, so that env is easily passed on with its score as the reward.
    has_limits = controller.traits.learner == "protect" and controller.margin_names
    if has_limits and not (isinstance(env, TensorVecEnv) or margin_names_of(env)):
        raise ContractError(
            f"The filter is for the limits {controller.margin_names}, and this env names none, so its reward would be "
            "read as the margin. Pass safety_sb3.with_margins(env, limits)."
        )
    own = settled(observed_space(controller), env.observation_space.shape), controller.action_space
    given = without(env.observation_space, unread_keys(controller)), control
    require_ranges(own[0], given[0])
    if list(map(shapes_of, own)) != list(map(shapes_of, given)):
        raise ContractError(
            f"The model observes {own[0]} and controls {own[1]}, but the env has {env.observation_space} and "
            f"{control}. {getattr(controller, 'shape_remedy', 'Build the env as it was built for training.')}"
        )
