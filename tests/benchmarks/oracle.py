"""The grid oracle beside closed forms, and beside hj_reachability."""

import time

import numpy as np

import safety_sb3 as s3
from tests.benchmarks.problems import Problem
from tests.benchmarks.table import Table


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def level_set_method(grid, seconds):
    import hj_reachability as hj

    box = hj.sets.Box(grid.low, grid.high)
    lattice = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, grid.shape, periodic_dims=2)
    settings = hj.SolverSettings.with_accuracy(
        "very_high", hamiltonian_postprocessor=hj.solver.backwards_reachable_tube
    )
    margins = np.linalg.norm(lattice.states[..., :2], axis=-1) - 5
    return np.ravel(hj.step(settings, hj.systems.Air3d(), lattice, 0.0, margins, -seconds, progress_bar=False))


def air3d(nodes, seed):
    grid = s3.Grid([-6, -10, 0], [20, 10, 2 * np.pi], [int(n) for n in nodes.split(" × ")], periodic=[2])
    system = s3.envs.Air3D()
    solution, ours = timed(Problem(system, 0, grid, 28).solve)
    reference, theirs = timed(lambda: level_set_method(grid, 28 * system.dt))
    unfailed = system.g(grid.nodes) >= 0
    return {
        "signs agree %": (100 * np.mean(((solution.values.ravel() >= 0) == (reference >= 0))[unfailed]), ".2f"),
        "CPU seconds, solve_grid": (ours, ".1f"),
        "hj_reachability": (theirs, ".1f"),
    }


def cart(push, seed):
    system = s3.envs.DoubleIntegrator(disturbance=push)
    solution, seconds = timed(Problem(system, 0, s3.Grid([-1.1, -2.3], [1.1, 2.3], (221, 185)), 100).solve)
    comparison = s3.compare(solution, system.true_value, system.start(np.random.default_rng(seed).random((50_000, 2))))
    return {"signs agree %": (100 * comparison.agreement, ".2f"), "CPU seconds": (seconds, ".1f")}


TABLES = {
    "closed-form": Table(cart, [{"push": 0.0}, {"push": 0.5}], (0,)),
    "hj-reachability": Table(air3d, [{"nodes": "79 × 61 × 60"}], (0,)),
}
