"""The state of a recurrent policy as a `Memory`, so that every tool carries it as it carries a history."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, flat
from safety_sb3.errors import ContractError
from safety_sb3.stepping.memory import Memory


class RecurrentMemory(Memory):
    """A window is a flat observation followed by `width` numbers, which start at 0 and which the policy advances."""

    policy: Any
    """Its `next_state` takes windows, and gives those numbers for the next step."""

    def __init__(self, space: spaces.Space, width: int) -> None:
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise ContractError(
                f"A recurrent policy takes a flat Box, not {space}. Wrap the env in Gymnasium's FlattenObservation."
            )
        self.space, self.length, self.size = space, 0, 1 + width
        self._keys, self._widths = [], (space.shape[0], 0)
        bounds = np.hstack([[space.low, space.high], np.tile([[-np.inf], [np.inf]], width)])
        self.window_space = spaces.Box(*bounds.astype(np.float32))

    def window(self, obs: Obs, state: th.Tensor | None = None) -> Obs:
        rows = flat(obs)
        blank = rows.new_zeros(rows.shape[0], self.size - 1)
        return self.joined(obs, blank if state is None else th.where(state[:, :1] != 0, state[:, 1:], blank))

    @th.no_grad()
    def after(self, window: Any, actions: th.Tensor) -> th.Tensor:
        later = self.policy.next_state(window.to(self.policy.device)).to(window.device)
        # One broken reading must not blind the next steps too, so it is passed over.
        later = th.where(window.isfinite().all(1, keepdim=True), later, self.past(window))
        state = th.cat([th.ones_like(later[:, :1]), later], 1)
        return th.where(state.isfinite().all(1, keepdim=True), state, 0)

    def amended(self, state: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return state

    def narrowed(self, window: Obs) -> Obs:
        return window

    def holds(self, other: Memory) -> bool:
        return other is self
