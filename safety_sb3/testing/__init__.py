"""A conformance kit for plugins' tests. Each check raises an `AssertionError` that says what is wrong."""

from safety_sb3.testing.envs import check_adapter
from safety_sb3.testing.learners import check_learner
from safety_sb3.testing.operators import check_mode

__all__ = ["check_adapter", "check_learner", "check_mode"]
