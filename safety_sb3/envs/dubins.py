"""A car that cannot slow down."""

from dataclasses import dataclass

from safety_sb3._arrays import Array, namespace
from safety_sb3.envs.planar import PlanarSystem, arc, pose_in_ring


@dataclass(frozen=True)
class Dubins(PlanarSystem):
    """A car at constant speed must reach a central disc without leaving a round arena (Hsu et al., RSS 2021).

    The state is `(x, y, heading)`, and the observation `(x, y, cos heading, sin heading)`. An episode runs on after
    the target is reached.

    Args:
        speed: The car's speed.
        turn_rate: The bound on the control, in radians per unit of time.
        arena_radius: Beyond this distance from the centre the car has failed.
        target_radius: Within this distance it has arrived.
        dt: The time step.
        disturbance: The bound on a second player's addition to the turn rate. With 0 there is one player.
    """

    speed: float = 0.5
    turn_rate: float = 0.833
    arena_radius: float = 1.0
    target_radius: float = 0.5
    dt: float = 0.05
    disturbance: float = 0.0

    @property
    def control_bound(self) -> float:
        return self.turn_rate

    def start(self, uniform: Array) -> Array:
        return pose_in_ring(self.arena_radius * namespace(uniform).sqrt(uniform[..., 0]), uniform)

    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        return arc(state, self.speed * self.dt, (control + disturbance) * self.dt)

    def g(self, state: Array) -> Array:
        return self.arena_radius - self.distance(state)

    def l(self, state: Array) -> Array:  # noqa: E743
        return self.g(state) - (self.arena_radius - self.target_radius)
