"""The library's exceptions."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any

NO_MARGIN = "reward_is_no_margin"
"""The key of an info, or the attribute of a tensor env, by which `with_filter` has a port refuse its reward as one."""


class ContractError(ValueError):
    """An environment, a setting or a file would give a wrong result. The message names the cause and the remedy."""


class CertificationError(ContractError):
    """No threshold could be proved. The message says what was seen, and what would suffice.

    Attributes:
        shield: From `protect`, the best filter so far, which has no certificate; None if there is none yet.
        report: From `protect`, the `ProtectionReport` on that filter.
    """

    shield: Any = None
    report: Any = None


class LostEpisodesError(CertificationError):
    """Most of the failures that prevent a certificate are episodes that the simulator lost."""

    REMEDY = (
        "Lost episodes prevent a certificate, and no filter can help. Mend the simulator, or pass a larger epsilon."
    )


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the `known` names nearest to `name`; empty if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(repr(by_lower[match]) for match in near)}?" if near else ""


def require_counts(lowest: int = 1, /, **keywords: int | None) -> None:
    """Refuse any keyword that is neither None nor a whole number of at least `lowest`."""
    for name, value in keywords.items():
        if value is not None and (value < lowest or value % 1):
            raise ContractError(f"{name}={value} is not usable. Pass a whole number, {lowest} or more.")


def require_extra(what: str, extra: str, *modules: str) -> None:
    """Refuse `what`, with the install command, unless the modules of an extra can be imported."""
    try:
        for module in modules:
            import_module(module)
    except ImportError as error:
        raise ContractError(
            f"{what} needs the {extra} extra ({error}). In a clone of safety_sb3, run: pip install '.[{extra}]'"
        ) from error


def one_line(error: BaseException) -> str:
    """An exception's message on one line, after its class unless the message is written for users."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    text = " ".join(str(error).split())
    return text if isinstance(error, ContractError | OSError) else f"{type(error).__name__}: {text}"
