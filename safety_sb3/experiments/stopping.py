"""When a run stops early, on a signal or when its time is up, and how to go on."""

import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from safety_sb3.errors import ContractError


def resume_command(folder: Path) -> str:
    """The command that goes on in a folder, quoted so that the shell takes any name as it is."""
    words = ["safety-sb3", "resume", os.path.join(".", folder) if str(folder).startswith("-") else str(folder)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@contextmanager
def handling(handlers: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Other handlers of signals within the block, which gets the earlier ones. Only the main thread has any."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, one) or signal.SIG_DFL for number, one in handlers.items() if is_main}
    try:
        yield earlier
    finally:
        for number, one in earlier.items():
            signal.signal(number, one)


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
        first_at = 0.0

        def note(number: int, _frame: Any) -> None:
            nonlocal first_at
            if self._signal is None:
                self._signal, first_at = number, time.monotonic()
            # One keystroke can arrive twice, from the terminal and from a parent that passes it on.
            elif number == signal.SIGINT and time.monotonic() - first_at > 1:
                raise KeyboardInterrupt

        with handling({signal.SIGINT: note, signal.SIGTERM: note}) as self._usual_handlers:
            yield
        if self._signal is not None:
            signal.raise_signal(self._signal)

    def passing_signals(self) -> AbstractContextManager[Any]:
        """Within `holding_signals`, a block that has nothing to save, and so is stopped at once."""
        return handling(self._usual_handlers)
