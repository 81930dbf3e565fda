"""Steps that were recorded before `protect` was called."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import take_rows
from safety_sb3.errors import ContractError
from safety_sb3.networks.fitted import Features, as_rows
from safety_sb3.stepping.actions import members
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.memory import Memory
from safety_sb3.transitions import TransitionBatch, Transitions

_SLACK = 0.01
"""The share of an action's range by which a recorded one may lie outside it."""


def logged_steps(log: Any, env: BatchedEnv) -> TransitionBatch:
    """The steps of a log, checked against the env's spaces. They have no margins, and episodes numbered below 0."""
    store = log.transitions() if callable(getattr(log, "transitions", None)) else log
    if not isinstance(store, Transitions):
        raise ContractError(
            f"log is a {type(log).__name__}. Pass Transitions, or what safety_sb3_logs.read_log gives for a file."
        )
    batch = TransitionBatch(*(column.cpu() for column in store.batch()))
    batch, space = batch.take(~batch.lost), env.action_space
    obs, actions, arrivals = (column.float() for column in batch[:3])
    widths = spaces.flatdim(env.observation_space), int(np.prod(space.shape or ()))
    if (obs.shape[1], actions.shape[1]) != widths:
        raise ContractError(
            f"The log has {obs.shape[1]} columns of observations and {actions.shape[1]} of actions, and the env has "
            f"{widths[0]} and {widths[1]}. Give the log the env's columns, in the env's order."
        )
    if not (len(obs) and th.cat([obs, actions, arrivals], 1).isfinite().all()):
        raise ContractError("The log has no steps, or numbers that are not finite. Delete those rows.")
    if isinstance(space, spaces.Box):
        low, high = (th.as_tensor(bound).float().ravel() for bound in (space.low, space.high))
        inside = actions.clamp(low, high)
        actions = th.where((inside - actions).abs() <= _SLACK * (high - low), inside, actions)
    if not (is_member := members(space, actions)).all():
        raise ContractError(
            f"The log has the action {actions[~is_member][0].tolist()}, outside {space}. Check its units."
        )
    episode, none = -1 - batch.episode.unique(return_inverse=True)[1], obs[:, :0]
    return TransitionBatch(obs, actions, arrivals, none, none, batch.ends, batch.lost, episode)


def with_history(batch: TransitionBatch, memory: Memory) -> TransitionBatch:
    """The steps that follow a whole history, as windows. A recording may begin in the middle of a motion."""
    batch, length = batch.take(batch.episode.argsort(stable=True)), memory.length
    goes_on = (batch.episode[1:] == batch.episode[:-1]) & (batch.obs[1:] == batch.next_obs[:-1]).all(1)
    breaks = th.cat([th.zeros(1), (~goes_on).cumsum(0)])
    rows = length + np.flatnonzero(breaks[length:] == breaks[:-length])
    if not len(rows):
        raise ContractError(f"The filter needs a history, and no episode of the log has over {length} steps in a row.")
    obs, arrivals = map(Features(memory.space).observations, (batch.obs, batch.next_obs))
    state = None
    for age in range(-length, 1):
        window = memory.window(take_rows(obs, rows + age), state)
        state = memory.after(window, batch.action[rows + age])
    windows = window, memory.window(take_rows(arrivals, rows), state)
    before, after = (as_rows(memory.window_space, one) for one in windows)
    return batch.take(rows)._replace(obs=before, next_obs=after)
