"""The truth for small problems, by value iteration on a grid."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from tqdm.auto import tqdm

from safety_sb3 import backups
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.verify.comparison import Comparison, compare
from safety_sb3.verify.grid import Grid, interpolation

Margin = Callable[[np.ndarray], np.ndarray]
_MOST_SWEEPS = 10_000


class _Move(NamedTuple):
    """Where one pair of inputs takes a batch of states."""

    weights: Any
    g: np.ndarray
    signals: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Problem:
    grid: Grid
    dynamics: Callable[..., np.ndarray]
    g: Margin
    signals: Mapping[str, Margin]
    controls: np.ndarray
    disturbances: np.ndarray | None
    mode: Mode
    gamma: float

    def moves(self, states: np.ndarray, control: np.ndarray) -> list[_Move]:
        """One for each disturbance. `control` is one row, or one for each state."""
        n, moves = len(states), []
        replies: Any = [[]] if self.disturbances is None else self.disturbances[:, None]
        for others in replies:
            inputs = [np.broadcast_to(row, (n, row.shape[-1])).copy() for row in (control, *others)]
            after = _checked("dynamics", self.dynamics(states.copy(), *inputs), states.shape)
            g, *signals = (
                _checked(name, margin(after), (n,)).astype(np.float32)
                for name, margin in (("g", self.g), *self.signals.items())
            )
            moves.append(_Move(interpolation(self.grid, after), g, dict(zip(self.signals, signals, strict=True))))
        return moves

    def worst(self, moves: list[_Move], values: np.ndarray | None, has_horizon: bool) -> np.ndarray:
        """One sweep's worth of a control against its worst reply."""
        worths = [self.worth(move, values) for move in moves]
        if values is None and not has_horizon and self.mode.arrived is not None:
            # With a goal and no horizon, the iteration starts from below: optimism would stay for ever.
            worths += [self.mode.target(move.g, np.float32(-1e30), True, self.gamma, move.signals) for move in moves]
        return np.min(worths, axis=0)

    def worth(self, move: _Move, values: np.ndarray | None) -> np.ndarray:
        """The backup of a move; with no values, its terminal one."""
        if values is None:
            return self.mode.target(move.g, move.g, False, self.gamma, move.signals)
        worth = self.mode.target(move.g, move.weights @ values, True, self.gamma, move.signals)
        # Backing up through a failure keeps the value smooth at the boundary, where interpolation needs that.
        # Only if the failure would be forgiven does it end the backup.
        forgiven = self.mode.failed(move.g) & (worth >= 0)
        return np.where(forgiven, self.worth(move, None), worth) if forgiven.any() else worth


def _checked(name: str, result: Any, shape: tuple[int, ...]) -> np.ndarray:
    result = np.asarray(result, float)
    if result.shape != shape or not np.isfinite(result).all():
        fault = f"the shape {result.shape}" if result.shape != shape else "numbers that are not finite"
        raise ContractError(f"{name} returned {fault}. Return finite numbers of shape {shape}.")
    return result


class GridSolution:
    """What `solve_grid` found. Its methods take one state or a batch, and look one step ahead onto the grid.

    Args:
        problem: What `solve_grid` made of its arguments.
        horizon: As in `solve_grid`.
        tolerance: Likewise.
        progress_bar: Likewise.

    Attributes:
        grid: The grid.
        values: The value at each node, in the grid's shape.
        sweeps: The number of backups made.
        converged: Whether what they left to change is within the tolerance. Without a horizon it always is.
    """

    def __init__(self, problem: _Problem, horizon: int | None, tolerance: float, progress_bar: bool) -> None:
        self.grid, self._problem, self.converged = problem.grid, problem, False
        nodes = self.grid.nodes
        moves = [problem.moves(nodes, control) for control in problem.controls]
        # The sweeps for which each node was valued as a loss.
        self._steps_to_win = np.zeros(self.grid.size, np.float32)
        values: Any = None
        change, limit = np.inf, int(horizon or _MOST_SWEEPS)
        with tqdm(range(1, limit + 1), "sweeps", horizon or np.inf, disable=not progress_bar) as sweeps:
            for self.sweeps in sweeps:
                # Queries back up once more, so they start from the values before the last sweep.
                self._ahead = ahead = values
                values = np.max([problem.worst(row, ahead, bool(horizon)) for row in moves], axis=0)
                self._steps_to_win += ~problem.mode.certifies(values)
                before, change = change, np.inf if ahead is None else float(np.abs(values - ahead).max())
                sweeps.set_postfix(change=change, refresh=False)
                # A small change that does not shrink is a slow drift. It is taken to last 100 more sweeps.
                lasts = min(before / (before - change), 100) if change < before < np.inf else 100
                self.converged = bool(change * lasts <= tolerance * np.abs(values).max())
                if self.converged and (horizon is None or change == 0):
                    break
        if horizon is None and not self.converged:
            raise ContractError(
                f"After {limit:,} sweeps, values still change by {change:.2g}, so states that fail later would count "
                "as safe. Pass a horizon, a lower gamma, or dynamics with a longer time step."
            )
        self.values: np.ndarray = values.reshape(self.grid.shape)

    def _ask(self, states: Any, answer: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        states, dim = np.asarray(states, float), len(self.grid.shape)
        if states.shape[-1:] != (dim,) or not np.isfinite(states).all():
            raise ContractError(
                f"Pass finite states with {dim} numbers on the last axis, not the shape {states.shape}."
            )
        result = answer(states.reshape(-1, dim))
        return result.reshape(states.shape[:-1] + result.shape[1:])

    def _worths(self, states: np.ndarray, control: np.ndarray) -> np.ndarray:
        return np.array([self._problem.worth(move, self._ahead) for move in self._problem.moves(states, control)])

    def _guaranteed(self, states: np.ndarray) -> np.ndarray:
        return np.array([self._worths(states, control).min(axis=0) for control in self._problem.controls])

    def _steps_after(self, move: _Move) -> np.ndarray:
        arrived: Any = self._problem.mode.arrived
        return np.where(arrived(**move.signals), 0, 1 + move.weights @ self._steps_to_win)

    def value(self, states: Any) -> np.ndarray:
        """The optimal value. Like a learned one, it leaves out the state's own margins.

        Outside the grid it is NaN, unless it is a loss.

        Args:
            states: States on the last axis.
        """
        grid = self.grid

        def best(rows: np.ndarray) -> np.ndarray:
            is_outside = np.abs(rows - rows.clip(grid.low, grid.high)) > 1e-6 * (grid.high - grid.low)
            found = self._guaranteed(rows).max(axis=0)
            return np.where(np.delete(is_outside, grid.periodic, 1).any(1) & (found >= 0), np.nan, found)

        return self._ask(states, best)

    def control(self, states: Any) -> np.ndarray:
        """The best of the listed controls; of equally good ones, the first.

        With a target, waiting is often as good as going. So of the controls that keep at least half of a winning
        value, it gives the one that arrives soonest.

        Args:
            states: States on the last axis.
        """
        problem = self._problem

        def best(rows: np.ndarray) -> np.ndarray:
            worths = self._guaranteed(rows)
            if problem.mode.arrived is not None:
                moves = [problem.moves(rows, control) for control in problem.controls]
                steps = np.array([np.max([self._steps_after(move) for move in row], axis=0) for row in moves])
                steps = np.where(worths > worths.max(axis=0) / 2, steps, np.inf)
                worths = np.where(steps <= steps.min(axis=0) + 1e-3, worths, -np.inf)
            return problem.controls[worths.argmax(axis=0)]

        return self._ask(states, best)

    def disturbance(self, states: Any, control: Any = None) -> np.ndarray:
        """The worst of the listed disturbances.

        Args:
            states: States on the last axis.
            control: The control that it answers, for each state; by default the best one.
        """
        if (options := self._problem.disturbances) is None:
            raise ContractError("This problem has one player. Pass disturbances= to solve_grid.")
        controls = np.reshape(
            self.control(states) if control is None else control, (-1, self._problem.controls.shape[1])
        )
        return self._ask(states, lambda rows: options[self._worths(rows, controls).argmin(axis=0)])

    def compare(self, model: Any, states: Any = None, observe: Callable[[np.ndarray], Any] | None = None) -> Comparison:
        """Set a learned value beside this one.

        Args:
            model: A learner, or a function from a batch of observations to values.
            states: A batch; by default the nodes that have not failed, or 50,000 drawn from them.
            observe: From a batch of states to the model's observations; by default they are the same.
        """
        if states is None:
            nodes = self.grid.nodes
            alive = nodes[~self._problem.mode.failed(self._problem.g(nodes))]
            states = np.random.default_rng(0).permutation(alive)[:50_000]
        return compare(model, self.value, states, observe)


def solve_grid(
    grid: Grid,
    dynamics: Callable[..., np.ndarray],
    g: Margin,
    controls: Any,
    *,
    disturbances: Any = None,
    l: Margin | None = None,
    mode: str | Mode | None = None,
    signals: Mapping[str, Margin] | None = None,
    gamma: float = 1.0,
    horizon: int | None = None,
    tolerance: float = 1e-4,
    max_bytes: int = 2**31,
    progress_bar: bool = False,
) -> GridSolution:
    """Iterate a mode's backup on a grid. With two players, the disturbance sees the control before it moves.

    The result is exact but for the grid and the lists of inputs: refine both until the answer stops changing. A
    failure keeps a value negative, but does not end the backup, so doomed states are valued lower than by a learner.

    Args:
        grid: Where values are kept.
        dynamics: `dynamics(states, controls)`, or `dynamics(states, controls, disturbances)`, gives the states one
            step later. Each is a NumPy array with a row for each state.
        g: From a batch of states to their safety margins; in the Cumulative mode, their rewards.
        controls: Those to choose from: a list of numbers or of rows, a `Discrete`, or a `Box`, which stands for every
            combination of its entries' lowest, middle and highest values.
        disturbances: The same for a second player.
        l: From a batch of states to their target margins.
        mode: A mode or its name; by default reach-avoid if `l` is given, and otherwise safety.
        signals: A function of the states for each further signal of a plugin's mode.
        gamma: The discount. 1 gives the true set.
        horizon: The steps to look ahead; by default as many as it takes to converge. A problem that has not converged
            after 10,000 is refused.
        tolerance: The change that may be left to come, going by the last two sweeps, as a share of the largest value.
        max_bytes: A problem that would take more memory is refused; 2 GiB by default.
        progress_bar: Whether to show the sweeps.
    """
    require_counts(horizon=horizon)
    chosen = get_mode(mode or (backups.AVOID if l is None else backups.REACH_AVOID))
    offered = {**({} if l is None else {"l_x": l}), **(signals or {})}
    for name in set(chosen.signals) - set(offered):
        raise ContractError(f"The {chosen.name} mode needs {name}. Pass it as {'l=' if name == 'l_x' else 'signals='}.")
    if not 0 <= gamma <= 1 or (gamma == 1 and horizon is None and not chosen.is_margin):
        raise ContractError(f"With gamma={gamma} the values have no limit. Pass 0 <= gamma < 1, or 1 and a horizon.")
    used = {name: offered[name] for name in chosen.signals}
    others = None if disturbances is None else _choices("disturbances", disturbances)
    problem = _Problem(grid, dynamics, g, used, _choices("controls", controls), others, chosen, gamma)
    _require_room(problem, max_bytes)
    return GridSolution(problem, horizon, tolerance, progress_bar)


def _choices(name: str, given: Any) -> np.ndarray:
    if isinstance(given, spaces.Box):
        ends = zip(given.low.ravel().tolist(), given.high.ravel().tolist(), strict=True)
        given = list(itertools.product(*[((low + high) / 2, low, high) for low, high in ends]))
    rows = np.asarray(given.start + np.arange(given.n) if isinstance(given, spaces.Discrete) else given)
    if rows.dtype.kind not in "iuf" or rows.ndim not in (1, 2) or not rows.size or not np.isfinite(rows).all():
        raise ContractError(f"{name} must be a list of finite numbers or rows, a Discrete or a bounded Box.")
    return rows.reshape(len(rows), -1)


def _require_room(problem: _Problem, max_bytes: int) -> None:
    grid, dim = problem.grid, len(problem.grid.shape)
    n_moves = len(problem.controls) * (1 if problem.disturbances is None else len(problem.disturbances))
    # A weight and an index for each corner of each move, and room to build one more.
    needed = grid.size * ((n_moves + 2) * (8 * 2**dim + 12 + 4 * len(problem.signals)) + 32 * dim)
    if needed > max_bytes:
        raise ContractError(
            f"{grid.size:,} nodes with {n_moves} moves each need about {needed / 2**30:,.2f} GiB of memory, and the "
            f"limit is {max_bytes / 2**30:,.2f} GiB. Use {(max_bytes / needed) ** (1 / dim):.0%} as many nodes on each "
            "axis, list fewer inputs, or raise max_bytes."
        )
