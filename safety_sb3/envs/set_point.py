"""The cart, with a goal that is part of its observation."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from safety_sb3._arrays import Array, namespace
from safety_sb3.envs.double_integrator import DoubleIntegrator
from safety_sb3.envs.system import LARGEST


@dataclass(frozen=True)
class SetPointCart(DoubleIntegrator):
    """The double integrator with `goal_conditioned=True`: it must come to rest at a position drawn for each episode.

    The state is `(position, velocity, set point)`. The observation is a Dict whose `observation` and `achieved_goal`
    are `(position, velocity)`, and whose `desired_goal` is `(set point, 0)`. Every start can stop, and so reach any
    goal. It takes the parameters of `DoubleIntegrator`, and:

    Args:
        tolerance: How near the goal it must come, as a Euclidean distance in position and velocity.
        ends_on_arrival: Whether the episode terminates there.
    """

    tolerance: float = 0.03
    ends_on_arrival: bool = True

    state_dim = 3

    def start(self, uniform: Array) -> Array:
        xp = namespace(uniform)
        # From the position and the place where braking would end.
        position, rest, goal = (0.9 * self.wall * (2 * uniform[..., i] - 1) for i in range(3))
        speed = xp.sqrt(2 * max(self.max_acceleration - self.disturbance, 0) * abs(rest - position))
        return xp.stack([position, xp.sign(rest - position) * speed, goal], -1)

    def step(self, state: Array, control: Array, disturbance: Array = 0.0) -> Array:
        return namespace(state).concatenate([super().step(state, control, disturbance), state[..., 2:]], -1)

    def observe(self, state: Array) -> dict[str, Array]:
        xp = namespace(state)
        desired = xp.stack([state[..., 2], xp.zeros_like(state[..., 2])], -1)
        return {"observation": state[..., :2], "achieved_goal": state[..., :2], "desired_goal": desired}

    def l(self, state: Array) -> Array:  # noqa: E743
        obs = self.observe(state)
        return self.compute_target_margin(obs["achieved_goal"], obs["desired_goal"])

    def compute_target_margin(self, achieved: Array, desired: Array) -> Array:
        """`l`: 0.5 at the goal, 0 at the tolerance, and a flat -0.5 beyond twice that, so that it shows no way there.

        Args:
            achieved: Positions and velocities on the last axis.
            desired: The same of the goals.
        """
        offset = achieved - desired
        return (0.5 - 0.5 * namespace(offset).hypot(offset[..., 0], offset[..., 1]) / self.tolerance).clip(-0.5, None)

    def spaces(self, discrete: bool) -> tuple[Any, Any]:
        keys = ("observation", "achieved_goal", "desired_goal")
        return spaces.Dict({key: spaces.Box(-LARGEST, LARGEST, (2,)) for key in keys}), super().spaces(discrete)[1]
