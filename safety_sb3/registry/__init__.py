"""Learners and modes by name, from the library and from plugins."""

from typing import Any

from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.modes import BUILT_IN, Mode
from safety_sb3.registry.discovery import IN_PROCESS, REGISTRY
from safety_sb3.registry.hookspecs import (
    AlgorithmSpec as AlgorithmSpec,
    ClassSpec as ClassSpec,
    CommandSpec as CommandSpec,
    EnvSpec as EnvSpec,
    LearnerSpec as LearnerSpec,
    ModeSpec as ModeSpec,
    RecipeSpec as RecipeSpec,
    hookimpl as hookimpl,
)
from safety_sb3.registry.plugin import Plugin, specs_of


def list_learners() -> list[str]:
    """The names of all learners, composed ones too, sorted. Listing them imports none."""
    return sorted(REGISTRY.catalogue().learners)


def get_learner(name: str) -> Any:
    """The learner class with the given name. Any mode combines with any algorithm, as in `SafetyTQC1P`.

    Args:
        name: `{Mode}{Algorithm}{Players}`, such as `"ReachAvoidSAC1P"`.
    """
    catalogue = REGISTRY.catalogue()
    if name not in catalogue.learners:
        raise ContractError(f"No learner is named {name!r}. {catalogue.why_not(str(name))}{_left_out()}")
    return catalogue.learner(name)


def get_mode(mode: str | Mode) -> Mode:
    """The `Mode` with the given name.

    Args:
        mode: One of `MODES`, or the name of a plugin's. A Mode is returned as it is.
    """
    if isinstance(mode, Mode):
        return mode
    if mode in BUILT_IN:
        return BUILT_IN[mode]
    catalogue = REGISTRY.catalogue()
    known = catalogue.offers[ModeSpec]
    if mode not in known:
        raise ContractError(
            f"mode={mode!r} is unknown.{did_you_mean(str(mode), known)} Pass one of {tuple(known)}.{_left_out()}"
        )
    return catalogue.mode(mode)


def register_plugin(plugin: Any, name: str | None = None) -> str:
    """Add a plugin to this process only, as in a notebook or a test. A bad one raises and changes nothing.

    Args:
        plugin: A module, a class or any other object with hooks.
        name: What it is listed as; by default its own name. It replaces an earlier one of that name.

    Returns:
        The name.
    """
    REGISTRY.catalogue()
    name = name or str(getattr(plugin, "__name__", type(plugin).__name__))
    try:
        REGISTRY.accept(Plugin(name, name, IN_PROCESS, specs_of(plugin() if isinstance(plugin, type) else plugin)))
    except ContractError as error:
        raise ContractError(f"The plugin {name!r} was not registered. {error}") from error
    return name


def unregister_plugin(name: str) -> None:
    """Undo `register_plugin`.

    Args:
        name: What that returned.
    """
    kept = [plugin for plugin in REGISTRY.accepted if (plugin.name, plugin.version) != (name, IN_PROCESS)]
    if len(kept) == len(REGISTRY.accepted):
        raise ContractError(
            f"No plugin was registered as {name!r}. To leave an installed one out, set SAFETY_SB3_PLUGINS."
        )
    REGISTRY.keep(kept)


def plugins_behind(learner: str, mode: str) -> list[str]:
    """The sources of the plugins that a learner comes from, besides the library itself."""
    catalogue = REGISTRY.catalogue()
    entry, offer = catalogue.learners.get(learner), catalogue.offers[ModeSpec].get(mode)
    plugins = entry.plugins if entry else [offer.plugin] if offer else []
    return [plugin.source for plugin in plugins if plugin is not REGISTRY.accepted[0]]


def require_plugins(sources: list[str], what: str) -> None:
    """Raise if any of these plugins, which `what` needs, is not loaded."""
    REGISTRY.catalogue()
    if missing := [source for source in sources if source not in {plugin.source for plugin in REGISTRY.accepted}]:
        raise ContractError(
            f"{what} needs the plugin {' and '.join(missing)}. Install that distribution, or call register_plugin if "
            f"it was registered in-process.{_left_out()}"
        )


def _left_out() -> str:
    return "".join(f" The plugin {plugin} was left out: {plugin.problem}" for plugin in REGISTRY.left_out)
