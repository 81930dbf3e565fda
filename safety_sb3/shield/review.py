"""What a filter would have done in an episode that ran without it."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from safety_sb3._observations import batch_length, take_rows, to_device
from safety_sb3.questions import as_tensors, named_values
from safety_sb3.shield.filter import SafetyFilter, readable
from safety_sb3.stepping.memory import newest

_ROWS = 4096


class Review(NamedTuple):
    """A row for each step.

    Attributes:
        actions: What the filter would have returned, as flat rows.
        intervened: Where that is not the action that was taken.
        value: What that action was judged by. NaN where the observation is unfamiliar, or either is unusable.
        is_familiar: Where the observation is finite, and within the range of training.
        margin_values: The model's value for each named margin. Without names it has no columns.
    """

    actions: np.ndarray
    intervened: np.ndarray
    value: np.ndarray
    is_familiar: np.ndarray
    margin_values: np.ndarray


@th.no_grad()
def review(shield: SafetyFilter, obs: Any, actions: Any) -> Review:
    """Judge each step of one recorded episode, as if the filter had let all earlier steps pass.

    A model with `history` thus remembers the recorded actions, and a latch stays open.

    Args:
        shield: A filter of any kind. Its own latch and memory are left as they are.
        obs: The episode's observations, as a batch in the order of time.
        actions: The action that was taken at each.
    """
    model, memory = shield.controller, shield.controller._memory
    batch = to_device(as_tensors(model, obs)[0], model.device)
    taken, pieces, state = shield._rows(actions, batch_length(batch)), [], None
    for start in range(0, len(taken), _ROWS):
        rows = np.arange(start, min(start + _ROWS, len(taken)))
        seen = take_rows(batch, rows)
        if memory is not None:
            pasts, now = [], newest(memory.space, seen)
            for i, row in enumerate(rows):
                window = memory.window(take_rows(now, np.array([i])), state)
                pasts.append(memory.past(window))
                state = memory.after(window, taken[[row]])
            seen = memory.joined(now, th.cat(pasts))
        decision, (clean, is_readable) = shield._step(seen, taken[rows], None), readable(model.observation_space, seen)
        named = named_values(model, clean) if model.margin_names else taken[rows, :0]
        pieces.append((*decision[:3], decision.is_familiar & is_readable, named))
    return Review(*(th.cat(column).numpy(force=True) for column in zip(*pieces, strict=True)))
