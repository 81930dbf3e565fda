"""A craft with a job: the problem of `safety-sb3 demo`."""

from dataclasses import dataclass

import numpy as np

from safety_sb3._arrays import Array, namespace
from safety_sb3.envs.system import System


@dataclass(frozen=True)
class Craft(System):
    """A hovercraft in a square room must get to a pad near a corner, and touch no wall.

    It observes its position, its velocity and the pad's position. It starts at rest, anywhere in the room.

    Args:
        wall: The walls stand at plus and minus this, in metres.
        thrust: The bound on the acceleration along each axis.
        dt: The time step.
    """

    wall: float = 2.0
    thrust: float = 1.0
    dt: float = 0.1

    disturbance = 0.0
    state_dim = obs_dim = 6
    margin_names = "east", "north", "west", "south"

    @property
    def control_bound(self) -> tuple[float, float]:
        return self.thrust, self.thrust

    def start(self, uniform: Array) -> Array:
        xp, signed = namespace(uniform), 2 * uniform - 1
        pad = xp.sign(signed[..., 4:]) * (0.55 + 0.35 * abs(signed[..., 4:]))
        return self.wall * xp.concatenate([0.85 * signed[..., :2], 0 * pad, pad], -1)

    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        velocity = state[..., 2:4] + control * self.dt
        position = state[..., :2] + (state[..., 2:4] + velocity) / 2 * self.dt
        return namespace(state).concatenate([position, velocity, state[..., 4:]], -1)

    def margins(self, state: Array) -> Array:
        return self.wall - namespace(state).concatenate([state[..., :2], -state[..., :2]], -1)

    def g(self, state: Array) -> Array:
        return self.wall - namespace(state).maximum(abs(state[..., 0]), abs(state[..., 1]))

    def task_reward(self, state: Array) -> Array:
        """A point a second on the pad, and half of that at 30 cm from it."""
        return self.dt / (1 + ((state[..., :2] - state[..., 4:]) ** 2).sum(-1) / 0.3**2)


def pd_pilot(obs: np.ndarray) -> np.ndarray:
    """A PD law that suits short hops. After a long run it lacks the thrust to stop, and overshoots."""
    return (3.0 * (obs[:, 4:] - obs[:, :2]) - 2.3 * obs[:, 2:4]).clip(-1, 1)
