"""A control problem, written once for NumPy and torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from safety_sb3._arrays import Array, namespace
from safety_sb3.errors import ContractError

if TYPE_CHECKING:
    import torch as th

    from safety_sb3.tensor_env import TensorVecEnv

LARGEST = float(np.finfo(np.float32).max)


class System(ABC):
    """Dynamics, margins and starts, from which `as_env` and `as_tensor_env` make both forms of an env.

    A subclass is a frozen dataclass of positive parameters. Its methods take states on the last axis, as arrays or as
    tensors.

    Attributes:
        disturbance: The bound on the second player's input. With 0 there is one player.
        state_dim: The entries of a state.
        obs_dim: The entries of an observation.
        dt: The time step.
        ends_on_arrival: Whether an episode terminates at `l >= 0`.
        margin_names: If `g` is the minimum of several limits, a name for each. Implement `margins` too.
        may_be_zero: The parameters that need not be positive.
    """

    disturbance: float
    dt: float
    state_dim: ClassVar[int]
    obs_dim: ClassVar[int]
    ends_on_arrival: bool = False
    margin_names: tuple[str, ...] = ()
    may_be_zero: ClassVar[tuple[str, ...]] = ("disturbance",)

    def __post_init__(self: Any) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise ContractError(f"{name}={value!r} is not usable. Pass True or False.")
            elif isinstance(value, bool) or not isinstance(value, Real | np.ndarray):
                raise ContractError(f"{name}={value!r} is not usable. Pass a positive number.")
            elif not (0 < float(value) < np.inf or (value == 0 and name in self.may_be_zero)):
                raise ContractError(f"{name}={value} is not usable. Pass a positive number.")

    @property
    @abstractmethod
    def control_bound(self) -> Any:
        """The control lies within plus and minus this: a number, or a tuple for several controls."""

    @property
    def disturbance_bound(self) -> Any:
        """The same for the disturbance; by default `disturbance`."""
        return self.disturbance

    @abstractmethod
    def start(self, uniform: Array) -> Array:
        """Starts that have not failed.

        Args:
            uniform: For each, `state_dim` draws from the unit interval.
        """

    @abstractmethod
    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        """The state one time step later.

        Args:
            state: The state now.
            control: Within its bounds. It has an action axis only if its bound is a tuple.
            disturbance: Likewise.
        """

    @abstractmethod
    def g(self, state: Array) -> Array:
        """The safety margin.

        Args:
            state: One state or a batch.
        """

    def margins(self, state: Array) -> Array:
        """The margins that `margin_names` names, on the last axis. Their minimum is `g`.

        Args:
            state: One state or a batch.
        """
        raise NotImplementedError(f"{type(self).__name__} has margin_names. Implement its method margins.")

    def l(self, state: Array) -> Array | None:  # noqa: E743
        """The target margin, or None without a target.

        Args:
            state: One state or a batch.
        """
        return None

    def task_reward(self, state: Array) -> Array | None:
        """The driver's reward for a step, which `protect` keeps high; None if there is no task.

        Args:
            state: One state or a batch, after the step.
        """
        return None

    def observe(self, state: Array) -> Any:
        """What the controller sees; by default the state.

        Args:
            state: One state or a batch.
        """
        return state

    def start_from(self, options: dict[str, Any]) -> Any:
        """The start that `reset(options=)` asks for. By default the only option is `"state"`.

        Args:
            options: What `reset` was given; never empty.
        """
        if set(options) != {"state"}:
            raise ContractError(f"reset got options={options}. The only option is 'state'.")
        return options["state"]

    def draw(self, state: np.ndarray, ax: Any) -> None:
        """Draw a state. A system that implements this can be made with `render_mode="rgb_array"`.

        Args:
            state: One state.
            ax: Empty Matplotlib axes.
        """
        raise NotImplementedError(f"{type(self).__name__} has no rendering.")

    @staticmethod
    def namespace(state: Array) -> Any:
        """`torch` for a tensor, and otherwise `numpy`.

        Args:
            state: An array or a tensor.
        """
        return namespace(state)

    @staticmethod
    def runge_kutta(slope: Callable[[Array], Array], state: Array, dt: float) -> Array:
        """One step of the classical fourth-order method.

        Args:
            slope: From states to their time derivatives.
            state: The state now.
            dt: The length of the step.
        """
        first = slope(state)
        second = slope(state + dt / 2 * first)
        third = slope(state + dt / 2 * second)
        return state + dt / 6 * (first + 2 * (second + third) + slope(state + dt * third))

    def as_env(self, discrete: bool = False, render_mode: str | None = None) -> "SystemEnv":
        """The system as a Gymnasium env, without a time limit.

        Args:
            discrete: Three actions (lowest, none, highest) in place of a Box, for a system with one control. In a
                game each player has three, as a `MultiDiscrete([3, 3])`.
            render_mode: `"rgb_array"` or None.
        """
        # SB3 asks every env that it builds from an id for a render mode, and tries again without on a TypeError.
        if render_mode is not None and type(self).draw is System.draw:
            raise TypeError(f"{type(self).__name__} has no rendering. Leave render_mode out.")
        return self._declared(SystemEnv(self, discrete, render_mode))

    def as_tensor_env(
        self, num_envs: int, device: "th.device | str", max_episode_steps: int, discrete: bool = False
    ) -> "TensorVecEnv":
        """Many copies of the system as a `TensorVecEnv`.

        Args:
            num_envs: The number of copies.
            device: Where they run.
            max_episode_steps: The time limit.
            discrete: As in `as_env`.
        """
        from safety_sb3.envs.batched_env import SystemTensorEnv

        return self._declared(SystemTensorEnv(self, num_envs, device, discrete, max_episode_steps))

    def spaces(self, discrete: bool) -> tuple[spaces.Space, spaces.Space]:
        """The observation space and the action space.

        Args:
            discrete: As in `as_env`.
        """
        if discrete and any(map(np.ndim, self._bounds)):
            raise ContractError(f"{type(self).__name__} has several controls, and so a Box action. Leave discrete out.")
        bounds = np.hstack(self._bounds).astype(np.float32)
        choices = spaces.MultiDiscrete([3, 3]) if self.disturbance else spaces.Discrete(3)
        actions = choices if discrete else spaces.Box(-bounds, bounds)
        return spaces.Box(-LARGEST, LARGEST, (self.obs_dim,)), actions

    @property
    def _bounds(self) -> list[Any]:
        return [self.control_bound, self.disturbance_bound] if self.disturbance else [self.control_bound]

    def _declared(self, env: Any) -> Any:
        """Either form of env, with the attributes from which learners read its players, margins and goal."""
        env.ctrl_action_dim = int(np.size(self.control_bound)) if self.disturbance else None
        env.margin_names = self.margin_names
        if hasattr(self, "compute_target_margin"):
            env.compute_target_margin = self.compute_target_margin
        return env

    def inputs(self, action: Array, discrete: bool) -> list[Array]:
        """The control and any disturbance in an action, clipped to their bounds.

        Args:
            action: One action or a batch. Discrete 0, 1 and 2 are the lowest, none and the highest.
            discrete: As in `as_env`.
        """
        if discrete:
            choices = [action[..., 0], action[..., 1]] if self.disturbance else [action]
            return [(choice - 1) * bound for choice, bound in zip(choices, self._bounds, strict=True)]
        players, first = [], 0
        for bounds in self._bounds:
            own = [action[..., first + i].clip(-bound, bound) for i, bound in enumerate(np.ravel(bounds).tolist())]
            players.append(namespace(action).stack(own, -1) if np.ndim(bounds) else own[0])
            first += len(own)
        return players


class SystemEnv(gym.Env):
    """One copy of a system. The reward is `g`, `info["l_x"]` is `l`, and an episode terminates at `g < 0`."""

    def __init__(self, system: Any, discrete: bool = False, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ContractError(f"render_mode={render_mode!r} is not offered. Pass 'rgb_array'.")
        self.system, self.discrete, self.render_mode = system, discrete, render_mode
        self.metadata = {"render_modes": ["rgb_array"] * bool(render_mode), "render_fps": 1 / system.dt}
        self.observation_space, self.action_space = system.spaces(discrete)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        system = self.system
        state = system.start_from(options) if options else system.start(self.np_random.random(system.state_dim))
        return self.place(state), self._info()

    def place(self, state: Any) -> Any:
        """Put the system into a state, and observe it."""
        if np.shape(state) != (self.system.state_dim,):
            raise ContractError(f"A state has {self.system.state_dim} numbers, but got the shape {np.shape(state)}.")
        self.state = np.array(state, np.float64)
        return self._observation()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.reshape(action, self.action_space.shape or ()).astype(np.float64)
        self.state = self.system.step(self.state, *self.system.inputs(action, self.discrete))
        g, info = float(self.system.g(self.state)), self._info()
        if (reward := self.system.task_reward(self.state)) is not None:
            info["task_reward"] = float(reward)
        return self._observation(), g, g < 0 or (self.system.ends_on_arrival and info["l_x"] >= 0), False, info

    def render(self) -> Any:
        if self.render_mode is None:
            raise ContractError("This env renders nothing. Make it with render_mode='rgb_array'.")
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        canvas = FigureCanvasAgg(Figure(figsize=(4.8, 4.8), dpi=100))
        self.system.draw(self.state, canvas.figure.subplots())
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    def _observation(self) -> Any:
        obs = self.system.observe(self.state)
        if isinstance(obs, dict):
            return {key: part.astype(np.float32) for key, part in obs.items()}
        return obs.astype(np.float32)

    def _info(self) -> dict[str, Any]:
        l = self.system.l(self.state)
        named = {"margins": self.system.margins(self.state)} if self.system.margin_names else {}
        return named if l is None else named | {"l_x": float(l)}
