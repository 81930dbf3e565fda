"""The hooks that a plugin can implement, and what they return."""

from collections.abc import Iterable
from dataclasses import dataclass

import pluggy

GROUP = "safety_sb3"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)
"""Marks a function of a plugin as a hook."""


@dataclass(frozen=True)
class LearnerSpec:
    """A learner that a plugin offers. Its class is named and not given, so that listing it imports nothing.

    Args:
        name: `{Mode}{Algorithm}{Players}`, such as `"SafetyPPO1P"`.
        target: The class, as `"module:attribute"`.
    """

    name: str
    target: str


@hookspec
def safety_sb3_learners() -> Iterable[LearnerSpec]:  # type: ignore[empty-body]
    """The learners that this plugin offers."""
