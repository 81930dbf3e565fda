"""What a filter's networks cost on a microcontroller, and the widest ones that keep to a limit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3.errors import ContractError
from safety_sb3.networks.fitted import MOST_OUTPUTS, Fit

_WIDTHS, _TIGHT = (None, 96, 80, 64, 56, 48, 44, 40, 36, 32), (24, 16)
_CODE, _PER_WEIGHT, _PER_UNIT = 20_000, 3.8, 36
"""Upper bounds for the deploy plugin's C on a Cortex-M4F: its bytes besides the weights, and its instructions for
each weight and each unit of a layer. `make test-board` checks them."""


class Size(NamedTuple):
    """Bytes of flash, and instructions a step."""

    flash: float
    instructions: float

    def is_within(self, limit: "Size") -> bool:
        return self.flash <= limit.flash and self.instructions <= limit.instructions


UNLIMITED, _SMALL, _SMALL_ROBOT = Size(math.inf, math.inf), Size(128_000, 1_000_000), 8
"""The second is kept by default where the filter sees at most so many numbers."""


def size_of(fit: Fit) -> Size:
    """At most that of its barrier filter, which costs more than the other rules."""
    space, outputs = fit.player_spaces[0], fit.outcomes.network.last
    n_judged = spaces.flatdim(space) + 8 * isinstance(space, spaces.Box)
    # Once the needless pieces of an unnamed margin are dropped, each of the others gets more outputs.
    later = 0 if fit.margin_names else max(MOST_OUTPUTS - outputs.out_features, 0)
    more = th.tensor([later * (outputs.in_features + fit.features.size + 2), 2 * later])
    in_q = _counts(fit.dynamics, fit.margins, fit.outcomes, fit.correction) + more
    in_actors = _counts(fit.actors)
    n_weights, n_units = (in_actors + n_judged * in_q).tolist()
    stored = int((in_actors + in_q)[0]) + sum(one.numel() for one in fit.buffers())
    return Size(_CODE + 4 * stored, round(_PER_WEIGHT * n_weights + _PER_UNIT * n_units))


def _counts(*networks: nn.Module) -> th.Tensor:
    """Their weights and their units. The C pads each layer to a multiple of four."""
    layers = [one for network in networks for one in network.modules() if isinstance(one, nn.Linear)]
    units = th.tensor([one.out_features + -one.out_features % 4 for one in layers])
    return th.stack([units @ th.tensor([one.in_features + 1 for one in layers]), units.sum()])


def widest_within(limit: Size | None, build: Callable[[int | None], Fit]) -> int | None:
    """The width to build with; None for the usual networks. The default limit gives way before they get too narrow."""
    for width in _WIDTHS + _TIGHT * (limit is not None):
        with th.random.fork_rng(devices=[]):
            size = size_of(fit := build(width))
        if size.is_within(limit or (_SMALL if fit.features.size <= _SMALL_ROBOT else UNLIMITED)):
            return width
    if limit is None:
        return None
    raise ContractError(
        f"The smallest filter for this env takes up to {size.flash:,} bytes and {size.instructions:,} instructions a "
        "step. Raise max_flash and max_instructions to those, or observe fewer numbers."
    )
