"""The episodes that the simulator lost, and when they show that it is simply broken."""

import logging
from collections import Counter, deque
from typing import Any, NoReturn

import numpy as np
import torch as th

from safety_sb3.errors import ContractError, one_line
from safety_sb3.stepping.allowance import OutOfStepsError

MOST_RESETS = 12
"""The tries at one start. If a fifth of the resets fail, a million starts are unlikely to see so many in a row."""
_MOST_AT_ONCE, _FEWEST_JUDGED = 3, 40
_LARGEST = float(np.finfo(np.float32).max)


class NotFiniteError(ContractError):
    """The simulator has diverged, or a limit is not defined where it went."""

    def __init__(self, message: str = "The env gave an observation or a margin that is NaN or infinite.") -> None:
        super().__init__(message)


def is_finite(value: Any) -> bool:
    """Whether float32 holds all of an array, a tensor or a dict of them. Other faults are the port's to find."""
    if isinstance(value, np.ndarray):
        # The sum of squares is the quicker test, and nearly always decides.
        return value.dtype.kind != "f" or float(np.vdot(value, value)) <= _LARGEST or is_finite(float(abs(value).max()))
    if isinstance(value, float | np.floating):
        return abs(float(value)) <= _LARGEST
    if isinstance(value, th.Tensor):
        return not (value.is_floating_point() and value.numel()) or is_finite(float(value.detach().abs().max()))
    if isinstance(value, dict | list | tuple):
        return all(map(is_finite, value.values() if isinstance(value, dict) else value))
    # Such as an array of JAX.
    return not hasattr(value, "__array__") or is_finite(np.asarray(value))


class Losses:
    """The ledger of one batch of envs."""

    def __init__(self) -> None:
        self.first: Exception | None = None
        self._counts, self._has_stepped, self._n_at_once = Counter[str](), False, 0
        self.watch(1, 1)

    def watch(self, n_envs: int, n_together: int) -> None:
        """Judge a batch of this size, in which one error loses `n_together` episodes."""
        self._recent = deque[bool](maxlen=max(_FEWEST_JUDGED, 2 * n_envs, 8 * n_together))
        self._is_first, self._is_new = np.zeros(n_envs, bool), True

    def add(self, error: Exception, n: int = 1, in_step: bool = False) -> None:
        """The error has cost `n` episodes. It is raised if it is the library's own, or no step has ever worked."""
        if isinstance(error, ContractError | OutOfStepsError) and not isinstance(error, NotFiniteError):
            raise error
        self._latest, self._n_at_once = error, self._n_at_once + (in_step and not self._has_stepped)
        if self._n_at_once >= _MOST_AT_ONCE:
            self.stop("no step of the env has worked")
        if (kind := type(error).__name__) not in self._counts:
            logging.getLogger("safety_sb3").warning("The simulator lost an episode. protect goes on.", exc_info=error)
        self.first = error if self.first is None else self.first
        self._counts[kind] += n

    def stop(self, reason: str) -> NoReturn:
        """Raise the latest error."""
        self._latest.add_note(f"protect stopped, since {reason}.")
        raise self._latest

    def was_reset(self) -> None:
        """All episodes were cut. Those that began at the last reset were played; later ones may only have idled."""
        self._recent.extend([False] * (0 if self._is_new else int(self._is_first.sum())))
        self._is_first[:] = self._is_new = True

    def stepped(self, ended: np.ndarray, lost: np.ndarray) -> None:
        """The batch has taken a step. It raises the latest error if most of the recent episodes were lost."""
        self._is_new, self._has_stepped = False, self._has_stepped or not lost.all()
        if (ended := ended | lost).any():
            self._is_first &= ~ended
            self._recent.extend(lost[ended].tolist())
            if lost.any() and 2 * sum(self._recent) > (self._recent.maxlen or 0):
                self.stop(f"the simulator lost {sum(self._recent):,} of the last {len(self._recent):,} episodes")

    def notes(self) -> list[str]:
        """For the report; empty if none was lost."""
        if self.first is None:
            return []
        n, kinds = self._counts.total(), ", ".join(f"{count:,} to {kind}" for kind, count in self._counts.items())
        return [
            f"The simulator lost {n:,} episode{'s' * (n != 1)} ({kinds}), and none counted as safe. "
            f"The first cause: {one_line(self.first)[:500]}"
        ]
