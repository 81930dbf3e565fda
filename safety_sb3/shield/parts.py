"""Several controllers as one, which is as safe as the least safe of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from gymnasium.spaces import flatdim
from torch import nn

from safety_sb3._fingerprint import space_as_data
from safety_sb3.controller import Controller, Learned, Traits, design_fingerprint, name_of
from safety_sb3.networks.ranges import Range
from safety_sb3.questions import controls, disturbances, familiar, values
from safety_sb3.shield.candidates import Candidates, is_large
from safety_sb3.shield.decision import is_finite
from safety_sb3.shield.views import View, as_view, whole_space
from safety_sb3.shield.vouching import idle_action
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.memory import Memory

FAR = 1e6
"""The value of a thing that is not there. Infinity would make its slope NaN."""
_CACHED = 8192
"""A network's layers stay in the processor's cache for so many rows."""


class Uses(NamedTuple):
    """What the parts see of a batch. Their answers have a row for each observation, and a column for each use."""

    models: Sequence[Any]
    seen: list[th.Tensor]
    is_there: list[th.Tensor | None]

    def rows(self, rows: th.Tensor) -> Self:
        """Those of some observations."""
        flags = [None if one is None else one[rows] for one in self.is_there]
        return self._replace(seen=[one[rows] for one in self.seen], is_there=flags)

    def each(self, numbers: Sequence[float]) -> th.Tensor:
        """From a number for each part, one for each use."""
        counts = [int(one.shape[1]) for one in self.seen]
        return th.tensor(np.repeat(numbers, counts), dtype=th.float32, device=self.seen[0].device)

    def ask(self, question: Callable[..., th.Tensor], absent: Any, *given: th.Tensor) -> th.Tensor:
        """Put a question to each use, with its column of what is `given`. For a thing that is not there, `absent`."""
        answers, columns = [], [one.split([seen.shape[1] for seen in self.seen], 1) for one in given]
        for model, seen, is_there, *own in zip(*self, *columns, strict=True):
            rows = [one.flatten(0, 1) for one in (seen, *own)]
            if is_large(seen):
                size = max(_CACHED // math.prod(own[0].shape[2:3] if own else ()), 1)
                answer = th.cat([question(model, *few) for few in zip(*(one.split(size) for one in rows), strict=True)])
            else:
                answer = question(model, *rows)
            answer = answer.reshape(-1, seen.shape[1], *answer.shape[1:])
            if is_there is not None:
                answer = th.where(is_there.reshape(*is_there.shape, *[1] * (answer.ndim - 2)), answer, absent)
            answers.append(answer)
        return th.cat(answers, 1)

    def q(self, actions: th.Tensor, absent: float) -> th.Tensor:
        """Of `(n, uses, m, width)` actions in the unit box. Those that all uses share may have one column."""
        actions = actions.expand(-1, sum(one.shape[1] for one in self.seen), -1, -1)
        return self.ask(lambda model, seen, own: Candidates(model, seen).q(own), absent, actions)


def chosen(options: th.Tensor, index: th.Tensor) -> th.Tensor:
    """Of `(n, m, width)` options, those that `(n, 1)` indices name, as `(n, 1, width)`."""
    return options.gather(1, index[:, :, None].expand(-1, 1, options.shape[2]))


def _estimate(model: Controller, seen: th.Tensor) -> th.Tensor:
    return model.estimates(seen).amin(1) if isinstance(model, Learned) else values(model, seen)


def _fallback(model: Controller, seen: th.Tensor) -> th.Tensor:
    # A view may give what is not finite, and a network may hide that.
    return th.where(is_finite(seen)[:, None], controls(model, seen), th.nan)


class CombinedController(Learned):
    """Its value is that of the use which is nearest to its own threshold, and its players are that use's."""

    shape_remedy = "A combination takes flat rows that end at its highest index, unless it has an observation_space=."

    def __init__(self, models: list[Controller], views: Sequence[Any], thresholds: list[float], given: Any) -> None:
        views = [as_view(view, model, f"part {i}") for i, (view, model) in enumerate(zip(views, models, strict=True))]
        space, actions = whole_space(models, views, given), models[0].action_space
        length = max(0 if model.traits.memory is None else model.traits.memory.length for model in models)
        memory = Memory(space, actions, length) if length else None
        against = models[0].disturbance_space
        against = against if all(model.disturbance_space == against for model in models) else None
        super().__init__(space if memory is None else memory.window_space, actions, disturbance_space=against)
        self.traits = Traits(" and ".join(dict.fromkeys(map(name_of, models))), memory)
        self.models: Any = nn.ModuleList(model.snapshot().to(model.device) for model in models)
        pairs = enumerate(zip(views, models, strict=True))
        self.views: Any = nn.ModuleList(View(view, model, space, memory, f"part {i}") for i, (view, model) in pairs)
        self.given_views, self.thresholds, self.training = views, thresholds, False
        self.offsets = [one - min(thresholds) for one in thresholds]

    def uses(self, obs: th.Tensor) -> Uses:
        """What the parts see."""
        return Uses([*self.models], *map(list, zip(*(view(obs) for view in self.views), strict=True)))

    def _values(self, uses: Uses) -> th.Tensor:
        return uses.ask(_estimate, FAR) - uses.each(self.offsets)

    def control(self, obs: th.Tensor) -> th.Tensor:
        uses = self.uses(obs)
        fallbacks = uses.ask(_fallback, th.tensor(idle_action(self.action_space), device=obs.device))
        action = chosen(fallbacks, self._values(uses).argmin(1, keepdim=True))[:, 0]
        return th.where(is_finite(fallbacks.flatten(1))[:, None], action, th.nan)

    def disturbance(self, obs: th.Tensor) -> th.Tensor:
        uses = self.uses(obs)
        idle = th.tensor(idle_action(self.disturbance_space), device=obs.device)
        return chosen(uses.ask(disturbances, idle), self._values(uses).argmin(1, keepdim=True))[:, 0]

    def estimates(self, obs: th.Tensor) -> th.Tensor:
        return self._values(self.uses(obs)).amin(1, keepdim=True)

    def estimate_q(self, obs: th.Tensor, control: th.Tensor) -> th.Tensor:
        uses, actions = self.uses(obs), ActionUnits(self.action_space, obs.device).to_unit(control)
        return (uses.q(actions[:, None, None], FAR)[:, :, 0] - uses.each(self.offsets)).amin(1)

    def is_familiar(self, obs: th.Tensor) -> th.Tensor:
        return self.uses(obs).ask(lambda model, seen: familiar(model, seen) & is_finite(seen), True).all(1)

    def known_range(self) -> Range:
        """As far as indices tell it."""
        if self.functions:
            return {}
        low, high = th.tensor([[-th.inf], [th.inf]], device=self.device).repeat(1, flatdim(self.observation_space))
        for model, view in zip(self.models, self.views, strict=True):
            for (lows, highs), places in ((one, row) for one in model.known_range().values() for row in view.indices):
                low[places], high[places] = low[places].maximum(lows), high[places].minimum(highs)
        return {"": th.stack([low, high])}

    @property
    def functions(self) -> list[Any]:
        """The views that are functions."""
        return [view.function for view in self.views if view.function]

    @property
    def own_code(self) -> list[Any]:
        """The user's functions among its views and controllers."""
        classes = [type(model) for model in self.models if not isinstance(model, Learned)]
        methods = [getattr(cls, name) for cls in classes for name in ("control", "value", "q")]
        return self.functions + methods

    def shown(self, obs: th.Tensor) -> list[th.Tensor]:
        """What its functions give. A certificate knows them by this."""
        answers = [view(obs) for view in self.views if view.function]
        return [one for seen, is_there in answers for one in (is_there.sum(1), seen)]

    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        views = [None if view.function else view.indices.tolist() for view in self.views]
        return {}, [*(model.fingerprint() for model in self.models), str(views), str(self.thresholds)]

    def design(self) -> list[Any]:
        return [space_as_data(self.observation_space), *map(design_fingerprint, self.models)]

    def is_plain(self) -> bool:
        return not self.own_code and all(model.is_plain() for model in self.models)
