"""The controller that `protect` makes. It is a `Fit` that acts for every player, with no learner behind it."""

from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces

from safety_sb3._fingerprint import space_as_data
from safety_sb3._observations import Obs
from safety_sb3.controller import Learned, Traits
from safety_sb3.errors import ContractError
from safety_sb3.learned import RefinedController
from safety_sb3.networks.fitted import Fit, Products
from safety_sb3.refinement.one_step import MOST_PIECES
from safety_sb3.stepping.ports import Port


def new_fit(port: Port, players: list[spaces.Space], width: int | None) -> Fit:
    """Untrained, for what this port observes."""
    space = port.env.observation_space if port.memory is None else port.memory.window_space
    n_pieces = len(port.margin_names) or min(4 * spaces.flatdim(port.env.observation_space) + 8, MOST_PIECES)
    fit = Fit(space, players, port.margin_names, n_pieces, False, [True] * len(players), width=width)
    renew_dynamics(fit, is_rough=False)
    return fit.to(port.device)


def renew_dynamics(fit: Fit, is_rough: bool) -> None:
    """Give it an untrained network for a step. Contacts take a larger one."""
    n_inputs, n_states = fit.dynamics.linear.shape
    width = 128 if is_rough or n_states > 48 else 64
    # All else is learned inside it, so it is the last to be narrowed.
    width = width if is_rough or fit.width is None else min(width, fit.width // 8 * 12)
    network = Products(n_inputs, n_states, width, 3 if is_rough else 2)
    fit.dynamics.rest = network.to(fit.level.device)  # type: ignore[assignment]


def outgrown(fit: Fit, rows: th.Tensor) -> bool:
    """Whether many of these observations lie where its units hide them: in a constant entry, or far off the scale."""
    features = fit.features
    is_ignored = (features.gain == 0) & ((rows - features.centre).abs() > 1e-3 * (1 + features.centre.abs()))
    return bool((is_ignored | (features.standardize(rows).abs() > 25)).any(1).float().mean() > 0.01)


class _Spaces(Learned):
    """What a refined controller has in place of the one that it was refined from."""

    def control(self, obs: Obs) -> th.Tensor:
        raise ContractError("The fit acts for every player.")

    estimates = control

    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        return {}, []

    def design(self) -> list[Any]:
        return [*map(space_as_data, (self.action_space, self.disturbance_space))]

    def is_plain(self) -> bool:
        return True


def controller_of(fit: Fit, port: Port) -> RefinedController:
    """A frozen copy. Its values are in units of each margin's typical size, so that one threshold suits them all."""
    control, *others = fit.player_spaces
    base = _Spaces(fit.features.space, control, disturbance_space=next(iter(others), None))  # type: ignore[arg-type]
    base.traits = Traits("protect", port.memory)
    (frozen := deepcopy(fit).frozen()).scales.fill_(1)
    return RefinedController(base, frozen)
