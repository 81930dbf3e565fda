"""A function that plays must not remember, unless it can be reset: a clock would run on into the next episode."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from safety_sb3._observations import Obs, from_user, parts
from safety_sb3.errors import ContractError
from safety_sb3.shield.provenance import held_data

_MOST_CALLS, _MOST_BYTES = 1024, 2**26


class Memoryless:
    """Calls a function of NumPy observations. If `owner`'s data changes, it asks the first questions again.

    A function that only counts or logs gives the same answers, and one that is only random has no data that changes.
    """

    def __init__(self, function: Callable[[Obs], Any], owner: Any, remedy: str) -> None:
        self._function, self._owner, self._remedy = function, owner, remedy
        self._as_it_was, self._n_calls, self._n_bytes = held_data(owner), 0, 0
        self._record: list[tuple[Obs, np.ndarray]] = []

    def __call__(self, obs: Obs) -> Any:
        if self._n_calls >= 2 and self._n_calls.bit_count() == 1 and held_data(self._owner) != self._as_it_was:
            self._replay()
        self._n_calls += 1
        if self._n_calls > _MOST_CALLS or self._n_bytes > _MOST_BYTES:
            return self._function(obs)
        asked, answer = deepcopy(obs), self._function(obs)
        self._record.append((asked, np.array(from_user(answer), float)))
        self._n_bytes += sum(part.nbytes for part in parts(asked).values())
        return answer

    def _replay(self) -> None:
        for obs, answer in self._record:
            if not np.array_equal(from_user(self._function(deepcopy(obs))), answer, equal_nan=True):
                name = getattr(self._owner, "__name__", type(self._owner).__name__)
                raise ContractError(
                    f"{name} changes as it is called, and then answers the same observations otherwise. What it "
                    f"remembers would be carried from one episode into the next. {self._remedy}"
                )
