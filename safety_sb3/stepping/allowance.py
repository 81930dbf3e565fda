"""A hard limit on the steps that envs take, whichever tool steps them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class OutOfStepsError(Exception):
    """The next step would pass the limit, and was not taken."""


class Allowance:
    """Counts the steps of every port that is opened within `counted`."""

    def __init__(self, limit: float = math.inf, on_step: Callable[[int], object] | None = None) -> None:
        self.limit, self.used, self._on_step = limit, 0, on_step

    @property
    def left(self) -> float:
        """The steps that may still be taken."""
        return self.limit - self.used

    def spend(self, n: int) -> None:
        """Before a step of `n` envs."""
        if n > self.left:
            raise OutOfStepsError
        self.used += n
        if self._on_step is not None:
            self._on_step(n)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """For the length of a `with` block."""
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)


CURRENT: ContextVar[Allowance | None] = ContextVar("allowance", default=None)
