"""How long a call of the simulator may take, and how one that takes longer is broken off in this process."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

TICK = 0.1
"""The seconds between two looks at a running call."""
_LEAST, _UNKNOWN = 10.0, 600.0
"""The seconds that every call is given, and those for a kind that has not been timed yet, which may compile."""


class _Overdue(BaseException):
    """No `Exception`, since the loop that hangs may be one that catches those and tries again."""


class Deadline:
    """Times calls by their kind, such as "step" or "first step", and allows each much more than its kind has taken."""

    def __init__(self, least: float | None = None) -> None:
        self.least, self._slowest = least or _LEAST, dict[str, float]()
        self._running: list[str] | None = None
        self._late: list[str] | None = None

    def seconds(self, kind: str) -> float:
        """What was slow once, such as compiling, may come again in a call of another kind."""
        if kind not in self._slowest:
            return max(self.least, _UNKNOWN)
        return max(self.least, 20 * self._slowest[kind], 3 * max(self._slowest.values()))

    def record(self, kind: str, seconds: float) -> None:
        """A call has returned."""
        if seconds > self._slowest.get(kind, -1.0):
            self._slowest[kind] = seconds

    def missed(self, kind: str, turns: int = 1) -> TimeoutError:
        """The error for a call that has not, though it was given this many deadlines since it shared its core."""
        return TimeoutError(
            f"The simulator's {kind} hung for {turns * self.seconds(kind):.3g} seconds. If it was only slow, pass a "
            "larger deadline."
        )

    def call(self, kind: str, function: Callable[..., Any], *args: Any) -> Any:
        """The function's result. Within `enforced`, a `TimeoutError` shows where it hung."""
        start = time.perf_counter()
        try:
            try:
                # A new list, which tells this call from the last of its kind.
                self._running = [kind]
                result = function(*args)
            finally:
                self._running = None
        except _Overdue as hang:
            self._running = None
            raise self.missed(kind).with_traceback(hang.__traceback__) from None
        self.record(kind, time.perf_counter() - start)
        return result

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """For the length of a `with` block. Only a signal ends a sleep, and only the main thread on Unix gets one."""
        is_main = threading.current_thread() is threading.main_thread()
        # Not SIGALRM, since a process has one such timer, and the user may have set it.
        if not (is_main and hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) is not None):
            yield
            return
        before, is_over = signal.signal(signal.SIGURG, self._break_off), threading.Event()
        (watch := threading.Thread(target=self._watch, args=(is_over, threading.get_ident()), daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            watch.join()
            signal.signal(signal.SIGURG, before)

    def _watch(self, is_over: threading.Event, main: int) -> None:
        """It counts ticks and reads no clock, so that the time for which the process was suspended is left out."""
        seen, waited = None, 0.0
        while not is_over.wait(TICK):
            call = self._running
            seen, waited = call, waited + TICK if call is seen else 0.0
            if call is not None and waited > self.seconds(call[0]):
                self._late = call
                signal.pthread_kill(main, signal.SIGURG)

    def _break_off(self, *_: Any) -> None:
        if self._running is not None and self._running is self._late:
            raise _Overdue
