"""Columns of a buffer, as NumPy arrays or as tensors. Torch views of both share one implementation."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from safety_sb3._arrays import Array, upload
from safety_sb3._observations import Obs, map_parts, storage_dtype
from safety_sb3.storage.returns import MARGINS


class Storage:
    """Mixed into SB3's buffers. A column has the shape `(buffer_size, n_envs, ...)`."""

    buffer_size: int
    n_envs: int
    action_dim: int
    device: th.device
    observation_space: spaces.Space
    action_space: spaces.Space

    _n_margins = 0
    on_device = False
    """Whether the columns are tensors on `device`, and not NumPy arrays."""

    @property
    def n_margins(self) -> int:
        """The number of named margins that it keeps, or 0."""
        # Pickled buffers hold it under this name.
        return self._n_margins

    def _column(self, shape: tuple[int, ...] = (), dtype: th.dtype = th.float32) -> Array:
        shape = (self.buffer_size, self.n_envs, *shape)
        if self.on_device and self.device.type != "cpu":
            return th.zeros(shape, dtype=dtype, device=self.device)
        # NumPy's zeros take memory only once they are written to.
        column = np.zeros(shape, th.empty(0, dtype=dtype).numpy().dtype)
        return th.from_numpy(column) if self.on_device else column

    def _observation_column(self) -> Obs:
        def column(space: Any) -> Array:
            return self._column(get_obs_shape(space), storage_dtype(space))  # type: ignore[arg-type]

        return map_parts(column, self.observation_space)

    def _action_column(self) -> Array:
        dtype = th.float32 if isinstance(self.action_space, spaces.Box) else storage_dtype(self.action_space)
        return self._column((self.action_dim,), dtype)

    def _signal_columns(self, names: tuple[str, ...]) -> dict[str, Array]:
        named = {MARGINS: self._column((self._n_margins,))} if self._n_margins else {}
        return {name: self._column() for name in names} | named

    def _gather(self, column: Obs, index: th.Tensor) -> Obs:
        """The entries at `index = row * n_envs + env`, as tensors on `device`."""

        def gather(part: Array) -> th.Tensor:
            if index.is_cpu and (isinstance(part, np.ndarray) or part.is_cpu):
                array = part if isinstance(part, np.ndarray) else part.numpy()
                return upload(array.reshape(-1, *array.shape[2:]).take(index.numpy(), 0), self.device)
            # A buffer from a file keeps its columns where they were saved, which need not be `device`.
            rows = th.as_tensor(part).flatten(0, 1)
            there = index.to(rows.device)
            return (rows.index_select(0, there) if index.ndim == 1 else rows[there]).to(self.device)

        return map_parts(gather, column)

    def _index(self, index: np.ndarray) -> th.Tensor:
        return upload(index, self.device) if self.on_device else th.as_tensor(index)


def write(column: Obs, row: int, values: Obs) -> None:
    """Copy one step of all envs, given as arrays or tensors, into a row."""

    if isinstance(column, dict):
        for key, part in column.items():
            write(part, row, values[key])
    elif isinstance(column, np.ndarray) or column.is_cpu:
        # NumPy's indexing costs a fraction of torch's.
        array = column if isinstance(column, np.ndarray) else column.numpy()
        values = values.numpy(force=True) if isinstance(values, th.Tensor) else np.asarray(values)
        array[row] = values.reshape(array.shape[1:])
    else:
        column[row] = upload(values, column.device).detach().reshape(column.shape[1:])
