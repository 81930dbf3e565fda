"""Schedules that raise the discount towards 1, where the discounted safe set becomes the true one.

A schedule is called with the fraction of training done, from 0 to 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from safety_sb3.errors import ContractError

GammaSchedule = Callable[[float], float]


def _check_range(init: float, end: float) -> None:
    if not 0 <= init <= end <= 1:
        raise ContractError(f"A discount schedule needs 0 <= init <= end <= 1, but got init={init} and end={end}.")


@dataclass(frozen=True)
class StepGammaAnneal:
    """Raises γ in jumps. Each jump resets SAC's temperature.

    Args:
        init: The first discount.
        end: The highest discount.
        ratio: The factor on 1-γ at each jump.
        period_frac: The fraction of training between jumps.
    """

    init: float = 0.99
    end: float = 0.9999
    ratio: float = 0.1
    period_frac: float = 0.2

    def __post_init__(self) -> None:
        _check_range(self.init, self.end)
        if not (0 < self.ratio <= 1 and self.period_frac > 0):
            raise ContractError(f"Pass 0 < ratio <= 1 and period_frac > 0, not {self.ratio} and {self.period_frac}.")

    def __call__(self, fraction: float) -> float:
        """The discount after `fraction` of training."""
        # 0.6 / 0.2 is just under 3 in floating point.
        jumps = math.floor(fraction / self.period_frac + 1e-9)
        return self.init if jumps <= 0 else min(self.end, 1 - (1 - self.init) * self.ratio**jumps)


@dataclass(frozen=True)
class GeometricGammaAnneal:
    """Shrinks 1-γ smoothly, by the same factor in every equal part of training.

    Args:
        init: The first discount.
        end: The last discount, below 1.
        anneal_frac: The fraction of training after which γ stays at `end`.
    """

    init: float = 0.99
    end: float = 0.9999
    anneal_frac: float = 0.5

    def __post_init__(self) -> None:
        _check_range(self.init, self.end)
        if self.init < self.end == 1:
            raise ContractError("A geometric schedule never reaches end=1. Pass a value below 1, such as 0.9999.")
        if not self.anneal_frac > 0:
            raise ContractError(f"Pass anneal_frac > 0, not {self.anneal_frac}.")

    def __call__(self, fraction: float) -> float:
        """The discount after `fraction` of training."""
        done = fraction / self.anneal_frac
        if not 0 < done < 1:
            return self.init if done <= 0 else self.end
        return 1 - (1 - self.init) ** (1 - done) * (1 - self.end) ** done


def make_default_gamma_schedule(init: float = 0.99) -> GammaSchedule:
    """The schedule that `gamma_anneal=True` stands for: geometric, to 0.9995 at 80% of training.

    Args:
        init: The first discount. One above 0.9995 stays as it is.
    """
    return up_to(0.9995, init, 0.8)


def up_to(end: float, init: float, anneal_frac: float) -> GammaSchedule:
    """A geometric schedule, which holds an `init` that is above `end`."""
    return GeometricGammaAnneal(init, max(init, end), anneal_frac)


class GammaAnnealMixin:
    """Keeps a learner's `gamma` on its schedule. Every learner has it.

    The schedule never runs backwards: a later `learn` call holds γ until its own fraction done has caught up.

    Attributes:
        gamma: The discount now in use.
        gamma_anneal: The schedule, or False for a constant discount.
    """

    gamma: float
    gamma_anneal: bool | GammaSchedule
    _gamma_fraction: float = 0.0
    _time_scale: int = 1
    """How many of the env's steps count as one step of the default settings."""

    def _setup_gamma(self) -> None:
        if not 0 <= self.gamma <= 1:
            raise ContractError(f"gamma={self.gamma} is not a discount. Pass a number in [0, 1].")
        if self.gamma_anneal is True:
            self.gamma_anneal = make_default_gamma_schedule(self.gamma)
        if callable(self.gamma_anneal):
            self.gamma = self._scheduled_gamma(self.gamma_anneal)
        elif self.gamma_anneal is not False:
            raise ContractError(
                f"gamma_anneal={self.gamma_anneal!r} is not a schedule. "
                "Pass True, False or a function from the fraction of training done to γ."
            )

    def _scheduled_gamma(self, schedule: GammaSchedule) -> float:
        gamma = float(schedule(self._gamma_fraction))
        if not 0 <= gamma <= 1:
            raise ContractError(
                f"The gamma_anneal schedule gave γ={gamma} at {self._gamma_fraction:.1%} of training. "
                "Make it return a number in [0, 1]."
            )
        return gamma ** (1 / self._time_scale)

    def _anneal_gamma(self, fraction: float) -> None:
        if not callable(self.gamma_anneal):
            return
        self._gamma_fraction = max(self._gamma_fraction, fraction)
        before, self.gamma = self.gamma, self._scheduled_gamma(self.gamma_anneal)
        if self.gamma != before and isinstance(self.gamma_anneal, StepGammaAnneal):
            self._on_gamma_jump()

    def _on_gamma_jump(self) -> None:
        """Called after each jump of a `StepGammaAnneal`."""
