"""A Mode holds everything that differs between Safety, ReachAvoid and Cumulative, so no other module has to ask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from safety_sb3 import backups
from safety_sb3._arrays import Array, namespace

Signals = Mapping[str, Array]


class _BuiltInEdge(float):
    """An edge that knows the backup and the signals that it suits."""

    suits: tuple[Any, ...]

    def __new__(cls, edge: float, *suits: Any) -> "_BuiltInEdge":
        self = super().__new__(cls, edge)
        self.suits = suits
        return self


@dataclass(frozen=True)
class Mode:
    """What is learned.

    Args:
        name: The name that `mode=` takes.
        prefix: The first part of a learner's class name.
        backup: `backup(g, v_next, not_done, gamma, **signals, **options)`. With `not_done` false it gives the
            terminal value.
        signals: The `info` keys that the backup needs beside the reward. Buffers keep a column for each. A tensor
            env gives any other than `l_x` as an attribute of that name.
        is_margin: Whether the reward is a margin, so that its zero level has a meaning and `g < 0` is a failure.
        arrived: `arrived(**signals)` says where the goal is met. None where staying safe is the whole goal.
        initial_value: What a new critic says of every state, in units of the margin scale. None leaves SB3's start.
        options: The backup's own keywords with their values. Learners accept them in their constructors.
        strict: Whether a win needs `V > 0`, because a state that does not win can be worth exactly 0.
        edge: For a backup that only takes minima, maxima and averages of margins: the step by which learners lift
            values just above 0 in their networks' units, which are then finer near 0 too. None keeps the units linear.
            A copy of a built-in mode with another backup or other signals loses it.
    """

    name: str
    prefix: str
    backup: Callable[..., Array]
    signals: tuple[str, ...] = ()
    is_margin: bool = True
    arrived: Callable[..., Array] | None = None
    initial_value: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    strict: bool = False
    edge: float | None = None

    # A certificate hashes these two names with any Controller that holds a mode, so they cannot be renamed.
    _ends_with_arrival: ClassVar[bool] = True
    _must_stay: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # `dataclasses.replace` would carry the edge over to a backup whose zero level it may move.
        own = self.backup, self.signals
        if isinstance(self.edge, _BuiltInEdge) and self.edge.suits != own:
            object.__setattr__(self, "edge", None)

    def certifies(self, value: Array) -> Array:
        """Where a value claims a win. A mode whose reward is no margin claims none.

        Args:
            value: Values, such as those from a learner's `value`.
        """
        claims = value > 0 if self.strict else value >= 0
        return claims if self.is_margin else claims & False

    @property
    def keeps_pessimism(self) -> bool:
        """Whether a value that is too low recovers only at the rate 1 - γ, as it does without a goal to lift it."""
        return self.is_margin and self.arrived is None

    @property
    def ends_with_arrival(self) -> bool:
        """Whether arriving settles an episode."""
        return self._ends_with_arrival

    @property
    def must_stay(self) -> bool:
        """Whether an arrival counts only if it lasts to the episode's end, and for at least half of its steps."""
        return self._must_stay

    def with_options(self, **options: Any) -> "Mode":
        """A copy with other values for some of `options`.

        Args:
            options: The new values.
        """
        mode = replace(self, options={**self.options, **options})
        # One backup now, so that a bad option fails at construction and not at the first update.
        mode.target(0.0, 0.0, True, 0.5, dict.fromkeys(self.signals, 0.0))
        return mode

    def target(self, g: Array, v_next: Array, not_done: Array, gamma: float, signals: Signals) -> Array:
        """The backup with this mode's options.

        Args:
            g: The reward of the step.
            v_next: The value of the state arrived in.
            not_done: False where the step ends the episode.
            gamma: The discount.
            signals: A value for each name in `signals`.
        """
        return self.backup(g, v_next, not_done, gamma, **signals, **self.options)

    def failed(self, g: Array) -> Array:
        """Where a step is a failure, which ends the backup whether or not the env stops there.

        Args:
            g: The rewards.
        """
        return g < 0 if self.is_margin else namespace(g).zeros_like(g, dtype=bool)

    def won(self, safe: Array, arrived_safely: Array) -> Array:
        """Which episodes were won.

        Args:
            safe: Which never failed.
            arrived_safely: Which met the goal before any failure.
        """
        return safe if self.arrived is None else arrived_safely


def _reach_avoid(g: Array, v_next: Array, not_done: Array, gamma: float, l_x: Array, terminal_type: str) -> Array:
    return backups.reach_avoid_target(g, l_x, v_next, not_done, gamma, terminal_type)


def _in_target(l_x: Array) -> Array:
    return l_x >= 0


PESSIMISTIC = -2.0
"""An initial value at or below every margin that the margin scale was measured on."""

# min(g, V') forgets a pessimistic start only at the rate 1 - γ, so this one starts at the typical margin.
SAFETY = Mode(
    backups.AVOID, "Safety", backups.avoid_target, initial_value=0.5, edge=_BuiltInEdge(0.06, backups.avoid_target, ())
)
REACH_AVOID = Mode(
    backups.REACH_AVOID,
    "ReachAvoid",
    _reach_avoid,
    signals=("l_x",),
    arrived=_in_target,
    # max(l, V') forgets an optimistic start only at the rate 1 - γ.
    initial_value=PESSIMISTIC,
    options={"terminal_type": "all"},
    # A loss is valued by its distance from the target, so a win needs more to weigh as much.
    edge=_BuiltInEdge(0.3, _reach_avoid, ("l_x",)),
)
CUMULATIVE = Mode(backups.CUMULATIVE, "Cumulative", backups.cumulative_target, is_margin=False)


class _ThenAvoid(Mode):
    _ends_with_arrival = False

    def won(self, safe: Array, arrived_safely: Array) -> Array:
        return safe & arrived_safely


class _ThenStay(_ThenAvoid):
    _must_stay = True


TWO_STAGE_GOALS = {
    name: cls(name, "TwoStage", _reach_avoid, ("l_x",), arrived=_in_target, options=REACH_AVOID.options)
    for name, cls in (("reach-and-stay", _ThenStay), ("reach-always-avoid", _ThenAvoid))
}
"""What judges the episodes of a two-stage controller. Nothing learns in these."""

BUILT_IN = {mode.name: mode for mode in (SAFETY, REACH_AVOID, CUMULATIVE)}
