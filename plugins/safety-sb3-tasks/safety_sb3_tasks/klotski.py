"""Klotski as a Gymnasium env."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

import safety_sb3 as s3
from safety_sb3_tasks.puzzle import CELLS, COLUMNS, EXIT, ROWS, SHAPES, puzzle
from safety_sb3_tasks.starts import Starts, checked_depth

OBSERVATIONS = gym.spaces.Box(0, 1, ((len(SHAPES) + 1) * CELLS,))
ACTIONS = gym.spaces.Discrete(4 * CELLS)
_COLOURS = np.array([[253, 174, 97], [26, 152, 80], [33, 102, 172], [215, 25, 28]], np.uint8)
_PIXELS, _GAP = 64, 3


class Klotski(gym.Env):
    """The 4 × 5 sliding puzzle. The large piece must reach the bottom centre, which ends the episode.

    The observation has five planes of 20 cells, row by row: the top left corners of the small, the wide, the tall and
    the large pieces, and the empty cells. Action `4 * cell + direction` slides the piece whose top left corner is in
    that cell by one cell up, right, down or left. A move that `action_masks` rules out changes nothing. Nothing can
    fail, so `g` is 1; `l` is 1 once it is solved and -1 before.

    `reset(options={"start": "classic"})` gives the classic start, and `options={"start": 20}` or `{"depth": 20}` a
    random one that is exactly 20 steps from a solution. `info["depth"]` is that distance.

    Args:
        max_depth: Without options, starts are drawn evenly from the unsolved states up to this depth; by default all.
        render_mode: `"rgb_array"` or None.
        classic: Whether the start without options is the classic one.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]

    def __init__(self, max_depth: int | None = None, render_mode: str | None = None, classic: bool = False) -> None:
        if classic and max_depth is not None:
            raise s3.ContractError("classic=True fixes the start. Leave max_depth out.")
        self._is_classic = classic
        self.puzzle, self._starts, self.render_mode = puzzle(), Starts(max_depth), render_mode
        self.observation_space = gym.spaces.Box(0, 1, OBSERVATIONS.shape)
        self.action_space = gym.spaces.Discrete(int(ACTIONS.n))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if not options:
            self.state = 0 if self._is_classic else int(self._starts.draw(self.np_random, 1)[0])
        elif len(options) > 1 or not options.keys() <= {"start", "depth"}:
            raise s3.ContractError(f"reset got options={options}. Pass 'start' as 'classic', or 'depth' as a number.")
        elif options.get("start") == "classic":
            self.state = 0
        else:
            depth = checked_depth(*next(iter(options.items())))
            self.state = int(self._starts.between(self.np_random, depth, depth, 1)[0])
        return self._observation(), self._info()

    def place(self, state: Any) -> np.ndarray:
        """Put the board into a state, and observe it.

        Args:
            state: A number, as in the attribute `state`.
        """
        self.state = int(state)
        return self._observation()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action := np.asarray(action).squeeze()):
            raise s3.ContractError(f"{action} is no action. Pass a whole number from 0 to {4 * CELLS - 1}.")
        self.state = int(self.puzzle.successors[self.state, action])
        info = self._info()
        return self._observation(), 1.0, info["depth"] == 0, False, info

    def action_masks(self) -> np.ndarray:
        """For each action, whether it moves a piece."""
        return self.puzzle.successors[self.state] != self.state

    def render(self) -> Any:
        picture = np.full((ROWS * _PIXELS + 2 * _GAP, COLUMNS * _PIXELS, 3), 255, np.uint8)
        picture[-2 * _GAP :, EXIT % COLUMNS * _PIXELS : (EXIT % COLUMNS + 2) * _PIXELS] = _COLOURS[-1]
        for shape, cell in np.argwhere(self.puzzle.corners[self.state, :-1]):
            top, left = _PIXELS * np.array(divmod(cell, COLUMNS))
            height, width = _PIXELS * np.array(SHAPES[shape])
            picture[top + _GAP : top + height - _GAP, left + _GAP : left + width - _GAP] = _COLOURS[shape]
        return picture

    def _observation(self) -> np.ndarray:
        return self.puzzle.corners[self.state].ravel().astype(np.float32)

    def _info(self) -> dict[str, Any]:
        depth = int(self.puzzle.depths[self.state])
        return {"l_x": -1.0 if depth else 1.0, "depth": depth}
