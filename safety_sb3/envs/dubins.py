"""A car that cannot slow down."""

import math
from dataclasses import dataclass

from safety_sb3._arrays import Array, namespace
from safety_sb3.envs.system import System


@dataclass(frozen=True)
class Dubins(System):
    """A car at constant speed must reach a central disc without leaving a round arena (Hsu et al., RSS 2021).

    The state is `(x, y, heading)`, and the observation `(x, y, cos heading, sin heading)`. An episode runs on after
    the target is reached.

    Args:
        speed: The car's speed.
        turn_rate: The bound on the control, in radians per unit of time.
        arena_radius: Beyond this distance from the centre the car has failed.
        target_radius: Within this distance it has arrived.
        dt: The time step.
    """

    speed: float = 0.5
    turn_rate: float = 0.833
    arena_radius: float = 1.0
    target_radius: float = 0.5
    dt: float = 0.05

    state_dim, obs_dim = 3, 4
    horizon = 200

    @property
    def control_bound(self) -> float:
        return self.turn_rate

    def start(self, uniform: Array) -> Array:
        xp = namespace(uniform)
        radius, bearing = self.arena_radius * xp.sqrt(uniform[..., 0]), math.tau * uniform[..., 1]
        return xp.stack([radius * xp.cos(bearing), radius * xp.sin(bearing), math.tau * (uniform[..., 2] - 0.5)], -1)

    def step(self, state: Array, control: Array) -> Array:
        xp = namespace(state)
        turn = control * self.dt
        # The exact arc: its chord points halfway through the turn.
        chord, direction = self.speed * self.dt * xp.sinc(turn / math.tau), state[..., 2] + turn / 2
        return state + xp.stack([chord * xp.cos(direction), chord * xp.sin(direction), turn], -1)

    def g(self, state: Array) -> Array:
        return self.arena_radius - namespace(state).hypot(state[..., 0], state[..., 1])

    def l(self, state: Array) -> Array:  # noqa: E743
        return self.g(state) - (self.arena_radius - self.target_radius)

    def observe(self, state: Array) -> Array:
        xp = namespace(state)
        return xp.stack([state[..., 0], state[..., 1], xp.cos(state[..., 2]), xp.sin(state[..., 2])], -1)
