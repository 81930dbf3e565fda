"""A small car among round obstacles."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from safety_sb3._arrays import Array, like, namespace, take_along
from safety_sb3.envs.system import System

WHEELBASE, LENGTH, WIDTH = 0.257, 0.42, 0.19
TOP_SPEED, FULL_LOCK = 2.0, 0.35
N_OBSTACLES = 3
_REACH = math.hypot(LENGTH, WIDTH) / 2
_RADII, _FIELD, _SPREAD = (0.2, 0.45), (0.5, 2.5), 1.2
"""The obstacles' radii, the length of the field in which they stand, and its half-width."""


@dataclass(frozen=True)
class Bicycle5D(System):
    """A kinematic bicycle, which cannot reverse, must reach a goal disc without touching one of three round obstacles.

    The state is `(x, y, speed, heading, steering)`, followed by the layout: the goal's `(x, y)`, and each obstacle's
    `(x, y, radius)`. Speed stays in [0, 2] and steering in ±0.35. The controls are the acceleration and the steering
    rate, each in ±2. The wheelbase is 0.257, and the 0.42 × 0.19 footprint is centred on `(x, y)`. `g` is its distance
    from the nearest obstacle, and `l` how far `(x, y)` is inside the goal. An episode runs on after it is reached.

    Each episode draws a layout: the car at the origin with any heading, the goal 2.1 to 4.1 away at any bearing with
    the default parameters, and the obstacles, which may overlap, between the two.

    The observation is in the car's frame: speed, steering, the direction of the world's x axis, the goal's position and
    distance, and each obstacle's position, radius and distance from the footprint, nearest first.

    Args:
        disturbance: The second player's bounds, as a multiple of ±(0.05, 0.05, 0.3, 0.2, 0.2), on the derivatives of
            the five states. True is 1. With 0 there is one player.
        start_speed: Starts have a speed up to this. With 0 they stand.
        clearance: The least distance between a start's footprint and an obstacle. A standing car can steer round the
            largest obstacle from 0.4.
        goal_radius: The goal's radius.
        dt: The time step, which is one step of RK4.
    """

    disturbance: float = 0.0
    start_speed: float = 0.0
    clearance: float = 0.5
    goal_radius: float = 0.4
    dt: float = 0.05

    state_dim, obs_dim = 7 + 3 * N_OBSTACLES, 7 + 4 * N_OBSTACLES
    may_be_zero: ClassVar[tuple[str, ...]] = ("disturbance", "start_speed", "clearance")

    def __post_init__(self) -> None:
        if isinstance(self.disturbance, bool):
            object.__setattr__(self, "disturbance", float(self.disturbance))
        super().__post_init__()

    @property
    def control_bound(self) -> tuple[float, ...]:
        return 2.0, 2.0

    @property
    def disturbance_bound(self) -> tuple[float, ...]:
        return tuple(self.disturbance * bound for bound in (0.05, 0.05, 0.3, 0.2, 0.2))

    def start(self, uniform: Array) -> Array:
        xp, draws = namespace(uniform), _obstacles(uniform)
        # Along the line to the goal: the car's clearance, a stretch in which the obstacles lie whole, and the goal.
        begins = _REACH + self.clearance
        stretch = _FIELD[0] + _RADII[1] + (_FIELD[1] - _FIELD[0]) * uniform[..., 5:6]
        radii = _RADII[0] + (_RADII[1] - _RADII[0]) * draws[..., 2]
        along, across = begins + radii + (stretch - 2 * radii) * draws[..., 0], _SPREAD * (2 * draws[..., 1] - 1)
        cos, sin = xp.cos(math.tau * uniform[..., 6:7]), xp.sin(math.tau * uniform[..., 6:7])
        obstacles = xp.stack([cos * along - sin * across, sin * along + cos * across, radii], -1)
        car = (uniform[..., :5] - like([0, 0, 0, 0.5, 0], uniform)) * like(
            [0, 0, min(self.start_speed, TOP_SPEED), math.tau, 0], uniform
        )
        distance = begins + stretch + self.goal_radius
        return xp.concatenate([car, cos * distance, sin * distance, obstacles.reshape(*car.shape[:-1], -1)], -1)

    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        xp = namespace(state)

        def slope(car: Array) -> Array:
            speed, heading = car[..., 2].clip(0, TOP_SPEED), car[..., 3]
            turn = speed * xp.tan(car[..., 4].clip(-FULL_LOCK, FULL_LOCK)) / WHEELBASE
            rates = [speed * xp.cos(heading), speed * xp.sin(heading), control[..., 0], turn, control[..., 1]]
            return xp.stack(rates, -1) + disturbance

        lowest, highest = (
            like([side * math.inf, side * math.inf, speed, side * math.inf, side * FULL_LOCK], state)
            for side, speed in ((-1, 0.0), (1, TOP_SPEED))
        )
        car = self.runge_kutta(slope, state[..., :5], self.dt).clip(lowest, highest)
        return xp.concatenate([car, state[..., 5:]], -1)

    def g(self, state: Array) -> Array:
        return namespace(state).amin(_seen(state)[3], -1)

    def l(self, state: Array) -> Array:  # noqa: E743
        return self.goal_radius - namespace(state).hypot(state[..., 5] - state[..., 0], state[..., 6] - state[..., 1])

    def observe(self, state: Array) -> Array:
        xp, seen = namespace(state), _seen(state)
        nearest_first = take_along(xp.stack(seen, -1), xp.argsort(seen[3], -1)[..., None], -2)
        ahead, left = _in_frame(state, state[..., 5:6], state[..., 6:7])
        own = [state[..., 2:3], state[..., 4:5], xp.cos(state[..., 3:4]), -xp.sin(state[..., 3:4])]
        goal = [ahead, left, xp.hypot(ahead, left)]
        return xp.concatenate([*own, *goal, nearest_first.reshape(*state.shape[:-1], -1)], -1)

    def draw(self, state: np.ndarray, ax: Any) -> None:
        from matplotlib.patches import Circle, Rectangle

        ax.add_patch(Circle((state[5], state[6]), self.goal_radius, color="#1a9850", alpha=0.4))
        for x, y, radius in _obstacles(state):
            ax.add_patch(Circle((x, y), radius, color="#8c8c8c"))
        x, y, _, heading, _ = state[:5]
        corner = x - LENGTH / 2, y - WIDTH / 2
        ax.add_patch(Rectangle(corner, LENGTH, WIDTH, angle=math.degrees(heading), rotation_point="center"))
        ax.plot(x + LENGTH / 3 * math.cos(heading), y + LENGTH / 3 * math.sin(heading), ".", color="white", ms=3)
        x, y = state[5:7] / 2
        ax.set(xlim=(x - 3.5, x + 3.5), ylim=(y - 3.5, y + 3.5), aspect="equal")


def _obstacles(state: Array) -> Array:
    return state[..., 7:].reshape(*state.shape[:-1], N_OBSTACLES, 3)


def _in_frame(state: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Points, on the last axis, as distances ahead of the car and to its left."""
    xp = namespace(state)
    cos, sin, x, y = xp.cos(state[..., 3:4]), xp.sin(state[..., 3:4]), x - state[..., 0:1], y - state[..., 1:2]
    return cos * x + sin * y, cos * y - sin * x


def _seen(state: Array) -> list[Array]:
    """The obstacles' two coordinates in the car's frame, their radii, and their distances from the footprint."""
    obstacles = _obstacles(state)
    ahead, left = _in_frame(state, obstacles[..., 0], obstacles[..., 1])
    outside = namespace(state).hypot((abs(ahead) - LENGTH / 2).clip(0, None), (abs(left) - WIDTH / 2).clip(0, None))
    return [ahead, left, obstacles[..., 2], outside - obstacles[..., 2]]
