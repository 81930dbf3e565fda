"""What `NoveltyDQN` does with a map of its env: it tries each step once, returns to rare states, and learns the way."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import safety_sb3 as s3
from safety_sb3_zoo.atlas import Atlas, Move

_MOST_STARTS, _FOLD, _REVIEW = 16, 16, 50
"""It learns the ways from so many starts, folds so many of their steps into a target, and seeks them so often."""
_GAP = 0.1
"""In the networks' units. One step more or less changes a value by less than a network can show."""
_REPEATS = 0.2
"""The share of the returns that go along the way to the goal. If that was luck, they show it."""


def _row(column: Any, *index: Any) -> Any:
    if isinstance(column, dict):
        return {key: _row(part, *index) for key, part in column.items()}
    return th.as_tensor(column[index]).numpy(force=True).copy()


class Guide:
    """For one learner and its envs. It reads each step from the learner's replay buffer."""

    def __init__(self, n_envs: int, n_actions: int) -> None:
        self.atlas, self._ways = Atlas(n_actions), [list[Move]() for _ in range(n_envs)]
        self._states, self._starts, self._n_steps = np.zeros(n_envs, int), dict[int, None](), 0
        self.begins = np.ones(n_envs, bool)
        """Which envs are at one of their own starts."""
        self.arrivals: list[int] = []
        """The hashes of the states that the newest steps arrived in."""
        self.lessons: s3.ReachAvoidReplayBuffer | None = None
        """The steps of the shortest known ways to the goal."""

    def steer(self, keys: list[int], actions: np.ndarray, returns: float, tries: float) -> np.ndarray:
        """The actions to take in the states with these hashes, in place of the learner's.

        A share `returns` of the episodes begins with a known way, and a share `tries` of the other steps is new.
        """
        self._states = states = self.atlas.numbers(keys)
        for i in np.flatnonzero(self.begins).tolist():
            self._ways[i], start = [], int(states[i])
            if len(self._starts) < _MOST_STARTS:
                self._starts[start] = None
            if np.random.random() < returns:
                known = np.random.random() < _REPEATS and self.atlas.way_to_goal(start)
                self._ways[i] = (known or self.atlas.way_to_news(start))[::-1]
        newest = self.atlas.newest(states)
        actions = np.where((newest >= 0) & (np.random.random(len(states)) < tries), newest, actions)
        for i, way in enumerate(self._ways):
            if way and way[-1].state == states[i]:
                actions[i] = way.pop().action
            else:
                way.clear()
        return actions

    def note(self, buffer: Any, mode: s3.Mode) -> None:
        """Map the buffer's newest steps."""
        at = buffer.pos - 1
        g, signals, actions = (_row(column, at) for column in (buffer.rewards, buffer.signals, buffer.actions))
        ends = mode.failed(g) | (_row(buffer.dones, at) & ~_row(buffer.timeouts, at))
        wins = ~mode.failed(g) & (mode.arrived is not None and mode.arrived(**signals))

        def details(i: int) -> tuple[list[Any], dict[str, Any]]:
            columns = buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards
            return [_row(column, at, [i]) for column in columns], _row(signals, [i])

        arrivals = self.atlas.numbers(self.arrivals)
        steps = np.column_stack([self._states * buffer.usable[at], actions.astype(int), arrivals])
        self.atlas.add(steps, ends, wins, details if mode.arrived else lambda _: None)
        self._n_steps += 1
        if self._n_steps % _REVIEW == 0 and (moves := [m for one in self._starts for m in self.atlas.way_to_goal(one)]):
            spaces = buffer.observation_space, buffer.action_space
            self.lessons = s3.ReachAvoidReplayBuffer(
                len(moves), *spaces, buffer.device, n_steps=_FOLD, mode=buffer.mode, **buffer.options
            )
            for move in moves:
                (obs, arrived, action, g), signals = self.atlas.wins.get(move) or self.atlas.moves[move]
                self.lessons.add(obs, arrived, action, g, np.array([move in self.atlas.wins]), **signals)


def with_lessons(usual: ReplayBufferSamples, lessons: ReplayBufferSamples, q: th.Tensor) -> ReplayBufferSamples:
    """A batch, the steps of the ways, and for each the other action that `q` likes best, valued below that step.

    No value is raised by this, so nothing looks safer for it. The gap is from Hester et al. (AAAI 2018).
    """
    highest, rivals = q.scatter(1, lessons.actions.long(), -th.inf).max(1, keepdim=True)
    lowered = lessons._replace(actions=rivals.to(lessons.actions), rewards=highest.minimum(lessons.rewards - _GAP))
    # Shuffled, since the learner may split a batch over several updates.
    order = th.randperm(len(usual.rewards) + 2 * len(lessons.rewards), device=q.device)

    def joined(*columns: Any) -> Any:
        if isinstance(columns[0], dict):
            return {key: joined(*(one[key] for one in columns)) for key in columns[0]}
        return th.cat(columns)[order]

    return ReplayBufferSamples(*map(joined, usual[:5], lessons[:5], lowered[:5]))
