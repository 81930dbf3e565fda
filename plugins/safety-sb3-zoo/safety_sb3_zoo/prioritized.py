"""Prioritised replay (Schaul et al., ICLR 2016)."""

from typing import Any

import numpy as np
import torch as th

import safety_sb3 as s3

_FLOOR = 1e-3
"""Added to each error, so that every transition is drawn now and then."""


class SumTree:
    """Non-negative numbers, each of which can be set, or drawn in proportion to its size, in logarithmic time."""

    def __init__(self, size: int) -> None:
        self.depth = max(size - 1, 1).bit_length()
        # Node i is the sum of nodes 2i and 2i + 1. Node 1 is the root, and the second half holds the numbers.
        self.nodes = np.zeros(2 << self.depth)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return self.nodes[places + (1 << self.depth)]

    def __setitem__(self, places: np.ndarray, numbers: Any) -> None:
        nodes = places + (1 << self.depth)
        self.nodes[nodes] = numbers
        for _ in range(self.depth):
            nodes = nodes >> 1
            self.nodes[nodes] = self.nodes[2 * nodes] + self.nodes[2 * nodes + 1]

    @property
    def total(self) -> float:
        """The sum of the numbers."""
        return self.nodes[1]

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The places at which the running sum passes these shares of the total."""
        nodes, rest = np.ones(len(shares), np.int64), shares * self.total
        for _ in range(self.depth):
            left = self.nodes[2 * nodes]
            # Rounding must not lead into an empty branch.
            goes_right = (rest >= left) & (self.nodes[2 * nodes + 1] > 0)
            nodes, rest = 2 * nodes + goes_right, rest - left * goes_right
        return nodes - (1 << self.depth)


class PrioritizedReplayBuffer(s3.ReachAvoidReplayBuffer):
    """Draws a transition more often the further the critic was from the mode's target when it was last drawn.

    Pass it as `replay_buffer_class` to any off-policy learner, and its two keywords as `replay_buffer_kwargs`. A new
    transition gets the highest priority so far.

    Args:
        args: Those of `ReachAvoidReplayBuffer`, which the learner passes.
        alpha: A transition's priority is its error to this power. With 0, all are drawn alike.
        beta: Its loss is weighed by its chance, relative to a uniform draw, to the power `-beta`. With 1, the expected
            loss is that of uniform replay. With less, rare outcomes of a random env count for more than they should.
        kwargs: Those of `ReachAvoidReplayBuffer`.
    """

    is_weighted = True

    def __init__(self, *args: Any, alpha: float = 0.6, beta: float = 1.0, **kwargs: Any) -> None:
        if not (0 <= alpha <= 1 and 0 <= beta <= 1):
            raise s3.ContractError(f"alpha={alpha} and beta={beta} are not usable. Pass numbers from 0 to 1.")
        self.alpha, self.beta = alpha, beta
        super().__init__(*args, **kwargs)

    def reset(self) -> None:
        super().reset()
        self.priorities, self._highest, self._n_ranked = SumTree(self.usable.size), 1.0, 0

    def _rank_restored(self) -> None:
        """A run that resumes brings its transitions back without their priorities, so they all start as new ones."""
        if self._n_ranked != self.n_usable:
            self.priorities[np.arange(self.usable.size)] = self._highest * self.usable.ravel()
            self._n_ranked = self.n_usable

    def add(self, *args: Any, **kwargs: Any) -> None:
        self._rank_restored()
        row = self.pos
        super().add(*args, **kwargs)
        self.priorities[row * self.n_envs + np.arange(self.n_envs)] = self._highest * self.usable[row]
        self._n_ranked = self.n_usable

    def draw(self, batch_size: int) -> np.ndarray:
        self._rank_restored()
        # One from each equal slice of the total, which has less variance than independent draws.
        self._drawn = self.priorities.find((np.arange(batch_size) + np.random.random(batch_size)) / batch_size)
        return self._drawn

    def weigh(self, errors: th.Tensor) -> th.Tensor:
        chances = self.priorities[self._drawn] / self.priorities.total
        priorities = (errors.numpy(force=True).astype(float) + _FLOOR) ** self.alpha
        if not np.isfinite(priorities).all():
            raise FloatingPointError("The critic's errors are not finite, so it has diverged. Lower learning_rate.")
        self.priorities[self._drawn] = priorities
        self._highest = max(self._highest, priorities.max())
        return th.as_tensor((self.n_usable * chances) ** -self.beta).to(errors)
