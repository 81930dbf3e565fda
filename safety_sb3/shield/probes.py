"""Inputs on which to compare two implementations of a model."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, from_parts, parts, storage_dtype
from safety_sb3.controller import Controller, Learned

_ROWS = 200


def probes(model: Controller, unusable: bool) -> tuple[Obs, th.Tensor]:
    """Observations like those of training, as far as the model knows them, and actions. With `unusable`, some are."""
    rng, known = np.random.default_rng(0), model.known_range()
    # A learned range reaches ten deviations from the mean.
    rows = {key: both.double().numpy(force=True) for key, both in known.items() if isinstance(model, Learned)}
    obs = {key: _draw(space, rows.get(key), rng) for key, space in parts(model.observation_space).items()}
    actions = _draw(model.action_space, None, rng)
    if unusable:
        is_box = isinstance(model.action_space, spaces.Box)
        actions[-1], actions[-2] = (th.nan, th.inf) if is_box else (-1, 2**20)
        for part in obs.values():
            if part.is_floating_point():
                part[-3], part[-4], part[-5] = th.nan, th.inf, -1e6
    return from_parts(obs, model.observation_space), actions


def _draw(space: Any, known: np.ndarray | None, rng: np.random.Generator) -> th.Tensor:
    if isinstance(space, spaces.Box) and space.dtype != np.uint8:
        noise = rng.standard_normal((_ROWS, *space.shape))
        ends = np.full((2, *space.shape), np.inf) if known is None else known.reshape(2, *space.shape)
        ends = np.where(is_known := (np.abs(ends) < 1e30).all(0), ends, 0)
        rows = ends.mean(0) + (ends[1] - ends[0]) / 20 * noise
        if not is_known.all():
            low, high = (np.where(np.abs(bound) < 1e6, bound, np.sign(bound) * 3) for bound in (space.low, space.high))
            rows = np.where(is_known, rows, low + (high - low) * rng.random(noise.shape))
    else:
        space = deepcopy(space)
        space.seed(0)
        rows = np.array([space.sample() for _ in range(_ROWS)])
    return th.as_tensor(rows).to(storage_dtype(space))
