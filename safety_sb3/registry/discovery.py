"""Finds installed plugins. A bad one is left out whole, with one warning, and the rest load."""

import os
import re
import sys
import warnings
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from itertools import accumulate
from typing import Any

import gymnasium as gym

from safety_sb3._version import __version__
from safety_sb3.errors import ContractError
from safety_sb3.registry import builtin
from safety_sb3.registry.catalogue import Catalogue
from safety_sb3.registry.hookspecs import GROUP, EnvSpec, ModeSpec
from safety_sb3.registry.plugin import Plugin, specs_of

VARIABLE = "SAFETY_SB3_PLUGINS"
BUILT_IN = Plugin("builtin", "safety-sb3", __version__)
IN_PROCESS = "in-process"


class Registry:
    """The plugins of this process."""

    def __init__(self) -> None:
        self.accepted: list[Plugin] = []
        self.left_out: list[Plugin] = []
        self._catalogue = Catalogue([])
        self._waiting: list[EntryPoint] | None = None

    def catalogue(self) -> Catalogue:
        """What is on offer, once every installed plugin that can be loaded now has been."""
        if self._waiting is None:
            self._waiting = []
            # First, so that its names cannot be taken; and also in a source tree that has no entry points.
            self.accept(replace(BUILT_IN, specs=specs_of(builtin)))
            self._waiting = self._allowed(
                [point for point in entry_points(group=GROUP) if point.module != builtin.__name__]
            )
        if ready := [point for point in self._waiting if not _is_being_imported(point.module)]:
            self._waiting = [point for point in self._waiting if point not in ready]
            self._load(ready)
        return self._catalogue

    def _allowed(self, points: list[EntryPoint]) -> list[EntryPoint]:
        points.sort(key=lambda point: (_described(point).source, point.name))
        if VARIABLE not in os.environ:
            return points
        wanted = {_canonical(name) for name in os.environ[VARIABLE].replace(",", " ").split()}
        names = [{_canonical(point.name), _canonical(_described(point).source)} for point in points]
        if unknown := wanted.difference(*names, {BUILT_IN.name, BUILT_IN.source}):
            warnings.warn(f"{VARIABLE} names {sorted(unknown)}, but no such plugin is installed.", stacklevel=1)
        excluded = [point for point, own in zip(points, names, strict=True) if not own & wanted]
        self.left_out += [replace(_described(point), problem=f"{VARIABLE} does not name it.") for point in excluded]
        return [point for point in points if point not in excluded]

    def _load(self, points: list[EntryPoint]) -> None:
        loaded, failed = [], []
        for point in points:
            try:
                loaded.append(replace(_described(point), specs=specs_of(point.load())))
            except (Exception, SystemExit) as error:
                cause = str(error) if isinstance(error, ContractError) else f"{type(error).__name__}: {error}"
                failed.append(replace(_described(point), problem=" ".join(cause.split())))
        # Modes first, since one plugin may write a learner for another's.
        for plugin in sorted(loaded, key=lambda plugin: not any(isinstance(s, ModeSpec) for s in plugin.specs)):
            try:
                self.accept(plugin)
            except ContractError as error:
                failed.append(replace(plugin, specs=(), problem=str(error)))
        self.left_out += failed
        for plugin in failed:
            warnings.warn(f"The safety_sb3 plugin {plugin} was left out. {plugin.problem}", stacklevel=1)

    def accept(self, plugin: Plugin) -> None:
        """Add a plugin, in place of any that was registered in-process under its name. A refusal changes nothing."""
        self.keep([*(p for p in self.accepted if (p.name, p.version) != (plugin.name, IN_PROCESS)), plugin])

    def keep(self, plugins: list[Plugin]) -> None:
        """Make these the accepted plugins, and their envs the ones that are registered with Gymnasium."""
        catalogue = Catalogue(plugins)
        before, after = self._catalogue.offers[EnvSpec], catalogue.offers[EnvSpec]
        for name in (after.keys() - before.keys()) & gym.registry.keys():
            raise ContractError(f"Gymnasium has an env {name!r} already. Rename it, or do not register it twice.")
        for name, offer in before.items():
            if after.get(name) != offer:
                gym.registry.pop(name, None)
        for name, offer in after.items():
            if before.get(name) != offer:
                gym.register(name, offer.spec.target, max_episode_steps=offer.spec.max_episode_steps)
        self.accepted, self._catalogue = plugins, catalogue


def _described(point: Any) -> Plugin:
    return Plugin(point.name, point.dist.name, point.dist.version)


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _is_being_imported(module: str) -> bool:
    """Whether the plugin is what is importing safety_sb3 just now, and so has not defined its hooks yet."""
    packages = accumulate(module.split("."), "{}.{}".format)
    return any(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False) for name in packages)


REGISTRY = Registry()
