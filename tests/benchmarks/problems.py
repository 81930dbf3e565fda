"""Problems whose truth is known, and the grading of a learner against it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

import safety_sb3 as s3
from safety_sb3._arrays import like, minimum, namespace
from safety_sb3.envs import Air3D, DoubleIntegrator, Dubins
from safety_sb3.envs.system import System
from tests.benchmarks.store import once

STARTS = 4000


@dataclass(frozen=True)
class Pendulum(System):
    """Upright, with too little torque to lift it from more than 0.41 rad. It must stay within 1 rad."""

    disturbance: float = 0.0
    state_dim = obs_dim = control_bound = 2

    def start(self, uniform):
        return (2 * uniform - 1) * like([1, 4], uniform)

    def step(self, state, control, push=0.0):
        speed = state[..., 1] + 0.02 * (15 * namespace(state).sin(state[..., 0]) + 3 * (control + push))
        return namespace(state).stack([state[..., 0] + 0.02 * speed, speed], -1)

    def g(self, state):
        return 1 - abs(state[..., 0])


@dataclass(frozen=True)
class Parking(DoubleIntegrator):
    """The cart must come nearly to rest in a bay beside one wall."""

    def l(self, state):  # noqa: E743
        return minimum(0.15 - abs(state[..., 0] - 0.7), 0.3 - abs(state[..., 1]))


@dataclass(frozen=True)
class FiveCarts(System):
    """Five carts with a control each, none of which may hit a wall. Each observed number mixes all ten states."""

    disturbance: float = 0.0
    state_dim = obs_dim = 10
    control_bound, _bounds, cart = 1, (1,) * 5, DoubleIntegrator()
    mixing = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]

    def _carts(self, state):
        return state.reshape(*state.shape[:-1], 5, 2)

    def start(self, uniform):
        return (2 * uniform - 1) * like([0.9, 1.0] * 5, uniform)

    def step(self, state, *controls):
        return self.cart.step(self._carts(state), namespace(state).stack(controls, -1)).reshape(state.shape)

    def g(self, state):
        return namespace(state).amin(self.cart.g(self._carts(state)), -1)

    def observe(self, state):
        return state @ like(self.mixing, state)

    def true_value(self, state):
        return self.cart.true_value(self._carts(state)).min(-1)


@dataclass
class Problem:
    """Without a grid, the system's closed form is the truth."""

    system: System
    time_limit: int
    grid: s3.Grid | None = None
    horizon: int | None = None

    @property
    def prefix(self):
        return "Safety" if self.system.l(np.zeros(self.system.state_dim)) is None else "ReachAvoid"

    def env(self, n, discrete=False):
        return self.system.as_tensor_env(n, "cpu", self.time_limit, discrete)

    @cached_property
    def solution(self):
        return once(self.solve, "truth", self.system)

    def _step(self, states, *inputs):
        return self.system.step(states, *(column[:, 0] for column in inputs))

    def solve(self):
        system = self.system
        return s3.solve_grid(
            self.grid,
            self._step,
            system.g,
            np.array([-1, 0, 1]) * system.control_bound,
            disturbances=np.array([-1, 0, 1]) * system.disturbance if system.disturbance else None,
            l=system.l if self.prefix == "ReachAvoid" else None,
            horizon=self.horizon,
        )

    @cached_property
    def starts(self):
        """Starts outside any target, and which of them can win."""
        states = self.system.start(np.random.default_rng(0).random((3 * STARTS, self.system.state_dim)))
        states = (states[self.system.l(states) < 0] if self.prefix == "ReachAvoid" else states)[:STARTS]
        return states, (self.system.true_value if self.grid is None else self.solution.value)(states) >= 0

    def worst_disturbance(self, states):
        if self.grid is None:
            return self.system.disturbance * np.sign(states[:, 1:])
        return self.solution.disturbance(states)

    def claims(self, model):
        return model.learning_mode.certifies(model.value(self.system.observe(self.starts[0])))

    def wrong_sign(self, model):
        return 100 * np.mean(self.claims(model) != self.starts[1])

    def wins(self, model, states):
        """From which states the controller wins within twice the time limit, against the optimal disturbance."""
        system, alive = self.system, np.ones(len(states), bool)
        arrived = alive & (self.prefix == "Safety")
        for _ in range(2 * self.time_limit):
            action = model.predict(system.observe(states), deterministic=True)[0]
            if (discrete := action.ndim == 1) and system.disturbance:
                action = np.column_stack([action, 1 + np.sign(self.worst_disturbance(states))])
            elif system.disturbance:
                action = np.hstack([action, self.worst_disturbance(states)])
            states = np.where(alive[:, None], system.step(states, *system.inputs(action, discrete)), states)
            alive &= system.g(states) >= 0
            if self.prefix == "ReachAvoid":
                arrived |= alive & (system.l(states) >= 0)
        return alive if self.prefix == "Safety" else arrived

    def grade(self, model):
        (states, truth), claims = self.starts, self.claims(model)
        with torch.no_grad():
            won = self.wins(model, states)
        return {
            "wrong sign %": (self.wrong_sign(model), ".1f"),
            "false safe %": (100 * np.sum(claims & ~won) / max(claims.sum(), 1), ".1f"),
            "control %": (100 * won[truth].mean(), ".1f"),
        }


def dubins(unit):
    grid = s3.Grid([-1.05 * unit, -1.05 * unit, -np.pi], [1.05 * unit, 1.05 * unit, np.pi], (85, 85, 96), [2])
    return Problem(Dubins(0.5 * unit, arena_radius=unit, target_radius=0.5 * unit), 200, grid, 200)


PROBLEMS = {
    "cart": Problem(DoubleIntegrator(), 200),
    "cart, pushed": Problem(DoubleIntegrator(disturbance=0.5), 200),
    "Air3D": Problem(Air3D(), 50, s3.Grid([-21, -21, -np.pi], [21, 21, np.pi], (101, 101, 48), [2]), 40),
    "pendulum": Problem(Pendulum(), 100, s3.Grid([-1.1, -6], [1.1, 6], 401), 150),
    "pendulum, pushed": Problem(Pendulum(0.5), 100, s3.Grid([-1.1, -6], [1.1, 6], 401), 150),
    "five carts": Problem(FiveCarts(), 100),
    "Dubins": dubins(1),
    "parking": Problem(Parking(), 200, s3.Grid([-1.1, -2.4], [1.1, 2.4], (441, 193)), 200),
    "parking, pushed": Problem(Parking(disturbance=0.3), 200, s3.Grid([-1.1, -2.4], [1.1, 2.4], (441, 193)), 200),
    "cart × 1,000": Problem(DoubleIntegrator(1000, 1000), 200),
    "Dubins × 1,000": dubins(1000),
}
