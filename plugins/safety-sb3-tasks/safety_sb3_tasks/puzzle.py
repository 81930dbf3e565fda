"""The rules of Klotski, and all of its states, found by exhaustive search."""

from dataclasses import dataclass
from functools import cache

import numpy as np

ROWS, COLUMNS = 5, 4
CELLS = ROWS * COLUMNS
CLASSIC = ("ABBC", "ABBC", "DEEF", "DGHF", "I..J")
SHAPES = ((1, 1), (1, 2), (2, 1), (2, 2))
"""As (height, width). The last is the piece that has to get out."""
EXIT = 3 * COLUMNS + 1
"""Where that piece's top left corner has to go."""
DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""Up, right, down and left. Action `4 * cell + direction` moves the piece whose top left corner is in that cell."""

Board = frozenset[tuple[int, int]]
"""Each piece as its top left cell and its shape, so that pieces of one shape are alike."""


@dataclass(frozen=True)
class Puzzle:
    """Every state that can be reached from the classic start, which is state 0.

    Attributes:
        corners: For each state, shape and cell, whether a piece has its top left corner there. A fifth plane marks
            the empty cells.
        successors: For each state and action, the next state; the same one if the move is not possible.
        depths: For each state, the fewest steps to a solved one.
        distances: For each state, the fewest steps from the classic start.
    """

    corners: np.ndarray
    successors: np.ndarray
    depths: np.ndarray
    distances: np.ndarray


@cache
def _covered(row: int, column: int, shape: int) -> int:
    """A piece's cells as bits; -1, which collides with everything, if it sticks out of the board."""
    height, width = SHAPES[shape]
    if not (0 <= row <= ROWS - height and 0 <= column <= COLUMNS - width):
        return -1
    return sum(1 << (row + i) * COLUMNS + column + j for i in range(height) for j in range(width))


@cache
def _slides(cell: int, shape: int) -> list[tuple[int, int, int]]:
    """For each direction: the action, the corner's new cell, and the cells that must be empty."""
    row, column = divmod(cell, COLUMNS)
    own = _covered(row, column, shape)
    return [
        (4 * cell + i, cell + down * COLUMNS + right, _covered(row + down, column + right, shape) & ~own)
        for i, (down, right) in enumerate(DIRECTIONS)
    ]


def _classic() -> Board:
    letters = np.array([list(row) for row in CLASSIC])
    pieces = [np.argwhere(letters == letter) for letter in np.unique(letters) if letter != "."]
    return frozenset(
        (int(cells[0] @ (COLUMNS, 1)), SHAPES.index(tuple((cells[-1] - cells[0] + 1).tolist()))) for cells in pieces
    )


@cache
def puzzle() -> Puzzle:
    """The table of all states. It takes about a second, once in a process."""
    boards, numbers, moves, empties = [_classic()], {_classic(): 0}, [], []
    for state, board in enumerate(boards):
        taken = sum(_covered(*divmod(cell, COLUMNS), shape) for cell, shape in board)
        empties.append(~taken)
        for cell, shape in board:
            for action, new_cell, needed in _slides(cell, shape):
                if not needed & taken:
                    moved = board - {(cell, shape)} | {(new_cell, shape)}
                    if moved not in numbers:
                        numbers[moved] = len(boards)
                        boards.append(moved)
                    moves.append((state, action, numbers[moved]))
    states = np.arange(len(boards))
    successors, corners = np.tile(states[:, None], 4 * CELLS), np.zeros((len(boards), len(SHAPES) + 1, CELLS), bool)
    origins, actions, arrivals = np.array(moves).T
    successors[origins, actions] = arrivals
    pieces = np.array([list(board) for board in boards])
    corners[states[:, None], pieces[..., 1], pieces[..., 0]] = True
    corners[:, -1] = np.array(empties)[:, None] >> np.arange(CELLS) & 1
    solved = corners[:, len(SHAPES) - 1, EXIT]
    return Puzzle(corners, successors, _steps_to(solved, successors), _steps_to(states == 0, successors))


def _steps_to(chosen: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Breadth first from the chosen states. Every move can be taken back, so successors are predecessors too."""
    depths, frontier = np.where(chosen, 0, -1), np.flatnonzero(chosen)
    while len(frontier):
        depth, neighbours = depths[frontier[0]] + 1, np.unique(successors[frontier])
        frontier = neighbours[depths[neighbours] < 0]
        depths[frontier] = depth
    return depths
