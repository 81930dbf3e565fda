"""A conformance kit for plugins' tests. Each check raises an `AssertionError` that says what is wrong."""

from typing import NoReturn

from safety_sb3._migration import BICYCLE, refuse_name
from safety_sb3.testing.envs import check_adapter
from safety_sb3.testing.learners import check_learner
from safety_sb3.testing.operators import check_mode

__all__ = ["check_adapter", "check_learner", "check_mode"]


def __getattr__(name: str) -> NoReturn:
    if "bicycle" in name.lower():
        refuse_name(BICYCLE)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
