"""The quadrotor with thirteen states of the reachability literature (Feng, Qiu and Bansal, arXiv 2505.03830)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_tasks.rotations import third_column

_GRAVITY, _GYROSCOPIC = 9.8, 5 / 9


@dataclass(frozen=True)
class Quadrotor13(s3.envs.System):
    """A quadrotor, thrown at any attitude, must not touch an upright cylinder at the origin.

    The state and the observation are the position, a unit quaternion with its scalar first, the velocity and the body
    rates. The controls are the thrust for each kilogram, within 20 m/s², and three angular accelerations, within 8, 8
    and 4 rad/s². The margin is the gap between the cylinder and the body, a disc, along the line through their centres.

    Starts are within 3 m, 5 m/s and 5 rad/s on each axis. One that could touch the cylinder already is moved 1.5 m
    along x.

    Args:
        body_radius: That of the disc.
        cylinder_radius: That of the obstacle.
        dt: The time step.
    """

    body_radius: float = 0.17
    cylinder_radius: float = 0.5
    dt: float = 0.02

    disturbance = 0.0
    state_dim = obs_dim = 13

    @property
    def control_bound(self) -> tuple[float, ...]:
        return 20.0, 8.0, 8.0, 4.0

    def start(self, uniform: Any) -> Any:
        xp, signed, reach = self.namespace(uniform), 2 * uniform - 1, self.body_radius + self.cylinder_radius
        x, y, z = (3 * signed[..., i] for i in range(3))
        x = xp.where(xp.hypot(x, y) < reach, x + xp.where(x < 0, -1.0, 1.0) * max(1.5, reach), x)
        # Shoemake's uniform rotation (Graphics Gems III, 1992).
        sizes, angles = (xp.sqrt(uniform[..., 3]), xp.sqrt(1 - uniform[..., 3])), math.pi * signed[..., 4:6]
        attitude = [size * wave(angles[..., i]) for i, size in enumerate(sizes) for wave in (xp.cos, xp.sin)]
        return xp.concatenate([xp.stack([x, y, z, *attitude], -1), 5 * signed[..., 7:]], -1)

    def _slope(self, state: Any, control: Any) -> Any:
        w, x, y, z, roll, pitch, yaw = (state[..., i] for i in (3, 4, 5, 6, 10, 11, 12))
        ahead, aside, up = (control[..., 0] * entry for entry in third_column(state[..., 3:7]))
        slopes = [
            *(state[..., i] for i in (7, 8, 9)),
            -(x * roll + y * pitch + z * yaw) / 2,
            (w * roll + y * yaw - z * pitch) / 2,
            (w * pitch + z * roll - x * yaw) / 2,
            (w * yaw + x * pitch - y * roll) / 2,
            *(ahead, aside, up - _GRAVITY),
            control[..., 1] - _GYROSCOPIC * pitch * yaw,
            control[..., 2] + _GYROSCOPIC * roll * yaw,
            control[..., 3],
        ]
        return self.namespace(state).stack(slopes, -1)

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        after = state + self.dt * self._slope(state + self.dt / 2 * self._slope(state, control), control)
        attitude = after[..., 3:7] / (after[..., 3:7] ** 2).sum(-1)[..., None] ** 0.5
        return self.namespace(state).concatenate([after[..., :3], attitude, after[..., 7:]], -1)

    def g(self, state: Any) -> Any:
        xp, normal = self.namespace(state), third_column(state[..., 3:7])
        distance = xp.hypot(state[..., 0], state[..., 1])
        facing = (normal[0] * state[..., 0] + normal[1] * state[..., 1]) / (distance + 1e-9)
        return distance - self.cylinder_radius - self.body_radius * xp.sqrt((1 - facing**2).clip(0, 1))

    def draw(self, state: np.ndarray, ax: Any) -> None:
        turn, normal = np.linspace(0, 2 * np.pi, 60), np.array(third_column(state[3:7]))
        circle = np.array([np.cos(turn), np.sin(turn)])
        ax.fill(*self.cylinder_radius * circle, color="#bdbdbd")
        if np.isfinite(state).all():
            in_plane = np.linalg.svd(normal[None])[2][1:, :2]
            ax.fill(*state[:2, None] + self.body_radius * in_plane.T @ circle, color="#2166ac")
        ax.set(xlim=(-3, 3), ylim=(-3, 3), aspect="equal")


def make(render_mode: str | None = None, **parameters: Any) -> Any:
    """`safety_sb3/Quadrotor13-v0`.

    Args:
        render_mode: `"rgb_array"`, for a view from above, or None.
        parameters: Those of `Quadrotor13`.
    """
    return Quadrotor13(**parameters).as_env(render_mode=render_mode)


def make_tensors(num_envs: int, device: Any, max_episode_steps: int, **parameters: Any) -> Any:
    """Its tensor form.

    Args:
        num_envs: The number of copies.
        device: Where they run.
        max_episode_steps: The time limit.
        parameters: Those of `Quadrotor13`.
    """
    return Quadrotor13(**parameters).as_tensor_env(num_envs, device, max_episode_steps)
