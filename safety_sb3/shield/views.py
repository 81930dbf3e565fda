"""How each part of a combination gets its observations out of the whole one."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import AnyWidth, from_user, to_numpy
from safety_sb3._parameters import Ranges, extended, parameters_of, split
from safety_sb3.controller import Controller, observed_space
from safety_sb3.errors import ContractError
from safety_sb3.stepping.memory import Memory


def plain_width(space: Any) -> int:
    """The entries of a flat observation that are no parameters."""
    return space.shape[0] - len(parameters_of(space))


def as_view(view: Any, model: Controller, name: str) -> Any:
    """None or a function as it is, and indices as an array with a row for each use."""
    if view is None or callable(view):
        return view
    width = plain_width(observed_space(model))
    try:
        indices = from_user(view if not isinstance(view, tuple) else [*view])
    except ValueError as error:
        raise ContractError(f"The rows of {name}'s view differ in length. Give each {width} indices.") from error
    if indices.dtype.kind not in "iu" or (indices < 0).any():
        raise ContractError(f"The view of {name} is {view!r:.60}. Pass None, a function, or whole numbers from 0 up.")
    if indices.ndim not in (1, 2) or indices.shape[-1] != width or not indices.size:
        raise ContractError(
            f"The view of {name} has the shape {indices.shape}, but that filter observes {width} entries. Pass the "
            f"shape ({width},) for one use, or (k, {width}) for k."
        )
    return indices.reshape(-1, width).astype(np.int64)


def whole_space(models: list[Controller], views: list[Any], given: Any) -> spaces.Box:
    """What a combination observes: the space that was `given`, or else just what the views read."""
    own, ranges = [observed_space(model) for model in models], Ranges()
    for name, (low, high) in (item for space in own for item in parameters_of(space).items()):
        ranges[name] = max(low, ranges.get(name, (low,))[0]), min(high, ranges.get(name, (high,))[-1])
    if given is not None and not (isinstance(given, spaces.Box) and len(given.shape) == 1):
        raise ContractError(f"observation_space={given} is no flat Box. Apply Gymnasium's FlattenObservation.")
    drawn = ranges if given is None else parameters_of(given) or ranges
    for name, (low, high) in ranges.items():
        if not (name in drawn and low <= drawn[name][0] <= drawn[name][1] <= high):
            raise ContractError(
                f"The parts share the parameter {name} from {low} to {high}, and the combination would have "
                f"{drawn.get(name)}. Give it a range that lies within that of every part."
            )
    widths = {plain_width(space) for space, view in zip(own, views, strict=True) if view is None}
    widths |= set() if given is None else {plain_width(given)}
    needed = max((int(view.max()) + 1 for view in views if isinstance(view, np.ndarray)), default=0)
    if len(widths) > 1 or needed > min(widths, default=needed):
        raise ContractError(
            f"The whole observation would have {' and '.join(map(str, sorted(widths)))} entries, and the indices need "
            f"{needed}. A part whose view is None must observe all of it: give that part indices."
        )
    if not widths and any(map(callable, views)):
        if needed or drawn:
            raise ContractError("A function does not tell how long the observation is. Pass observation_space= too.")
        return AnyWidth()
    plain = spaces.Box(-np.inf, np.inf, (min(widths, default=needed),))
    return extended(plain, drawn) if drawn else plain


class View(th.nn.Module):
    """From a batch of a combination's inputs to a part's, of shape `(n, k, width)`, and which of those are there."""

    indices: th.Tensor

    def __init__(self, view: Any, model: Controller, space: Any, memory: Memory | None, name: str) -> None:
        super().__init__()
        own, self._space, self._name = observed_space(model), space, name
        self.function, self._width, self._names = view if callable(view) else None, plain_width(own), parameters_of(own)
        if self.function is not None:
            if memory is not None:
                raise ContractError("A part has a history, and a function may reorder its things. Use index views.")
            return
        rows = np.arange(self._width)[None] if view is None else view
        places = split(space, np.arange(width := space.shape[0]))[1]
        blocks = [rows := np.hstack([rows, np.tile([places[key] for key in self._names], (len(rows), 1))])]
        if memory is not None and (short := model.traits.memory) is not None:
            # A window holds the observation, the earlier ones and then the controls, the oldest of each first.
            blocks += [rows + width * (memory.length - age) for age in reversed(range(short.length))]
            controls = np.arange(width + memory.size - 1)[-short.length * memory.layout[1][1] :]
            blocks.append(np.tile(controls, (len(rows), 1)))
        self.register_buffer("indices", th.tensor(np.hstack(blocks), dtype=th.int64, device=model.device))

    def forward(self, obs: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
        if self.function is None:
            return obs.index_select(1, self.indices.flatten()).unflatten(1, self.indices.shape), None
        plain, given = split(self._space, obs)
        seen, is_there = (th.tensor(one, device=obs.device) for one in self._called(to_numpy(plain)))
        columns = [given[name][:, None, None].expand(-1, seen.shape[1], 1) for name in self._names]
        return th.cat([th.where(is_there[:, :, None], seen, 0), *columns], 2), is_there

    def _called(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answer = self.function(obs)  # type: ignore[misc]
        seen, *flags = map(from_user, answer if isinstance(answer, tuple) else (answer,))
        is_there = flags[0] if flags else np.ones(seen.shape[:-1], bool)
        if seen.ndim not in (2, 3) or (len(seen), seen.shape[-1]) != (n := len(obs), self._width):
            raise ContractError(
                f"For {len(obs)} observations, the view of {self._name} gave the shape {seen.shape}. Return "
                f"({len(obs)}, {self._width}) for one use, or ({len(obs)}, k, {self._width}) for k."
            )
        if len(flags) > 1 or is_there.dtype != bool or is_there.shape != seen.shape[:-1]:
            raise ContractError(f"The view of {self._name} may add only bools of the shape {seen.shape[:-1]}.")
        if not seen.size:
            return np.zeros((n, 1, self._width), np.float32), np.zeros((n, 1), bool)
        return seen.reshape(n, -1, self._width).astype(np.float32), is_there.reshape(n, -1)
