"""When a run stops early: on a signal, or when its time is up."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safety_sb3.errors import ContractError


class Stop:
    """Asked at every step. The budget is in seconds from now."""

    def __init__(self, time_budget: float | None) -> None:
        if time_budget is not None and not time_budget > 0:
            raise ContractError(f"time_budget={time_budget} leaves no time. Pass a positive number of seconds.")
        self._deadline = time.monotonic() + (time_budget or float("inf"))
        self._signal: int | None = None
        self._usual_handlers: dict[Any, Any] = {}

    @property
    def is_due(self) -> bool:
        """Whether to save and stop."""
        return self._signal is not None or time.monotonic() >= self._deadline

    @contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM take their usual effect only after the block. A second Ctrl-C takes it at once."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        first_at = 0.0

        def note(number: int, _frame: Any) -> None:
            nonlocal first_at
            if self._signal is None:
                self._signal, first_at = number, time.monotonic()
            # One keystroke can arrive twice, from the terminal and from a parent that passes it on.
            elif number == signal.SIGINT and time.monotonic() - first_at > 1:
                raise KeyboardInterrupt

        earlier = {number: signal.signal(number, note) for number in numbers}
        self._usual_handlers = {number: signal.SIG_DFL if one is None else one for number, one in earlier.items()}
        try:
            yield
        finally:
            for number, handler in self._usual_handlers.items():
                signal.signal(number, handler)
        if self._signal is not None:
            signal.raise_signal(self._signal)

    @contextmanager
    def passing_signals(self) -> Iterator[None]:
        """Within `holding_signals`, a block that has nothing to save, and so is stopped at once."""
        held = {number: signal.signal(number, handler) for number, handler in self._usual_handlers.items()}
        try:
            yield
        finally:
            for number, handler in held.items():
                signal.signal(number, handler)
