"""What the node decides, apart from ROS."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from safety_sb3_ros.errors import SetupError
from safety_sb3_ros.fields import Field, Reading
from safety_sb3_ros.graph import Graph
from safety_sb3_ros.topics import Topics, is_number

_PATIENCE = 2
"""The periods for which a message is held by default. One would make each slightly late message a stop."""


class Status(NamedTuple):
    """One step. `cause` is empty if the proposal passed, and `detail` says what is wrong with an input."""

    action: np.ndarray
    proposal: np.ndarray
    value: float
    cause: str
    covered: bool | None
    detail: str = ""


class _Unusable(Exception):
    """Its arguments are what kind of trouble it is, and the detail."""


class Guard:
    """Keeps the latest messages, and answers with an action. Times are nanoseconds on the node's clock.

    Args:
        graph: The filter.
        topics: Where its inputs are.
    """

    def __init__(self, graph: Graph, topics: Topics) -> None:
        self._graph, self._topics = graph, topics
        if (emergency := topics.emergency_action or graph.emergency_action) is None:
            raise SetupError(
                "No action is known to be safe without a state. Add an emergency_action that stops the machine to the "
                "topics' file."
            )
        for key, given in {"emergency_action": emergency, "idle_action": topics.idle_action}.items():
            if given is not None and len(given) != graph.n_action:
                raise SetupError(
                    f"{key} is {given}, and the filter's action has {graph.n_action} numbers. Give as many."
                )
        if unknown := topics.parameters.keys() - graph.parameters.keys():
            raise SetupError(f"The filter has no parameter {unknown.pop()}. It has {list(graph.parameters)}.")
        self.emergency_action = np.array(emergency, float)
        self._held: dict[Field, tuple[int, Reading]] = {}
        self.reset()

    def reset(self) -> None:
        """Begin a new episode: open the latch, and clear the memory and any error in a message."""
        self._firsts: dict[Field, Reading] = {}
        self._errors: dict[Field, str] = {}
        self._has_driven = False
        self._graph.forget(latch=True)

    def refusal(self, name: str, value: Any) -> str:
        """Why a parameter of the filter cannot have this value, or nothing."""
        low, high = self._graph.parameters[name]
        # In the graph's own precision, so that the ends of the range count.
        if is_number(value) and abs(value) < 1e38 and np.float32(low) <= np.float32(value) <= np.float32(high):
            return ""
        return f"The parameter {name} is {'not set' if value is None else value}. Set it from {low:g} to {high:g}."

    def hear(self, topic: str, message: Any, now: int) -> bool:
        """Take in a message, and say whether to step at once. A filter with a memory must keep to its rate."""
        is_proposal = False
        for field in (one for one in (*self._topics.obs, *self._topics.action) if one.topic == topic):
            try:
                if (reading := field.read(message)) is None:
                    continue
                field.require_same(self._firsts.setdefault(field, reading), reading, by_name=True)
            except SetupError as error:
                # It stays, or the machine would go by whichever of two publishers spoke last.
                self._errors[field] = str(error)
                continue
            if is_command := field in self._topics.action:
                is_proposal = True
            # A late command is still judged at a fresh state, so only a state's stamp matters.
            time = reading.stamp if reading.stamp and self._topics.clock == "stamps" and not is_command else now
            if field not in self._held or not time < self._held[field][0] <= now:
                self._held[field] = time, reading
        return is_proposal and not self._graph.has_memory

    def frame(self, topic: str) -> str:
        """That of the driver's last command on a topic."""
        held = (self._held[one][1] for one in self._topics.action if one.topic == topic and one in self._held)
        return next((one.frame for one in held), "")

    def step(self, now: int, parameters: Mapping[str, float]) -> Status:
        """The action to send now."""
        nothing, trouble = np.full(self._graph.n_action, np.nan), None
        try:
            obs = self._row(self._topics.obs, self._graph.n_obs, now)
        except _Unusable as error:
            self._graph.forget(latch=False)
            return Status(self.emergency_action, nothing, math.nan, f"{error.args[0]} state", False, error.args[1])
        try:
            proposal, self._has_driven = self._row(self._topics.action, self._graph.n_action, now), True
        except _Unusable as error:
            is_silent = error.args[0] != "bad"
            proposal = np.array(self._topics.idle_action or nothing) if is_silent else nothing
            trouble = "silent driver" if is_silent else "bad input", error.args[1]
        # A driver that is still starting has done nothing to latch for.
        verdict = self._graph.step(obs, proposal, parameters, latches=self._has_driven)
        if verdict.action is None:
            self._graph.forget(latch=False)
            return Status(self.emergency_action, proposal, math.nan, "bad state", False, "The fallback is not finite.")
        cause, detail = trouble or (verdict.cause, "")
        return Status(verdict.action, proposal, verdict.value, cause, verdict.covered, detail)

    def _row(self, fields: Sequence[Field], size: int, now: int) -> np.ndarray:
        for field in fields:
            if field in self._errors:
                raise _Unusable("bad", self._errors[field])
            if field not in self._held:
                raise _Unusable("missing", f"No message has had {field}.")
            (time, reading), limit = (
                self._held[field],
                self._topics.max_age.get(field.topic, _PATIENCE / self._topics.rate),
            )
            if abs(now - time) > limit * 1e9:
                raise _Unusable(
                    "stale",
                    f"{field} is over {limit:g} s from the node's time. If it is being sent, check use_sim_time.",
                )
            if not (abs(reading.values) < np.finfo(np.float32).max).all():
                raise _Unusable("bad", f"{field} is not finite.")
        if len(row := np.concatenate([self._held[one][1].values for one in fields])) != size:
            raise _Unusable(
                "bad", f"{', '.join(map(str, fields))} hold {len(row)} numbers, and the filter takes {size}."
            )
        return row
