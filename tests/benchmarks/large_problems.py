"""Problems that no grid can solve, with named margins, and a reference that owes nothing to a learner."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import solve_discrete_are

from safety_sb3._arrays import like, namespace
from safety_sb3.envs import DoubleIntegrator
from safety_sb3.envs.system import System
from tests.benchmarks.store import once


def joined(*columns):
    return namespace(columns[0]).concatenate(columns, -1)


class Limited(System):
    """Starts are uniform within plus and minus `start_bound`, and `g` is the lowest of the margins."""

    disturbance = 0.0

    def start(self, uniform):
        return (2 * uniform - 1) * like(self.start_bound, uniform)

    def g(self, state):
        return namespace(state).amin(self.margins(state), -1)

    @property
    def state_dim(self):
        return len(self.start_bound)

    obs_dim = state_dim


@dataclass(frozen=True)
class Carts(Limited):
    """Carts with a control each, none of which may hit a wall. Each observed number mixes all the states."""

    count: int
    speed: float
    cart = DoubleIntegrator(dt=0.1)

    def __post_init__(self):
        size = 2 * self.count
        vars(self).update(
            mixing=np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0],
            start_bound=[0.9, self.speed] * self.count,
            margin_names=tuple(f"cart {i}, {side}" for side in ("right", "left") for i in range(self.count)),
        )

    @property
    def control_bound(self):
        return (1.0,) * self.count

    def _carts(self, state):
        return state.reshape(*state.shape[:-1], self.count, 2)

    def step(self, state, control):
        return self.cart.step(self._carts(state), control).reshape(state.shape)

    def margins(self, state):
        return joined(1 - state[..., ::2], 1 + state[..., ::2])

    def observe(self, state):
        return state @ like(self.mixing, state)

    def true_value(self, state):
        return self.cart.true_value(self._carts(state)).min(-1)


class Planned(Limited):
    """A start counts as savable if a plan that saves it is found by optimising through the true dynamics.

    A plan is an LQR for the origin, with a free offset in each of its first `plan_steps`. It must be safe for those
    and for `tail_steps` more.
    """

    def true_value(self, states):
        return once(lambda: self._best_plans(torch.tensor(states, dtype=torch.float32)), "plans", self, len(states))

    def _gain(self):
        bound, origin = torch.tensor(self.control_bound), torch.zeros(self.state_dim)
        slopes = torch.autograd.functional.jacobian(lambda x, u: self.step(x, u * bound), (origin, 0 * bound))
        a, b = (slope.double().numpy() for slope in slopes)
        cost = solve_discrete_are(a, b, np.diag(np.array(self.start_bound) ** -2.0), np.eye(len(bound)))
        return torch.tensor(np.linalg.solve(np.eye(len(bound)) + b.T @ cost @ b, b.T @ cost @ a)).float()

    def _best_plans(self, starts, n_rounds=400):
        gain, bound = self._gain(), torch.tensor(self.control_bound)
        units = self.margins(torch.zeros(self.state_dim))
        offsets, momentum = torch.zeros(2, self.plan_steps, len(starts), len(bound))
        best, unsaved = torch.full((len(starts),), -torch.inf), torch.arange(len(starts))
        for progress in np.arange(n_rounds) / n_rounds:
            state, plan, path = starts[unsaved], offsets[:, unsaved].requires_grad_(), []
            for offset in [*plan, *[0] * self.tail_steps]:
                state = self.step(state, torch.tanh(offset - state @ gain.T) * bound).clamp(-30, 30)
                path.append(state)
            margins = self.margins(torch.stack(path)) / units
            lowest = margins.detach().amin(2)
            best[unsaved] = torch.maximum(best[unsaved], lowest.amin(0))
            # What follows a clear failure would drown the gradient.
            is_clear = lowest < -0.15
            is_over = (is_clear.cumsum(0) > is_clear)[..., None]
            danger = (-margins / (0.1 * 0.03**progress)).masked_fill(is_over, -1e9).logsumexp((0, 2))
            (slope,) = torch.autograd.grad(danger.sum(), plan)
            slope = slope / (slope.square().mean((0, 2), keepdim=True).sqrt() + 1e-20)
            momentum[:, unsaved] = mean = 0.8 * momentum[:, unsaved] + 0.2 * slope
            offsets[:, unsaved] -= 0.15 * (1 - progress) * mean / (mean.abs() + 0.1)
            unsaved = unsaved[best[unsaved] < 0]
        return best.numpy()


@dataclass(frozen=True)
class Pendulums(Planned):
    """Five inverted pendulums, each tied to its neighbours by a spring. None may lean by more than a radian.

    A motor alone can hold its pendulum up to 0.6 rad. The state is the five angles, and then their rates.
    """

    dt, plan_steps, tail_steps = 0.05, 30, 30
    start_bound, control_bound = (0.6,) * 5 + (1.4,) * 5, (5.5,) * 5
    margin_names = tuple(f"pendulum {i}, {side}" for side in ("right", "left") for i in range(5))

    def step(self, state, control):
        sin, angles, rates = namespace(state).sin, state[..., :5], state[..., 5:]
        middle = angles + self.dt / 2 * rates
        pull, none = 2 * sin(middle[..., 1:] - middle[..., :-1]), 0 * middle[..., :1]
        new_rates = rates + self.dt * (9.81 * sin(middle) + joined(pull, none) - joined(none, pull) + control)
        return joined(middle + self.dt / 2 * new_rates, new_rates)

    def margins(self, state):
        return joined(1 - state[..., :5], 1 + state[..., :5])


@dataclass(frozen=True)
class Quadrotor(Planned):
    """A rigid body with four rotors, thrown at large angles into a room of 4 x 4 x 2 m. It may tilt by 1.2 rad.

    The state is position, roll, pitch, yaw, velocity and body rates. A control of -1 stops a rotor, and 1 doubles its
    share of the weight. The margins are in metres, in a cosine and in degrees.
    """

    dt, plan_steps, tail_steps = 0.04, 35, 15
    start_bound, control_bound = (1.9, 1.9, 0.95, 0.9, 0.9, 1.0, 3.0, 3.0, 2.0, 3.0, 3.0, 2.0), (1.0,) * 4
    margin_names = ("east", "north", "ceiling", "west", "south", "floor", "tilt", "heading")
    mixer = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [-1, 1, 1, -1], [1, -1, 1, -1]]).T * [9.81 / 4, 12, 12, 2]

    def _slope(self, state, forces):
        xp = namespace(state)
        roll, pitch, yaw, p, q, r = (state[..., i] for i in (3, 4, 5, 9, 10, 11))
        # Euler angles are singular at a right angle, which lies well inside the failure set.
        pitch, thrust = pitch.clip(-1.4, 1.4), 9.81 + forces[..., 0]
        turn, forward = (q * xp.sin(roll) + r * xp.cos(roll)) / xp.cos(pitch), xp.sin(pitch) * xp.cos(roll)
        slopes = [
            p + turn * xp.sin(pitch),
            q * xp.cos(roll) - r * xp.sin(roll),
            turn,
            thrust * (xp.cos(yaw) * forward + xp.sin(yaw) * xp.sin(roll)),
            thrust * (xp.sin(yaw) * forward - xp.cos(yaw) * xp.sin(roll)),
            thrust * xp.cos(pitch) * xp.cos(roll) - 9.81,
            forces[..., 1] - 0.8 * q * r,
            forces[..., 2] + 0.8 * p * r,
            forces[..., 3],
        ]
        return joined(state[..., 6:9], xp.stack(slopes, -1))

    def step(self, state, control):
        forces = control @ like(self.mixer, control)
        return state + self.dt * self._slope(state + self.dt / 2 * self._slope(state, forces), forces)

    def margins(self, state):
        xp, walls = namespace(state), like([2, 2, 1], state)
        tilt = xp.cos(state[..., 3:4]) * xp.cos(state[..., 4:5]) - np.cos(1.2)
        return joined(walls - state[..., :3], walls + state[..., :3], tilt, 145 - 180 / np.pi * abs(state[..., 5:6]))
