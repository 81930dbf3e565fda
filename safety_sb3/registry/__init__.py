"""Learners by name, from the library and from installed plugins."""

import pkgutil
from functools import cache
from typing import Any

import pluggy

from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.registry import builtin, hookspecs
from safety_sb3.registry.hookspecs import LearnerSpec, hookimpl

__all__ = ["LearnerSpec", "get_learner", "hookimpl", "list_learners"]


@cache
def _learners() -> dict[str, LearnerSpec]:
    manager = pluggy.PluginManager(hookspecs.GROUP)
    manager.add_hookspecs(hookspecs)
    manager.load_setuptools_entrypoints(hookspecs.GROUP)
    if not manager.is_registered(builtin):
        # A source tree that was never installed has no entry point.
        manager.register(builtin)
    manager.check_pending()
    learners: dict[str, LearnerSpec] = {}
    for specs in manager.hook.safety_sb3_learners():
        for spec in specs:
            if learners.setdefault(spec.name, spec) != spec:
                raise ContractError(
                    f"Both {learners[spec.name].target} and {spec.target} are registered as {spec.name}. "
                    "Uninstall one of the plugins."
                )
    return learners


def list_learners() -> list[str]:
    """The names of all learners, sorted. Listing them imports none."""
    return sorted(_learners())


def get_learner(name: str) -> Any:
    """The learner class with the given name.

    Args:
        name: `{Mode}{Algorithm}{Players}`, such as `"ReachAvoidSAC1P"`.
    """
    if name not in _learners():
        raise ContractError(f"No learner is named {name!r}.{did_you_mean(name, _learners())} See list_learners().")
    return pkgutil.resolve_name(_learners()[name].target)
