"""Replay for a model with `history`. It stores each step once, and puts the windows together as it samples."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import Array, upload
from safety_sb3._observations import Obs
from safety_sb3.buffers_replay import ReachAvoidReplayBuffer, ReplayChains
from safety_sb3.errors import ContractError
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.memory import Memory, newest


class HistoryReplayBuffer(ReachAvoidReplayBuffer):
    """It takes and gives windows of `memory`, and its columns hold plain observations."""

    _ALSO_STORED = ("_ages",)

    def __init__(
        self, size: int, _windows: spaces.Space, *args: Any, memory: Memory, on_device: bool, **kwargs: Any
    ) -> None:
        self.memory, self.on_device = memory, on_device
        super().__init__(size, memory.space, *args, **kwargs)
        if self.buffer_size <= memory.length + 1:
            raise ContractError(
                f"buffer_size={size} keeps {self.buffer_size} steps of each env, too few for history={memory.length}. "
                f"Pass {(memory.length + 2) * self.n_envs} or more."
            )

    def reset(self) -> None:
        super().reset()
        # How many of the rows before each belong to its episode, up to the memory's length.
        self._ages = np.zeros((self.buffer_size, self.n_envs), np.int16)

    def add(self, obs: Obs, next_obs: Obs, action: Array, *args: Any, **kwargs: Any) -> None:
        row, length, space = self.pos, self.memory.length, self.memory.space
        self._ages[row] = np.minimum(self._ages[row - 1] + 1, length) * self._running
        super().add(newest(space, obs), newest(space, next_obs), action, *args, **kwargs)
        if self.full:
            # The oldest rows have just lost a part of their past.
            oldest = (row + 1 + np.arange(length)) % self.buffer_size
            self.n_usable -= int(self.usable[oldest].sum())
            self.usable[oldest] = False

    def _chains(self, chain: np.ndarray) -> ReplayChains:
        batch = super()._chains(chain)
        return batch._replace(
            observations=self.memory.joined(batch.observations, self._past(chain[:, 0], 1)),
            next_observations=self.memory.joined(batch.next_observations, self._past(chain[:, -1], 0)),
        )

    def _past(self, steps: np.ndarray, nearest: int) -> th.Tensor:
        """The remembered steps, of which the newest lies `nearest` rows before `steps`."""
        memory, ages = self.memory, self._ages.ravel()[steps, None]
        lags = np.arange(memory.length)[::-1] + nearest
        index = self._index(((steps[:, None] - self.n_envs * np.minimum(lags, ages)) % self._ages.size).ravel())
        seen = memory.rows(self._gather(self.observations, index))
        done = memory.encoded(ActionUnits(self.action_space, self.device).from_unit(self._gather(self.actions, index)))
        is_before_start = upload((lags > ages).reshape(-1, 1), self.device)
        done = th.where(is_before_start, memory.idle(self.device), done)
        return th.cat([seen.reshape(len(steps), -1), done.reshape(len(steps), -1)], 1)
