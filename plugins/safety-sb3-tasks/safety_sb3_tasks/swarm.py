"""Round robots in a plane: one pair to learn on, and many that swap places across a circle."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th

import safety_sb3 as s3

DIAMETER, ACCELERATION, CRUISE, SIGHT, DT = 0.4, 2.0, 1.0, 4.0, 0.1
_ARRIVED, _KEEP_RIGHT = 0.3, math.radians(20)


def cruising(obs: Any) -> Any:
    """The driver, which sees no other robot. It takes the velocity that it lacks, the observation's first two entries.

    Args:
        obs: A batch of observations of a `Pair` or a `Swarm`.
    """
    return (2 * obs[..., :2]).clip(-ACCELERATION, ACCELERATION)


def each_neighbour(k: int) -> np.ndarray:
    """The view with which `combine` shows a `Pair`'s filter each neighbour in a `Swarm`.

    Args:
        k: The number of neighbours.
    """
    return np.array([[0, 1, *range(2 + 4 * i, 6 + 4 * i)] for i in range(k)])


@dataclass(frozen=True)
class Pair(s3.envs.System):
    """A robot 0.4 m wide, with up to 2 m/s² along each axis, and another whose acceleration is the disturbance.

    The state and the observation are the velocity that the driver lacks, and the other's place and velocity relative
    to the robot. `g` is the gap between them.

    Args:
        disturbance: The bound on the other's acceleration. No filter escapes a pursuer as strong as itself.
    """

    disturbance: float = 0.5

    dt, control_bound, margin_names = DT, (ACCELERATION, ACCELERATION), ("gap",)
    state_dim = obs_dim = 6

    @property
    def disturbance_bound(self) -> tuple[float, float]:
        return self.disturbance, self.disturbance

    def start(self, uniform: Any) -> Any:
        xp, signed = self.namespace(uniform), 2 * uniform - 1
        distance, angle = DIAMETER + (SIGHT - DIAMETER) * uniform[..., 2:3] ** 2, math.pi * signed[..., 3:4]
        places = distance * xp.cos(angle), distance * xp.sin(angle)
        return xp.concatenate([2 * CRUISE * signed[..., :2], *places, 2 * CRUISE * signed[..., 4:]], -1)

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        velocity = state[..., 4:] + DT * (disturbance - control)
        parts = state[..., :2] - DT * control, state[..., 2:4] + DT * velocity, velocity
        return self.namespace(state).concatenate(parts, -1)

    def g(self, state: Any) -> Any:
        return (state[..., 2:4] ** 2).sum(-1) ** 0.5 - DIAMETER

    def margins(self, state: Any) -> Any:
        return self.g(state)[..., None]


@dataclass(frozen=True)
class Swarm(s3.envs.System):
    """Robots as in `Pair` start near a circle, and each is to reach the opposite point.

    Each driver aims 20° to the right of its goal, so that a jam in the middle turns like a roundabout.

    The control and the observation are the first robot's. All others run `cruising` behind `shield`, and `g` is the
    smallest gap between any two. So a certificate of that same filter on this env is about the whole swarm.

    The state is each robot's place, velocity and goal. A robot observes the velocity that its driver lacks, and the
    relative places and velocities of its nearest neighbours. One further than 4 m is seen at 4 m.

    Args:
        shield: A filter with no latch and no memory, or None.
        robots: Their number. The circle grows with it.
        neighbours: How many each observes.
    """

    shield: s3.SafetyFilter | None = field(default=None, repr=False)
    robots: int = 32
    neighbours: int = 6
    others_run: str = field(default="no filter", init=False)

    dt, control_bound, disturbance = DT, (ACCELERATION, ACCELERATION), 0.0

    def __post_init__(self) -> None:
        if not 0 < self.neighbours < self.robots:
            raise s3.ContractError(f"{self.robots} robots cannot have {self.neighbours} neighbours each. Pass fewer.")
        vars(self).update(state_dim=6 * self.robots, obs_dim=2 + 4 * self.neighbours)
        if (shield := self.shield) is not None:
            if shield.latch or shield.initial_state().memory is not None:
                raise s3.ContractError("A Swarm keeps no state for its filters. Pass one with no latch or history.")
            # A certificate names an env by its repr.
            named = shield.kind, shield.controller.fingerprint()[:16], shield.threshold, shield.settings()
            vars(self).update(others_run=", ".join(map(str, named)))

    def _each(self, state: Any) -> th.Tensor:
        return th.as_tensor(state).unflatten(-1, (self.robots, 6))

    def _like(self, state: Any, result: th.Tensor) -> Any:
        return result if isinstance(state, th.Tensor) else result.numpy()

    def start(self, uniform: Any) -> Any:
        drawn = self._each(uniform)
        angle = 2 * math.pi * (th.arange(self.robots, device=drawn.device) / self.robots + drawn[..., :1, 2])
        on_circle = self.robots * 0.2 * th.stack([angle.cos(), angle.sin()], -1)
        places = on_circle + 0.5 * (drawn[..., :2] - 0.5)
        return self._like(uniform, th.cat([places, 0 * places, -on_circle], -1).flatten(-2))

    def _distances(self, each: th.Tensor, n: int) -> th.Tensor:
        apart = (each[..., :n, None, :2] - each[..., None, :, :2]).norm(dim=-1)
        return apart.masked_fill(th.eye(n, self.robots, dtype=th.bool, device=each.device), th.inf)

    def observe_all(self, state: Any) -> Any:
        """The observation of every robot, on a further axis.

        Args:
            state: One state or a batch.
        """
        return self._observed(state, self.robots)

    def _observed(self, state: Any, n: int) -> Any:
        """By the first `n` robots."""
        everyone = self._each(state)
        distance, nearest = self._distances(everyone, n).topk(self.neighbours, largest=False)
        each = everyone[..., :n, :]
        others = everyone[..., None, :, :4].take_along_dim(nearest[..., None], -2) - each[..., None, :4]
        others[..., :2] *= (SIGHT / distance).clamp(max=1)[..., None]
        way = each[..., 4:] - each[..., :2]
        way = math.cos(_KEEP_RIGHT) * way + math.sin(_KEEP_RIGHT) * th.stack([way[..., 1], -way[..., 0]], -1)
        wanted = CRUISE * way / way.norm(dim=-1, keepdim=True).clamp(min=1)
        return self._like(state, th.cat([wanted - each[..., 2:4], others.flatten(-2)], -1))

    def observe(self, state: Any) -> Any:
        return self._observed(state, 1)[..., 0, :]

    def move(self, state: Any, controls: Any) -> Any:
        """The state one step later.

        Args:
            state: One state or a batch.
            controls: One for every robot, on a further axis.
        """
        each = self._each(state)
        velocity = each[..., 2:4] + DT * th.as_tensor(controls).clamp(-ACCELERATION, ACCELERATION)
        return self._like(state, th.cat([each[..., :2] + DT * velocity, velocity, each[..., 4:]], -1).flatten(-2))

    def step(self, state: Any, control: Any, disturbance: Any = 0.0) -> Any:
        obs = self.observe_all(th.as_tensor(state))[..., 1:, :]
        controls = cruising(rows := obs.flatten(0, -2).float())
        if self.shield is not None:
            controls = self.shield.step(s3.FilterState(), rows, controls)[0].action
        first = th.as_tensor(control).to(controls)[..., None, :]
        return self.move(state, th.cat([first, controls.reshape(*obs.shape[:-1], 2)], -2))

    def gaps(self, state: Any) -> Any:
        """For every robot, the gap to its nearest neighbour.

        Args:
            state: One state or a batch.
        """
        return self._like(state, self._distances(self._each(state), self.robots).amin(-1) - DIAMETER)

    def arrived(self, state: Any) -> Any:
        """For every robot, whether it is within 0.3 m of its goal.

        Args:
            state: One state or a batch.
        """
        each = self._each(state)
        return self._like(state, (each[..., 4:] - each[..., :2]).norm(dim=-1) < _ARRIVED)

    def g(self, state: Any) -> Any:
        return self.namespace(state).amin(self.gaps(state), -1)
