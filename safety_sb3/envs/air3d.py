"""Two aircraft, one of which is after the other."""

from dataclasses import dataclass

from safety_sb3._arrays import Array, namespace
from safety_sb3.envs.planar import PlanarSystem, arc, pose_in_ring


@dataclass(frozen=True)
class Air3D(PlanarSystem):
    """The game of two identical vehicles: the control evades, and the disturbance pursues.

    The state is the pursuer's position and heading in the evader's frame, and the observation
    `(x, y, cos heading, sin heading)`. Starts are spread evenly in distance, up to four capture radii.

    Args:
        speed: The speed of both.
        turn_rate: The bound on the evader's turn rate.
        disturbance: The bound on the pursuer's turn rate. With 0 it flies straight, and there is one player.
        capture_radius: Within this distance the evader has failed.
        dt: The time step.
    """

    speed: float = 5.0
    turn_rate: float = 1.0
    disturbance: float = 1.0
    capture_radius: float = 5.0
    dt: float = 0.1

    @property
    def control_bound(self) -> float:
        return self.turn_rate

    def start(self, uniform: Array) -> Array:
        return pose_in_ring(self.capture_radius * (1 + 3 * uniform[..., 0]), uniform)

    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        xp, length = namespace(state), self.speed * self.dt
        evader = arc(xp.zeros_like(state), length, control * self.dt)
        offset = arc(state, length, (disturbance + xp.zeros_like(control)) * self.dt) - evader
        cos, sin = xp.cos(evader[..., 2]), xp.sin(evader[..., 2])
        x, y = cos * offset[..., 0] + sin * offset[..., 1], cos * offset[..., 1] - sin * offset[..., 0]
        return xp.stack([x, y, offset[..., 2]], -1)

    def g(self, state: Array) -> Array:
        return self.distance(state) - self.capture_radius
