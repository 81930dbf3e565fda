"""One plugin: calling its hooks, and checking what they offer without importing any of it."""

import pkgutil
import re
from dataclasses import dataclass
from typing import Any

import pluggy
from gymnasium.envs.registration import ENV_ID_RE

from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.registry.hookspecs import (
    API_VERSION,
    GROUP,
    HOOKS,
    AlgorithmSpec,
    ClassSpec,
    EnvSpec,
    LearnerSpec,
    ModeSpec,
    Spec,
)

_WORD = r"[A-Z][A-Za-z0-9]*"
_LOWER = r"[a-z0-9]+(-[a-z0-9]+)*"
_TARGET = r"\w+(\.\w+)*:\w+(\.\w+)*"
_NAMES = {
    AlgorithmSpec: (_WORD, "an algorithm is one word with a capital, such as 'TQC'"),
    LearnerSpec: (_WORD + "[12]P", "a learner is {Mode}{Algorithm}{1P or 2P}"),
    ClassSpec: (_WORD, "a class goes by its own name, such as 'PrioritizedReplayBuffer'"),
    EnvSpec: (ENV_ID_RE.pattern, "an env has a Gymnasium id, such as 'mine/Ledge-v0'"),
}


@dataclass(frozen=True)
class Plugin:
    """What became of a plugin. `problem` says why it was left out, and is empty if it was not."""

    name: str
    source: str
    """The distribution to install; for a plugin that was registered in-process, its name."""
    version: str
    specs: tuple[Spec, ...] = ()
    problem: str = ""

    def __str__(self) -> str:
        return repr(self.name) if self.name == self.source else f"{self.name!r} (from {self.source})"

    def resolve(self, target: Any) -> Any:
        """The object that one of its specs names."""
        try:
            return pkgutil.resolve_name(target) if isinstance(target, str) else target
        except (ImportError, AttributeError) as error:
            raise ContractError(
                f"The plugin {self} offers {target}, which cannot be imported: {error}. Reinstall {self.source}."
            ) from error


def specs_of(namespace: Any) -> tuple[Spec, ...]:
    """All that a module or an object offers through its hooks. Raises if any of it is unlawful."""
    version = getattr(namespace, "SAFETY_SB3_API", API_VERSION)
    if version != API_VERSION:
        raise ContractError(
            f"It targets plugin API {version!r}, and this safety_sb3 has API {API_VERSION}. Upgrade the older one."
        )
    # A manager of its own, so that one plugin's fault cannot reach another.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(type("Hooks", (), dict.fromkeys(HOOKS, pluggy.HookspecMarker(GROUP)(lambda: None))))
    manager.register(namespace)
    marked = [caller.name for caller in manager.get_hookcallers(namespace) or ()]
    for name in (*marked, *(name for name in dir(namespace) if name.startswith("safety_sb3_"))):
        if name in marked and name not in HOOKS:
            raise ContractError(f"{name} is not a hook.{did_you_mean(name, HOOKS)} The hooks are {', '.join(HOOKS)}.")
        if name not in marked and callable(getattr(namespace, name)):
            spelling = "" if name in HOOKS else did_you_mean(name, HOOKS)
            raise ContractError(f"{name} is not marked with @safety_sb3.hookimpl.{spelling}")
    if not marked:
        raise ContractError(f"It has no hook. Mark one of {', '.join(HOOKS)} with @safety_sb3.hookimpl.")
    specs = []
    for hook, kind in HOOKS.items():
        for result in getattr(manager.hook, hook)():
            for spec in [result] if isinstance(result, kind) else result:
                if not isinstance(spec, kind):
                    raise ContractError(f"{hook} gave {spec!r}. Return a list of safety_sb3.{kind.__name__}.")
                specs.append(_lawful(spec))
    return tuple(specs)


def _lawful(spec: Any) -> Spec:
    pattern, rule = _NAMES.get(type(spec), (_LOWER, "this name is lower-case words joined by hyphens"))
    if not re.fullmatch(pattern, spec.name):
        raise ContractError(f"{spec.name!r} breaks the naming law: {rule}.")
    if isinstance(spec, ModeSpec) and not re.fullmatch(f"(?!Abstract){_WORD}", spec.prefix):
        raise ContractError(
            f"{spec.prefix!r} breaks the naming law: a prefix is one word with a capital, not Abstract."
        )
    if isinstance(spec, AlgorithmSpec) and spec.players not in (1, 2):
        raise ContractError(f"players={spec.players!r} of {spec.name} breaks the naming law: there are 1 or 2.")
    if isinstance(spec.target, str) and not re.fullmatch(_TARGET, spec.target):
        raise ContractError(f"The target of {spec.name} is {spec.target!r}. Write it as 'module:attribute'.")
    return spec
