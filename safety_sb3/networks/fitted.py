"""The networks that `refine` fits, and that a refined model answers through."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn
from torch.nn import functional as F

from safety_sb3._observations import Obs, each_row, flat, from_parts, map_parts, parts
from safety_sb3.networks.ranges import Extent, Range, around, widened
from safety_sb3.stepping.actions import ActionUnits

_FARTHEST = 30.0
"""Inputs are clipped at this many deviations, so that nothing overflows."""
MOST_OUTPUTS = 96
"""Of the value, unless that leaves a margin fewer than two."""


def as_rows(space: spaces.Space, batch: Obs) -> th.Tensor:
    """Members of a space as flat rows of floats, with categories one-hot."""
    rows = [
        flat(part if isinstance(own, spaces.Box) else preprocess_obs(part, own))  # type: ignore[arg-type]
        for own, part in ((own, parts(batch)[key]) for key, own in parts(space).items())
    ]
    return th.cat(rows, 1) if len(rows) > 1 else rows[0]


def _members(space: Any, rows: th.Tensor) -> th.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist()
        rows = th.stack([block.argmax(1) for block in rows.split(counts, 1)], 1)
    return rows.reshape(-1, *space.shape)


class Features(nn.Module):
    """From observations to standardised flat rows, which the other networks here call states."""

    centre: th.Tensor
    gain: th.Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.space, self.size, self.seen = space, spaces.flatdim(space), Extent(space)
        self.register_buffer("centre", th.zeros(self.size))
        self.register_buffer("gain", th.ones(self.size))

    def measure(self, rows: th.Tensor) -> None:
        """Take the statistics from rows as `as_rows` gives them."""
        variance, mean = th.var_mean(rows.double(), 0, correction=0)
        self.centre.copy_(mean)
        # An entry that never varied is ignored. The test is relative, so that it holds in any unit.
        self.gain.copy_(th.where(variance > 1e-13 * mean.square(), variance.rsqrt(), 0))

    def standardize(self, rows: th.Tensor) -> th.Tensor:
        """States from rows as `as_rows` gives them."""
        return ((rows - self.centre) * self.gain).clamp(-_FARTHEST, _FARTHEST)

    def range(self) -> Range:
        """What the statistics allow, and all that was `seen`."""
        known, end, var = {}, 0, th.where(self.gain > 0, self.gain**-2, 0)
        for key, space in parts(self.space).items():
            own = slice(end, end := end + spaces.flatdim(space))
            if isinstance(space, spaces.Box):
                known[key] = around(self.centre[own], var[own])
        return widened(known, self.seen.range())

    def observations(self, states: th.Tensor) -> Obs:
        """The inverse of `forward`."""
        return self.from_rows(self.centre + th.where(self.gain > 0, states / self.gain, 0))

    def from_rows(self, rows: th.Tensor) -> Obs:
        """The inverse of `as_rows`."""
        own = parts(self.space)
        blocks = dict(zip(own, rows.split([spaces.flatdim(part) for part in own.values()], 1), strict=True))
        return map_parts(_members, self.space, from_parts(blocks, self.space))

    def forward(self, obs: Obs) -> th.Tensor:
        return self.standardize(as_rows(self.space, obs))


class Network(nn.Module):
    """A residual SiLU network beside a linear map. It starts near the constant `start`."""

    def __init__(
        self, inputs: int, outputs: int, width: int, depth: int, start: float = 0.0, widest: int | None = None
    ) -> None:
        super().__init__()
        width = min(width, widest or width)
        self.first = nn.Linear(inputs, width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.last, self.skip = nn.Linear(width, outputs), nn.Linear(inputs, outputs, bias=False)
        with th.no_grad():
            self.last.weight.mul_(0.1)
            self.last.bias.fill_(start)
            self.skip.weight.zero_()

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        hidden = F.silu(self.first(inputs))
        for layer in self.hidden:
            hidden = hidden + F.silu(layer(hidden))
        if inputs.ndim == 2:
            # An exported graph has one node less for this.
            return th.addmm(self.last(hidden), inputs, self.skip.weight.T)
        return self.last(hidden) + self.skip(inputs)


class Products(nn.Module):
    """A network whose output is a gain on a linear map, and an offset.

    Mechanics is full of such products. A plain network makes no headway on a thrust times a rotation.
    """

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.network, self.factor = Network(inputs, 2 * outputs, width, depth), nn.Linear(inputs, outputs, bias=False)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        offset, gain = self.network(inputs).chunk(2, -1)
        return th.addcmul(offset, gain, self.factor(inputs))


class Actor(nn.Module):
    """From states to actions in [-1, 1]. It clips where a tanh would squash, so that it reaches the bounds."""

    def __init__(self, n_states: int, n_actions: int, widest: int | None) -> None:
        super().__init__()
        self.unclipped = Network(n_states, n_actions, 64 if n_states <= 48 else 128, 3, widest=widest)

    def forward(self, states: th.Tensor) -> th.Tensor:
        return self.unclipped(states).clamp(-1, 1)

    def advantages(self, slopes: th.Tensor) -> th.Tensor:
        """From an outcome's slopes at the actions, those along which `unclipped` should move."""
        return slopes


class Chooser(Actor):
    """For categories: it scores each, and puts out the best as `as_rows` would.

    Its gradient is that of a soft choice. With none, a gradient along an episode would miss that the actor corrects
    itself, and on an unstable system would show only the fastest way to fall.
    """

    def __init__(self, n_states: int, space: Any, widest: int | None) -> None:
        super().__init__(n_states, spaces.flatdim(space), widest)
        self._counts = np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist()
        self._is_binary = isinstance(space, spaces.MultiBinary)

    def forward(self, states: th.Tensor) -> th.Tensor:
        scores = self.unclipped(states)
        blocks = () if self._is_binary else scores.split(self._counts, 1)
        marks = [one.argmax(1, True) == th.arange(one.shape[1], device=one.device) for one in blocks]
        chosen = (th.cat(marks, 1) if blocks else scores > 0).float()
        if not (states.requires_grad and scores.requires_grad):
            return chosen
        soft = th.cat([one.softmax(1) for one in blocks], 1) if blocks else scores.sigmoid()
        return chosen + (soft - soft.detach())

    def advantages(self, slopes: th.Tensor) -> th.Tensor:
        blocks = slopes.split(self._counts, -1) if not self._is_binary else ()
        return th.cat([one - one.mean(-1, keepdim=True) for one in blocks], -1) if blocks else slopes


class NextState(nn.Module):
    """The next state: a linear prediction, and a network for what that leaves, in units of its size."""

    linear: th.Tensor
    spread: th.Tensor

    def __init__(self, n_states: int, n_actions: int, widest: int | None) -> None:
        super().__init__()
        self.rest = Network(n_states + n_actions, n_states, 64 if n_states <= 48 else 128, 2, widest=widest)
        self.register_buffer("linear", th.zeros(n_states + n_actions, n_states))
        self.register_buffer("spread", th.ones(n_states))

    def forward(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        inputs = th.cat([states, actions], -1)
        return th.addcmul(th.addmm(states, inputs, self.linear), self.rest(inputs), self.spread)


class Margins(nn.Module):
    """The margins of a step, from where it arrives and its action.

    The columns are the env's named margins. Without names they are `n_pieces` smooth pieces whose minimum is `g`. With
    a target, `l` follows in one more column.
    """

    def __init__(self, n_states: int, n_actions: int, n_pieces: int, has_target: bool, widest: int | None) -> None:
        super().__init__()
        self.n_pieces = n_pieces
        self.network = Network(n_states + n_actions, n_pieces + has_target, 32, 2, 1.0, widest)

    def forward(self, arrivals: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self.network(th.cat([arrivals, actions], -1))


class Outcomes(nn.Module):
    """For each column of margins, the lowest that it will be. With a target, the last is the best `l` to come.

    Each is the minimum of several outputs. The true value is a minimum of smooth pieces, and one smooth output would
    round off its creases on the unsafe side.
    """

    def __init__(self, n_states: int, n_columns: int, widest: int | None) -> None:
        super().__init__()
        self.n_each = min(max(MOST_OUTPUTS // n_columns, 2), 12)
        width = 64 if n_states <= 4 else 96 if n_states <= 24 else 128
        self.network = Network(n_states, self.n_each * n_columns, width, 4 if n_states <= 4 else 5, 0.5, widest)

    def forward(self, states: th.Tensor) -> th.Tensor:
        return self.network(states).unflatten(1, (self.n_each, -1)).amin(1)


class Fit(nn.Module):
    """All that `refine` adds to a controller. It answers in the env's units.

    The networks measure each margin in units of its entry of `scales`. If it `runs_on`, a failure after the target is
    reached still loses, as it does for a filter. With a `risk`, the outcomes are that quantile. No hidden
    layer is wider than `width`. Behind a normalising wrapper, it takes what that gives unless it is `in_env_units`.
    """

    scales: th.Tensor
    level: th.Tensor
    """What is subtracted from every outcome, so that few of the states that are called safe fail."""

    def __init__(
        self,
        observation_space: spaces.Space,
        player_spaces: Sequence[spaces.Space],
        margin_names: Sequence[str],
        n_pieces: int,
        has_target: bool,
        replaces: Sequence[bool],
        runs_on: bool = False,
        risk: float | None = None,
        width: int | None = None,
        in_env_units: bool = False,
    ) -> None:
        super().__init__()
        self.in_env_units = bool(in_env_units)
        self.player_spaces, self.margin_names, self.has_target = list(player_spaces), tuple(margin_names), has_target
        self.runs_on, self.risk = runs_on, None if risk is None else float(risk)
        self.width, self.features = None if width is None else int(width), Features(observation_space)
        sizes, n_states = [spaces.flatdim(space) for space in player_spaces], self.features.size
        # The players that it acts for, by their index. The learner's own actors play the others.
        self.actors = nn.ModuleDict()
        for i, space in ((i, space) for i, space in enumerate(player_spaces) if replaces[i]):
            is_box = isinstance(space, spaces.Box)
            self.actors[str(i)] = Actor(n_states, sizes[i], width) if is_box else Chooser(n_states, space, width)
        self.dynamics = NextState(n_states, sum(sizes), width)
        self.register_buffer("scales", th.ones(n_pieces + has_target))
        self.register_buffer("level", th.zeros(()))
        self._build_columns(n_pieces)
        self._units: list[ActionUnits] = []

    def _build_columns(self, n_pieces: int) -> None:
        n_states, n_actions = self.features.size, sum(map(spaces.flatdim, self.player_spaces))
        self.margins = Margins(n_states, n_actions, n_pieces, self.has_target, self.width)
        self.outcomes = Outcomes(n_states, n_pieces + self.has_target, self.width)
        self.correction = Network(n_states + n_actions, n_pieces + self.has_target, 64, 2, widest=self.width)

    @th.no_grad()
    def keep_pieces(self, pieces: list[int], unit: float) -> None:
        """Drop the other pieces of an unnamed margin, and measure these in `unit`s. Outcomes start afresh."""
        columns, state = [*pieces, *[-1] * self.has_target], self.margins.state_dict()
        self._build_columns(len(pieces))
        for name in ("network.last.weight", "network.last.bias", "network.skip.weight"):
            state[name] = state[name][columns]
            state[name][: len(pieces)] /= unit
        self.margins.load_state_dict(state)
        self.scales = self.scales[columns]
        self.scales[: len(pieces)] *= unit
        self.to(self.level.device)

    @property
    def design(self) -> dict[str, Any]:
        """The constructor's arguments besides the spaces, as plain data."""
        return {
            "margin_names": list(self.margin_names),
            "n_pieces": self.margins.n_pieces,
            "has_target": self.has_target,
            "runs_on": self.runs_on,
            **{name: value for name, value in (("risk", self.risk), ("width", self.width)) if value is not None},
            **({"in_env_units": True} if self.in_env_units else {}),
            "replaces": [self.acts_for(i) for i in range(len(self.player_spaces))],
        }

    def frozen(self) -> Self:
        """Itself, once it is fitted."""
        self.zero_grad()
        return self.requires_grad_(False).eval()

    def units(self, player: int) -> ActionUnits:
        """The units of a player's action, on the device that the networks are on now."""
        if not self._units or self._units[0].device != self.level.device:
            self._units = [ActionUnits(space, self.level.device) for space in self.player_spaces]
        return self._units[player]

    def acts_for(self, player: int) -> bool:
        """Whether it has an actor of its own for a player: 0 is the control, and 1 the disturbance."""
        return str(player) in self.actors

    def act(self, player: int, obs: Obs) -> th.Tensor:
        """That actor's actions."""
        units, rows = self.units(player), self.actors[str(player)](self.features(obs))
        return units.clip(units.from_unit(rows)) if units.is_box else flat(_members(units.space, rows))

    def encode(self, actions: Sequence[th.Tensor]) -> th.Tensor:
        """The players' flat actions as the networks take them: in [-1, 1], or one-hot."""
        rows = [as_rows(self.player_spaces[i], self.units(i).to_unit(own)) for i, own in enumerate(actions)]
        return th.cat(rows, 1)

    def backup(self, margins: th.Tensor, outcomes: th.Tensor) -> th.Tensor:
        """The outcomes before a step, from its margins and the outcomes after it."""
        if not self.has_target:
            return th.minimum(margins, outcomes)
        lowest = th.minimum(margins, outcomes)
        if not self.runs_on:
            lowest = th.where(margins[:, -1:] >= 0, margins, lowest)
        return th.cat([lowest[:, :-1], th.maximum(lifted(margins[:, -1:]), outcomes[:, -1:])], 1)

    def predicted(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The outcomes of taking encoded actions first, by way of the predicted next states."""
        arrivals = self.dynamics(states, actions).clamp(-_FARTHEST, _FARTHEST)
        return self.backup(self.margins(arrivals, actions), self.outcomes(arrivals) - self.level)

    def q(self, obs: Obs, actions: Sequence[th.Tensor]) -> th.Tensor:
        """The value of the players' taking these actions first, of shape `(n,)`."""
        return self._q(self.features(obs), self.encode(actions))

    def _q(self, states: th.Tensor, encoded: th.Tensor) -> th.Tensor:
        outcomes = self.predicted(states, encoded) + self.correction(th.cat([states, encoded], -1))
        return (outcomes * self.scales).amin(1)

    def q_at(self, obs: Obs, disturbance: th.Tensor | None) -> Callable[[th.Tensor], th.Tensor]:
        """`q` as a function of `(n, k, width)` controls in the unit box, which reads the observations only once."""
        states = self.features(obs)
        others = [] if disturbance is None else [self.units(1).to_unit(disturbance)]

        def q(controls: th.Tensor) -> th.Tensor:
            k, own = controls.shape[1], as_rows(self.player_spaces[0], controls.flatten(0, 1))
            encoded = th.cat([own, *(each_row(one, k) for one in others)], 1) if others else own
            return self._q(each_row(states, k), encoded).reshape(-1, k)

        return q

    def margin_values(self, obs: Obs) -> th.Tensor:
        """A column for each named margin, or one without names. The value is the lowest of a row."""
        values = (self.outcomes(self.features(obs)) - self.level) * self.scales
        if not self.margin_names:
            return values.amin(1, keepdim=True)
        return th.minimum(values[:, :-1], values[:, -1:]) if self.has_target else values


def lifted(target_margin: th.Tensor) -> th.Tensor:
    """A scaled `l`, raised to a floor inside the target.

    An episode that stops at the target's edge is worth barely more than 0, and a small error would call it lost.
    """
    return th.where(target_margin >= 0, target_margin.clamp(min=0.1), target_margin)
