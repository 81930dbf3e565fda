"""From observations to the rows that the kernels take."""

from collections.abc import Callable
from typing import Any

import numpy as np

from safety_sb3._observations import Obs
from safety_sb3.kernels.elementary import clamp
from safety_sb3.kernels.jit import kernel
from safety_sb3.updates.compiled.network import as_rows
from safety_sb3.updates.mlp import feature_reader, is_flat


def row_reader(network: Any, policy: Any, width: int) -> Callable[[Obs], np.ndarray]:
    """As `feature_reader`, for rows of `width` features. It follows the statistics while they stay where they are."""
    features, normalizer = feature_reader(network, policy), getattr(policy, "obs_normalizer", None)
    if normalizer is None or not is_flat(network.observation_space):
        return lambda obs: as_rows(rows := features(obs), len(rows), width)
    own = normalizer.standardizers[0]
    statistics = [as_rows(one[None], 1, width) for one in (own.centre, own.gain, own.lowest, own.highest)]

    def read(obs: Obs) -> np.ndarray:
        rows = as_rows(obs, obs.shape[0], width)
        if own.passes_through:
            return rows
        _standardize(rows, *statistics, result := np.empty_like(rows))
        return result

    return read


@kernel
def _standardize(
    rows: np.ndarray, centre: np.ndarray, gain: np.ndarray, low: np.ndarray, high: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            out[i, j] = clamp((rows[i, j] - centre[0, j]) * gain[0, j], low[0, j], high[0, j])
