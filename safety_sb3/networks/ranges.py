"""Where networks know anything: for each Box of an observation, the lowest and the highest of each entry."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3._moments import never_varied
from safety_sb3._observations import Obs, flat, parts
from safety_sb3._torch import widest_float
from safety_sb3.stepping.user_normalizer import fits

Range: TypeAlias = dict[str, th.Tensor]
"""By the observation's keys, two flat rows. A key that it lacks is not limited."""


def _boxes(space: spaces.Space) -> dict[str, spaces.Box]:
    return {key: one for key, one in parts(space).items() if isinstance(one, spaces.Box) and one.dtype != np.uint8}


def around(mean: th.Tensor, var: th.Tensor) -> th.Tensor:
    """Ten deviations to each side, within which networks still tell inputs apart.

    An entry that never varied may be off by 1%, or by 0.001 if it was 0.
    """
    slack = th.where(mean == 0, 1e-3, 0.01 * mean.abs())
    reach = th.where(var > 1e-13 * mean.square(), 10 * var.sqrt(), slack)
    return th.stack([mean - reach, mean + reach]).reshape(2, -1).float()


def of_space(space: spaces.Space, device: th.device) -> Range:
    """Each Box, widened to each side by its own width."""
    bounds = {key: th.tensor(np.array([box.low, box.high], float)).reshape(2, -1) for key, box in _boxes(space).items()}
    return {key: (2 * both - both.flip(0)).float().to(device) for key, both in bounds.items()}


def behind(statistics: Any, space: spaces.Space, inner: Range, device: th.device) -> Range:
    """What a normalising wrapper has measured, narrowed to the range of networks that take what it gives."""
    known = dict(inner)
    for key, one in statistics["moments"].items() if fits(statistics, space) else ():
        moments = one["mean"], one["var"] * ~never_varied(one), np.sqrt(np.add(one["var"], statistics["epsilon"]))
        mean, var, deviation = (th.tensor(np.ravel(row), dtype=widest_float(device), device=device) for row in moments)
        own = (around(mean, var) if one["count"] > 1 else th.tensor([[-th.inf], [th.inf]])).to(device)
        if key in inner:
            narrowed = (mean.float() + inner[key] * deviation.float()).clamp(own[0], own[1])
            own = th.where(var > 0, narrowed, own)
        known[key] = own
    return known


def widened(known: Range, seen: Range) -> Range:
    """The first, and all that lies between it and the second."""
    return known | {
        key: th.stack([th.minimum(known[key][0], seen[key][0]), th.maximum(known[key][1], seen[key][1])])
        for key in known.keys() & seen.keys()
    }


def within(known: Range, obs: Obs) -> Mapping[str, th.Tensor]:
    """For each limited part, which entries of which rows lie within the range."""
    rows = {key: flat(parts(obs)[key]) for key in known}
    return {key: (rows[key] >= low) & (rows[key] <= high) for key, (low, high) in known.items()}


class Extent(nn.Module):
    """The range of all observations so far. Until it has been shown any, it is in no checkpoint and in no hash."""

    bounds: th.Tensor | None

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._widths = {key: spaces.flatdim(box) for key, box in _boxes(space).items()}
        self._waiting: list[th.Tensor] = []
        self.register_buffer("bounds", None)
        self.register_buffer("_place", th.zeros(2, sum(self._widths.values())), persistent=False)
        self.register_state_dict_pre_hook(Extent._merge)
        self.register_load_state_dict_pre_hook(Extent._make_room)

    def update(self, obs: Obs) -> None:
        """Take in a batch of tensors, which must stay as it is."""
        if rows := [flat(parts(obs)[key]) for key in self._widths]:
            self._waiting.append(rows[0] if len(rows) == 1 else th.cat(rows, 1))
            # A merge costs as much for a few rows as for many.
            if len(self._waiting) * len(rows[0]) >= 512:
                self._merge()

    def _merge(self, *_: Any) -> None:
        if self._waiting:
            rows = th.cat(self._waiting).to(self.get_buffer("_place"))
            rows = rows if self.bounds is None else th.cat([rows, self.bounds])
            self.bounds, self._waiting = th.stack([rows.amin(0), rows.amax(0)]), []

    def _make_room(self, state: dict[str, th.Tensor], prefix: str, *_: Any) -> None:
        self.bounds, self._waiting = self.get_buffer("_place").clone() if f"{prefix}bounds" in state else None, []

    def range(self) -> Range:
        """Empty until it has been shown anything."""
        self._merge()
        blocks = () if self.bounds is None else self.bounds.split([*self._widths.values()], 1)
        return dict(zip(self._widths, blocks, strict=False))
