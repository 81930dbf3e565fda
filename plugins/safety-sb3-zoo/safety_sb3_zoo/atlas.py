"""A map of a deterministic env with few actions, by which to return to a state with nothing but `step`.

The idea is Go-Explore's (Ecoffet et al., Nature 2021): first return, then explore.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

_MOST_STEPS, _MOST_MOVES = 2**24, 2**18
"""Pairs of a state and an action, and those that change the state. Further states are left off the map."""
_UNTRIED, _ENDS, _WINS = -1, -2, -3
_STALE = 1500
"""The ways are sought anew after a step of all envs for each so many states, which keeps the cost of a step level."""


class Move(NamedTuple):
    """A step of a way."""

    state: int
    action: int


class Atlas:
    """States go by their numbers. Number 0 stands for all that are off the map, and no way leads through it.

    Attributes:
        is_true: False once the same step has had two outcomes.
        wins: For each step that met the goal, what was given with it.
        moves: The same for the others that changed the state.
    """

    def __init__(self, n_actions: int) -> None:
        self._numbers: dict[int, int] = {}
        self._next = np.full((1024, n_actions), _UNTRIED, np.int32)
        self._next[0], self._age, self.is_true = _ENDS, 0, True
        self._survey()
        self.wins: dict[Move, Any] = {}
        self.moves: dict[Move, Any] = {}

    def numbers(self, keys: list[int]) -> np.ndarray:
        """Of the states with these hashes. New ones are put on the map while there is room."""
        if (len(self._numbers) + len(keys) + 1) * self._next.shape[1] > _MOST_STEPS or len(self.moves) > _MOST_MOVES:
            return np.array([self._numbers.get(key, 0) for key in keys])
        found = np.array([self._numbers.setdefault(key, len(self._numbers) + 1) for key in keys])
        while len(self._next) <= len(self._numbers):
            self._next = np.vstack([self._next, np.full_like(self._next, _UNTRIED)])
        return found

    def add(self, steps: np.ndarray, ends: np.ndarray, wins: np.ndarray, details: Any) -> None:
        """Note steps, as rows of a state, an action and the next state. `details(i)` is what to keep of row `i`."""
        states, actions, arrivals = steps.T
        outcomes, known = np.where(wins, _WINS, np.where(ends, _ENDS, arrivals)), self._next[states, actions]
        self.is_true &= not ((known != _UNTRIED) & (known != outcomes) & (states > 0)).any()
        for i in np.flatnonzero(known == _UNTRIED):
            self._next[move := Move(int(states[i]), int(actions[i]))] = outcomes[i]
            if wins[i] or outcomes[i] not in (_ENDS, states[i]):
                (self.wins if wins[i] else self.moves)[move] = details(i)
        self._age += 1
        if self._age > len(self._numbers) / _STALE:
            self._survey()

    def _survey(self) -> None:
        table = self._next[: (n := len(self._numbers) + 1)]
        states, actions = ((table > 0) & (table != np.arange(n)[:, None])).nonzero()
        self._graph = csr_array((np.ones(len(states)), (states, table[states, actions])), (n, n))
        self._novelty, self._age, self._searched = (table == _UNTRIED).mean(1), 0, dict[int, Any]()
        self._onward = np.full(n, -1)
        if len(open_states := np.flatnonzero(self._novelty)):
            self._onward = csgraph.dijkstra(self._graph.T, True, open_states, True, True, min_only=True)[1]

    def newest(self, states: np.ndarray) -> np.ndarray:
        """For each state, an action that has not been tried there, or else one that leads towards such; or -1."""
        table, onward = self._next[states], self._onward[np.where(states < len(self._onward), states, 0), None]
        lots = (table == _UNTRIED) * (2 + np.random.random(table.shape)) + ((table == onward) & (onward > 0))
        return np.where(lots.any(1), lots.argmax(1), -1)

    def way_to_news(self, start: int) -> list[Move]:
        """To a state that is drawn by how little has been tried there. The way is empty if all has been."""
        reached, parents = self._search(start)
        weights = self._novelty[reached] ** 4
        return self._way(parents, np.random.choice(reached, p=weights / weights.sum())) if weights.any() else []

    def way_to_goal(self, start: int) -> list[Move]:
        """The shortest that is known; empty if none is."""
        if not self.wins:
            return []
        (reached, parents), last = self._search(start), {move.state: move for move in self.wins}
        near = reached[np.isin(reached, list(last))]
        return [*self._way(parents, near[0]), last[near[0]]] if len(near) else []

    def _search(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """The states in reach, the nearest first, and the one before each."""
        if start >= len(self._novelty):
            self._survey()
        if start not in self._searched:
            self._searched = {start: csgraph.breadth_first_order(self._graph, start)}
        return self._searched[start]

    def _way(self, parents: np.ndarray, state: int) -> list[Move]:
        way = []
        while (before := int(parents[state])) >= 0:
            way.append(Move(before, int((self._next[before] == state).argmax())))
            state = before
        return way[::-1]
