"""A cart between two walls."""

from dataclasses import dataclass

from safety_sb3._arrays import Array, minimum, namespace
from safety_sb3.envs.system import System
from safety_sb3.errors import ContractError


@dataclass(frozen=True)
class DoubleIntegrator(System):
    """A cart with bounded acceleration must stay between two walls. It observes its position and velocity.

    Args:
        wall: The walls stand at plus and minus this.
        max_acceleration: The bound on the control.
        dt: The time step.
        disturbance: The bound on a second player's addition to the acceleration. With 0 there is one player.
    """

    wall: float = 1.0
    max_acceleration: float = 1.0
    dt: float = 0.05
    disturbance: float = 0.0

    state_dim = obs_dim = 2

    @property
    def control_bound(self) -> float:
        return self.max_acceleration

    @property
    def top_speed(self) -> float:
        """The highest speed from which the undisturbed cart can stop on the track. Starts reach 10% beyond it."""
        return 2 * (self.max_acceleration * self.wall) ** 0.5

    def start(self, uniform: Array) -> Array:
        signed = 2 * uniform - 1
        return namespace(uniform).stack([self.wall * signed[..., 0], 1.1 * self.top_speed * signed[..., 1]], -1)

    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        velocity = state[..., 1] + (control + disturbance) * self.dt
        position = state[..., 0] + (state[..., 1] + velocity) / 2 * self.dt
        return namespace(state).stack([position, velocity], -1)

    def g(self, state: Array) -> Array:
        return self.wall - abs(state[..., 0])

    def true_value(self, state: Array) -> Array:
        """The closed form: the distance to a wall now or after full braking, whichever is less. Safe is `>= 0`.

        The disturbance, if any, pushes against the brakes throughout.

        It is for continuous time and counts the state's own margin, which a learned value leaves out. Between the
        walls their signs agree, but for a band of width `max_acceleration * dt**2 / 8`.

        Args:
            state: Positions and velocities on the last axis.
        """
        if self.disturbance >= self.max_acceleration:
            raise ContractError(f"With disturbance={self.disturbance} the cart cannot brake. Pass a weaker one.")
        rest = state[..., 0] + state[..., 1] * abs(state[..., 1]) / (2 * (self.max_acceleration - self.disturbance))
        return minimum(self.g(state), self.wall - abs(rest))
