"""A planar quadrotor in a room with an obstacle, in gusts, and a PD controller that knows nothing of either."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import safety_sb3 as s3

GRAVITY = 9.81
_HALF_WIDTH, _HEIGHT, _TILT = 2.0, 3.0, 1.0
_OBSTACLE, _RADIUS = (0.0, 1.5), 0.5
"""The radius includes the vehicle's own."""


@dataclass(frozen=True)
class PlanarQuadrotor(s3.envs.System):
    """A quadrotor in a vertical plane must keep off four walls and a round obstacle, and tilt by at most 1 rad.

    The state and the observation are the position `x` and `z`, the tilt, and their three rates. The controls are the
    two rotors' thrusts beyond what hovering takes, in newtons. The disturbance is the gust's force along `x` and `z`.
    The room is 4 m wide and 3 m high, and the obstacle in its middle has a radius of 0.5 m.

    Episodes start anywhere that is 0.1 m clear of the walls and the obstacle, tilted by up to 0.5 rad, at up to 1.5 m/s
    along each axis and 2 rad/s. Some of these starts cannot be saved.

    Args:
        mass: In kg.
        inertia: In kg m².
        arm: The distance from the centre to each rotor.
        max_thrust: The bound on each control.
        disturbance: The bound on the gust's force along each axis. With 0 there is one player.
        dt: The time step.
    """

    mass: float = 0.5
    inertia: float = 0.01
    arm: float = 0.15
    max_thrust: float = 2.0
    disturbance: float = 0.4
    dt: float = 0.02

    state_dim = obs_dim = 6
    margin_names = ("left", "right", "floor", "ceiling", "obstacle", "left tilt", "right tilt")

    @property
    def control_bound(self) -> tuple[float, float]:
        return self.max_thrust, self.max_thrust

    @property
    def disturbance_bound(self) -> tuple[float, float]:
        return self.disturbance, self.disturbance

    def start(self, uniform: Any) -> Any:
        xp, signed = self.namespace(uniform), 2 * uniform - 1
        across, up = (_HALF_WIDTH - 0.1) * signed[..., 0], (_HEIGHT / 2 - 0.1) * signed[..., 1]
        # A start that is drawn too near to the obstacle is moved sideways, to just beside it.
        is_near = xp.hypot(across, up) < _RADIUS + 0.1
        across = xp.where(is_near, across + xp.where(across < 0, -1.0, 1.0) * (_RADIUS + 0.1), across)
        others = (bound * signed[..., i] for i, bound in enumerate((0.5, 1.5, 1.5, 2.0), 2))
        return xp.stack([_OBSTACLE[0] + across, _OBSTACLE[1] + up, *others], -1)

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        return self._flown(state, control, disturbance, self.mass)

    def _flown(self, state: Any, control: Any, disturbance: Any, mass: Any) -> Any:
        xp, gust = self.namespace(state), disturbance + 0 * control
        thrust = self.mass * GRAVITY + control[..., 0] + control[..., 1]
        # The tilt halfway through the step, which makes the method one of second order.
        tilt = state[..., 2] + self.dt / 2 * state[..., 5]
        accelerations = [
            (thrust * xp.sin(tilt) + gust[..., 0]) / mass,
            (thrust * xp.cos(tilt) + gust[..., 1]) / mass - GRAVITY,
            (control[..., 0] - control[..., 1]) * self.arm / self.inertia,
        ]
        rates = state[..., 3:] + self.dt * xp.stack(accelerations, -1)
        return xp.concatenate([state[..., :3] + self.dt / 2 * (state[..., 3:] + rates), rates], -1)

    def margins(self, state: Any) -> Any:
        xp, x, z, tilt = self.namespace(state), state[..., 0], state[..., 1], state[..., 2]
        clear = xp.hypot(x - _OBSTACLE[0], z - _OBSTACLE[1]) - _RADIUS
        return xp.stack([_HALF_WIDTH + x, _HALF_WIDTH - x, z, _HEIGHT - z, clear, _TILT + tilt, _TILT - tilt], -1)

    def g(self, state: Any) -> Any:
        return self.namespace(state).amin(self.margins(state), -1)

    def pd(self, obs: np.ndarray, set_point: tuple[float, float] = _OBSTACLE) -> np.ndarray:
        """A cascaded PD controller, to drive behind a filter.

        Args:
            obs: A batch of observations.
            set_point: Where it flies to; by default the middle of the obstacle.
        """
        wanted = 4.0 * (np.asarray(set_point) - obs[:, :2]) - 3.0 * obs[:, 3:5]
        tilt = np.arctan2(wanted[:, 0], GRAVITY + wanted[:, 1].clip(-5, None)).clip(-0.6, 0.6)
        common = self.mass * ((GRAVITY + wanted[:, 1]) / np.cos(obs[:, 2].clip(-1, 1)) - GRAVITY)
        difference = self.inertia / self.arm * (100.0 * (tilt - obs[:, 2]) - 16.0 * obs[:, 5])
        return (np.stack([common + difference, common - difference], 1) / 2).clip(-self.max_thrust, self.max_thrust)

    def draw(self, state: np.ndarray, ax: Any) -> None:
        x, z, tilt = state[:3]
        turn, (across, up) = np.linspace(0, 2 * np.pi, 60), self.arm * np.array([np.cos(tilt), -np.sin(tilt)])
        ax.fill(_OBSTACLE[0] + _RADIUS * np.cos(turn), _OBSTACLE[1] + _RADIUS * np.sin(turn), color="#bdbdbd")
        ax.plot([x - across, x + across], [z - up, z + up], "o-", color="#2166ac", linewidth=2, markersize=4)
        ax.set(xlim=(-_HALF_WIDTH, _HALF_WIDTH), ylim=(0, _HEIGHT), aspect="equal")


@dataclass(frozen=True)
class LoadedQuadrotor(PlanarQuadrotor):
    """The same with a mass that is drawn for each episode. It is the seventh entry of the state, and is not observed.

    A control of 0 still gives the thrust at which `mass` would hover.

    Args:
        mass_spread: The mass is uniform within this share of `mass`, to either side. It is below 1.
    """

    mass_spread: float = 0.15

    state_dim = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mass_spread >= 1:
            raise s3.ContractError(f"mass_spread={self.mass_spread} allows a mass of 0. Pass a share below 1.")

    def start(self, uniform: Any) -> Any:
        mass = self.mass * (1 + self.mass_spread * (2 * uniform[..., 6:] - 1))
        return self.namespace(uniform).concatenate([super().start(uniform), mass], -1)

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        flown = self._flown(state[..., :6], control, disturbance, state[..., 6])
        return self.namespace(state).concatenate([flown, state[..., 6:]], -1)

    def observe(self, state: Any) -> Any:
        return state[..., :6]


def _system(mass_spread: float = 0.0, **parameters: Any) -> PlanarQuadrotor:
    return LoadedQuadrotor(mass_spread=mass_spread, **parameters) if mass_spread else PlanarQuadrotor(**parameters)


def pd_driver(obs: np.ndarray) -> np.ndarray:
    """The default quadrotor's PD controller, aimed at the obstacle, under a name that a recipe or a command can give.

    Args:
        obs: A batch of observations.
    """
    return PlanarQuadrotor().pd(obs)


def make(render_mode: str | None = None, **parameters: Any) -> Any:
    """`safety_sb3/PlanarQuadrotor-v0`.

    Args:
        render_mode: `"rgb_array"` or None.
        parameters: Those of `PlanarQuadrotor`, or with `mass_spread` those of `LoadedQuadrotor`.
    """
    return _system(**parameters).as_env(render_mode=render_mode)


def make_tensors(num_envs: int, device: Any, max_episode_steps: int, **parameters: Any) -> Any:
    """Its tensor form.

    Args:
        num_envs: The number of copies.
        device: Where they run.
        max_episode_steps: The time limit.
        parameters: As in `make`.
    """
    return _system(**parameters).as_tensor_env(num_envs, device, max_episode_steps)
