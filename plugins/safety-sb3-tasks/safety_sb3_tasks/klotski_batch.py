"""Many Klotski boards at once."""

from typing import Any

import numpy as np
import torch as th

import safety_sb3 as s3
from safety_sb3_tasks.klotski import ACTIONS, OBSERVATIONS
from safety_sb3_tasks.puzzle import puzzle
from safety_sb3_tasks.starts import MovingStarts, Starts


class Klotskis(s3.TensorVecEnv):
    """`Klotski` as a tensor env, whose starts can move outwards from the goal as training goes.

    Args:
        num_envs: The number of boards.
        device: Where the tensors go. The steps are looked up on the CPU.
        max_episode_steps: The time limit.
        max_depth: The greatest depth of a start; by default any.
        curriculum: Whether starts begin next to the goal, and move outwards whenever half of the episodes from the
            outermost ones solve the puzzle or come half the time limit nearer. The depth is logged as `env/frontier`.
        detour: If given, the curriculum's starts beyond 30 steps lie on a way from the classic start to a solution
            that is at most this many steps longer than the best. Fewer states then need to be learned.
        classic: Whether every episode begins at the classic start, in place of all that.
    """

    def __init__(
        self,
        num_envs: int,
        device: Any,
        max_episode_steps: int,
        max_depth: int | None = None,
        curriculum: bool = False,
        detour: int | None = None,
        classic: bool = False,
    ) -> None:
        super().__init__(num_envs, OBSERVATIONS, ACTIONS, device)
        if classic and (curriculum or max_depth is not None):
            raise s3.ContractError("classic=True fixes the start. Leave curriculum and max_depth out.")
        self.puzzle, self.max_episode_steps, self._is_classic = puzzle(), max_episode_steps, classic
        self._starts = MovingStarts(max_depth, max_episode_steps, detour) if curriculum else Starts(max_depth)
        self._observations = self._tensor(self.puzzle.corners.reshape(len(self.puzzle.depths), -1)).float()
        self.state, self._first, self._age = np.zeros((3, num_envs), np.int64)
        self.seed()

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.device)

    def seed(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)

    def reset(self) -> th.Tensor:
        return self.reset_where(th.ones(self.num_envs, dtype=th.bool))

    def reset_where(self, envs: th.Tensor) -> th.Tensor:
        rows = np.flatnonzero(envs.cpu().numpy())
        self.state[rows] = self._first[rows] = 0 if self._is_classic else self._starts.draw(self._rng, len(rows))
        self._age[rows] = 0
        return self._observations[self._tensor(self.state)]

    def place(self, states: Any, envs: th.Tensor) -> th.Tensor:
        """Put some boards into other states, and observe all.

        Args:
            states: A number for each board, as in the attribute `state`.
            envs: A flag for each board that is to take its number.
        """
        self.state = np.where(envs.cpu().numpy(), th.as_tensor(states).cpu().numpy(), self.state)
        return self._observations[self._tensor(self.state)]

    def step_tensor(self, actions: th.Tensor) -> tuple[Any, ...]:
        self.state = self.puzzle.successors[self.state, actions.cpu().numpy().ravel()]
        self._age += 1
        solved = self.puzzle.depths[self.state] == 0
        dones = solved | (self._age >= self.max_episode_steps)
        if isinstance(self._starts, MovingStarts):
            self._starts.report(self._first[dones], self.state[dones])
        self.final_obs = self._observations[self._tensor(self.state)]
        ended, l = self._tensor(dones), self._tensor(np.where(solved, 1, -1)).float()
        return self.reset_where(ended), th.ones_like(l), ended, self._tensor(dones & ~solved), l

    def action_masks(self) -> th.Tensor:
        """For each board and action, whether it moves a piece."""
        return self._tensor(self.puzzle.successors[self.state] != self.state[:, None])

    def metrics(self) -> dict[str, Any]:
        return {"frontier": self._starts.frontier} if isinstance(self._starts, MovingStarts) else {}
