"""A robot that knows its room only through a lidar."""

import math
from dataclasses import dataclass
from typing import Any

import safety_sb3 as s3

_WALLS, _BEAMS, _REACH, _RADIUS, _ACCELERATION, _CRUISE, _TURN = 6, 12, 4.0, 0.25, 2.0, 1.5, 0.7


def roaming(obs: Any) -> Any:
    """The driver. It keeps to the velocity that it wants, and ignores the scan.

    Args:
        obs: A batch of observations of `Rooms`.
    """
    return (2 * (obs[..., 2:4] - obs[..., :2])).clip(-_ACCELERATION, _ACCELERATION)


@dataclass(frozen=True)
class Rooms(s3.envs.System):
    """A robot 0.5 m wide, with up to 2 m/s² along each axis, in an empty convex room that is new in each episode.

    Each of six walls stands 1 to 3 m from the start, and is turned by up to 30° from a regular hexagon's. The state is
    the velocity, the heading that the driver wants, and each wall's direction and distance. That heading turns
    steadily. The observation is the velocity, the velocity that is wanted, and 12 ranges up to 4 m, at fixed bearings.
    `g` is the gap to the nearest wall, and the task's reward is the way made good.

    Args:
        dt: The time step.
    """

    dt: float = 0.1

    control_bound, disturbance, margin_names = (_ACCELERATION, _ACCELERATION), 0.0, ("wall",)
    state_dim, obs_dim = 3 + 2 * _WALLS, 4 + _BEAMS

    def start(self, uniform: Any) -> Any:
        xp, turned = self.namespace(uniform), 2 * math.pi * uniform[..., 0]
        directions = xp.stack([turned + 2 * math.pi * (i + uniform[..., 3 + i]) / _WALLS for i in range(_WALLS)], -1)
        parts = 0 * uniform[..., :2], 2 * math.pi * uniform[..., 2:3], directions, 1 + 2 * uniform[..., -_WALLS:]
        return xp.concatenate(parts, -1)

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        xp, velocity, directions = self.namespace(state), state[..., :2] + self.dt * control, state[..., 3:-_WALLS]
        closing = velocity[..., :1] * xp.cos(directions) + velocity[..., 1:] * xp.sin(directions)
        parts = velocity, state[..., 2:3] + self.dt * _TURN, directions, state[..., -_WALLS:] - self.dt * closing
        return xp.concatenate(parts, -1)

    def observe(self, state: Any) -> Any:
        xp, directions, distances = self.namespace(state), state[..., 3:-_WALLS], state[..., -_WALLS:].clip(min=0.01)
        slants = xp.stack([xp.cos(directions - 2 * math.pi * i / _BEAMS) for i in range(_BEAMS)], -2)
        scan = xp.amin(distances[..., None, :] / slants.clip(min=1e-6), -1).clip(max=_REACH)
        wanted = _CRUISE * xp.cos(state[..., 2:3]), _CRUISE * xp.sin(state[..., 2:3])
        return xp.concatenate([state[..., :2], *wanted, scan], -1)

    def g(self, state: Any) -> Any:
        return self.namespace(state).amin(state[..., -_WALLS:], -1) - _RADIUS

    def margins(self, state: Any) -> Any:
        return self.g(state)[..., None]

    def task_reward(self, state: Any) -> Any:
        xp = self.namespace(state)
        return self.dt * (state[..., 0] * xp.cos(state[..., 2]) + state[..., 1] * xp.sin(state[..., 2]))
