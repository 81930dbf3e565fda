"""What a filter would have done in an episode that ran without it."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from safety_sb3._observations import batch_length, flat, take_rows
from safety_sb3._parameters import joined
from safety_sb3.controller import observed_space
from safety_sb3.questions import as_observations, familiar, named_values
from safety_sb3.shield.decision import FilterState, as_floats, as_given, readable
from safety_sb3.shield.filter import SafetyFilter, step_on_tensors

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
def review(shield: SafetyFilter, obs: Any, actions: Any, **parameters: Any) -> Review:
    """Judge each step of one recorded episode, as if the filter had let all earlier steps pass.

    A model with `history` thus remembers the recorded actions, and a latch stays open.

    Args:
        shield: A filter of any kind. Its own latch and memory are left as they are.
        obs: The episode's observations, as a batch in the order of time.
        actions: The action that was taken at each.
        parameters: The filter's parameters, unless the observations end with them.
    """
    model = (shield := shield.on_trial()).controller
    obs = joined(observed_space(model), obs, parameters)
    batch, memory, space = as_observations(model, obs)[0], model.traits.memory, model.action_space
    taken = th.as_tensor(as_floats(space, as_given(space, actions, batch_length(batch))), device=model.device)
    pieces, held, plan = [], (first := shield.initial_state()).memory, first.plan
    # A plan is carried from each step to the next.
    for start in range(0, len(taken), size := _ROWS if plan is None else 1):
        rows = np.arange(start, min(start + size, len(taken)))
        now = seen = take_rows(batch, rows)
        state = FilterState(plan=plan)
        if memory is not None:
            pasts = []
            for i, row in enumerate(rows):
                pasts.append(held)
                held = memory.after(memory.window(take_rows(now, np.array([i])), held), taken[[row]])
            state = FilterState(memory=th.cat(pasts))
            seen = memory.window(now, state.memory)
        decision, state = step_on_tensors(shield, state, now, taken[rows])
        plan = state.plan
        shield.counts.add(decision)
        clean, is_readable = readable(model.observation_space, seen)
        named = named_values(model, clean) if model.margin_names else taken[rows, :0]
        pieces.append((flat(decision.action), *decision[1:3], familiar(model, clean) & is_readable, named))
    return Review(*(th.cat(column).numpy(force=True) for column in zip(*pieces, strict=True)))
