"""A learner's keywords, which are spread over its own classes and its SB3 parent."""

import inspect
from collections.abc import Callable
from typing import Any


def keywords_of(cls: type) -> list[str]:
    """The constructor's parameters: ours, down to and including the SB3 parent's."""
    names: list[str] = []
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if parameters[-1].kind != parameters[-1].VAR_KEYWORD:
                break
    return list(dict.fromkeys(names))


def with_defaults(
    learner: Any, parent: Callable[..., None], given: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """The arguments for the `parent` constructor. A default for one of our own keywords is set on the learner."""
    theirs = inspect.signature(parent).parameters
    for name in (defaults.keys() - theirs.keys()) & set(keywords_of(type(learner))):
        # The subclass has stored it already, as None if it was left out.
        if getattr(learner, name, None) is None:
            setattr(learner, name, defaults[name])
    usable = {name: value for name, value in defaults.items() if name in theirs}
    return usable | given | {"policy_kwargs": defaults["policy_kwargs"] | given["policy_kwargs"]}
