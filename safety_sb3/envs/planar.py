"""What vehicles in the plane share. A pose is `(x, y, heading)`."""

import math

from safety_sb3._arrays import Array, namespace
from safety_sb3.envs.system import System


class PlanarSystem(System):
    """A system whose state is a pose."""

    state_dim, obs_dim = 3, 4

    def distance(self, state: Array) -> Array:
        """The distance from the origin."""
        return namespace(state).hypot(state[..., 0], state[..., 1])

    def observe(self, state: Array) -> Array:
        xp = namespace(state)
        return xp.stack([state[..., 0], state[..., 1], xp.cos(state[..., 2]), xp.sin(state[..., 2])], -1)


def pose_in_ring(radius: Array, uniform: Array) -> Array:
    """Poses at `radius` from the origin, with the bearing and the heading from the last two uniform draws."""
    xp, bearing = namespace(uniform), math.tau * uniform[..., 1]
    return xp.stack([radius * xp.cos(bearing), radius * xp.sin(bearing), math.tau * (uniform[..., 2] - 0.5)], -1)


def arc(pose: Array, length: float, turn: Array) -> Array:
    """The pose at the end of an exact circular arc, whose chord points halfway through the turn."""
    xp = namespace(pose)
    chord, direction = length * xp.sinc(turn / math.tau), pose[..., 2] + turn / 2
    return pose + xp.stack([chord * xp.cos(direction), chord * xp.sin(direction), turn], -1)
