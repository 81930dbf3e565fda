"""What a set of plugins offers together, and the learners that the naming law composes from it."""

from collections.abc import Iterable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from safety_sb3._migration import new_learner_name, renaming
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.modes import Mode
from safety_sb3.registry.hookspecs import HOOKS, AlgorithmSpec, LearnerSpec, ModeSpec
from safety_sb3.registry.plugin import Plugin


class Offer(NamedTuple):
    """A spec, and whose it is."""

    spec: Any
    plugin: Plugin

    def resolve(self) -> Any:
        """Its object."""
        return self.plugin.resolve(self.spec.target)


class Entry(NamedTuple):
    """A learner's name, taken apart. It is composed unless it is `written`."""

    mode: Offer
    suffix: str
    """The algorithm and the players, such as `"TQC1P"`."""
    algorithm: Offer | None
    written: Offer | None = None

    @property
    def plugins(self) -> list[Plugin]:
        """Those that it needs."""
        maker: Any = self.written or self.algorithm
        return list({offer.plugin.name: offer.plugin for offer in (self.mode, maker)}.values())


class Catalogue:
    """The offers of plugins that do not clash. Building one from plugins that do raises, and names both."""

    def __init__(self, plugins: Iterable[Plugin]) -> None:
        self.offers: dict[type, dict[str, Offer]] = {kind: {} for kind in HOOKS.values()}
        for plugin in plugins:
            for spec in plugin.specs:
                key = f"{spec.name}{spec.players}P" if isinstance(spec, AlgorithmSpec) else spec.name
                if (holder := self.offers[type(spec)].get(key)) is not None:
                    raise _clash(key, [holder.plugin], [plugin])
                self.offers[type(spec)][key] = Offer(spec, plugin)
        self._prefixes = {offer.spec.prefix: offer for offer in self.offers[ModeSpec].values()}
        self.learners: dict[str, Entry] = {}
        for mode, (suffix, algorithm) in product(self.offers[ModeSpec].values(), self.offers[AlgorithmSpec].items()):
            name, entry = mode.spec.prefix + suffix, Entry(mode, suffix, algorithm)
            if name in self.learners:
                raise _clash(name, self.learners[name].plugins, entry.plugins)
            self.learners[name] = entry
        for name, written in self.offers[LearnerSpec].items():
            self.learners[name] = (self.learners.get(name) or self._parsed(name))._replace(written=written)

    def _prefix_of(self, name: str) -> str:
        return max((prefix for prefix in self._prefixes if name.startswith(prefix)), key=len, default="")

    def _parsed(self, name: str) -> Entry:
        prefix = self._prefix_of(name)
        if not prefix or not name[len(prefix) : -2][:1].isupper():
            raise ContractError(
                f"{name!r} breaks the naming law: a learner is one of {', '.join(self._prefixes)}, then an "
                "algorithm, then 1P or 2P."
            )
        return Entry(self._prefixes[prefix], name.removeprefix(prefix), None)

    def mode(self, name: str) -> Mode:
        """A mode that is on offer."""
        offer = self.offers[ModeSpec][name]
        mode = offer.resolve()
        if not isinstance(mode, Mode) or (mode.name, mode.prefix) != (name, offer.spec.prefix):
            raise ContractError(
                f"The plugin {offer.plugin} offers {offer.spec}, but that is {mode!r}. Make it a safety_sb3.Mode with "
                "that name and prefix."
            )
        return mode

    def learner(self, name: str) -> Any:
        """A learner that is on offer, which is checked to be what its name says."""
        entry = self.learners[name]
        maker: Any = entry.written or entry.algorithm
        cls, mode = maker.resolve(), self.mode(entry.mode.spec.name).name
        if not (isinstance(cls, type) and hasattr(cls, "has_fixed_mode")):
            raise ContractError(
                f"The plugin {maker.plugin} offers {cls!r} for {name}, which is not a learner. Derive it from "
                "OnPolicyLearner, OffPolicyLearner or an Abstract class."
            )
        learner: Any = cls
        if entry.written is None and not learner.has_fixed_mode():
            learner = _composed(name, cls, mode)
        actual = learner.mode, f"{getattr(learner, 'algorithm', None)}{learner.n_players}P"
        if actual != (mode, entry.suffix):
            raise ContractError(
                f"The plugin {maker.plugin} breaks the naming law: its class for {name} is {actual[1]} in the "
                f"{actual[0]} mode. Set the class's `algorithm` to match, and its `mode` only for a LearnerSpec."
            )
        return learner

    def why_not(self, name: str) -> str:
        """Why there is no learner of this name."""
        prefix, suffixes = self._prefix_of(name), self.offers[AlgorithmSpec]
        stem = name.removeprefix(prefix)[:-2]
        if new_learner_name(name) in self.learners:
            return renaming(name)
        if prefix and (others := [suffix for suffix in suffixes if suffix[:-2] == stem]):
            games = ", ".join(suffix[:-2] for suffix in suffixes if suffix.endswith("2P"))
            return f"{stem} exists only as {' and '.join(others)}. Two players need an algorithm for them: {games}."
        algorithms = ", ".join(dict.fromkeys(suffix[:-2] for suffix in suffixes))
        return (
            f"{did_you_mean(name, self.learners)} A name is a mode ({', '.join(self._prefixes)}), an algorithm "
            f"({algorithms}) and 1P or 2P. Plugins add others, as in a clone: pip install ./plugins/safety-sb3-contrib"
        ).strip()


def _clash(name: str, first: list[Plugin], second: list[Plugin]) -> ContractError:
    one, other = (" with ".join(map(str, plugins)) for plugins in (first, second))
    return ContractError(f"The name {name} is offered both by {one} and by {other}. Rename it, or remove one of them.")


@cache
def _composed(name: str, algorithm: Any, mode: str) -> type:
    # Its module is the package, whose __getattr__ finds it again, so that pickle can refer to it by name.
    doc = f"`{algorithm.__name__}` in the {mode} mode, with the same parameters."
    return type(algorithm)(name, (algorithm,), {"mode": mode, "__module__": "safety_sb3", "__doc__": doc})
