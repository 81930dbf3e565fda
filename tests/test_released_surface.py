"""A program written against a release keeps working: its names, arguments, defaults and flags are all there."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests import surface

RELEASES = sorted((Path(__file__).parent / "data" / "surfaces").glob("*.json"))


def broken_calls(old, new):
    """The parameters of `old` that a call could no longer use as it did, and the new ones that it would lack."""

    def positional(names):
        return next((names[:i] for i, name in enumerate(names) if name[0] == "*"), names)

    def is_served(name, offered):
        return name in offered or any(other.startswith(f"{name}=") for other in offered)

    places = positional(new)
    moved = [name for i, name in enumerate(positional(old)) if not is_served(name, places[i : i + 1])]
    gone = [name for name in old if name not in ("*", "/") and not is_served(name, new)]
    return sorted({*moved, *gone, *(name for name in new if name.isidentifier() and name not in old)})


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["a", "b=1", "c=2", "*", "d=3", "e=4"], []),
        (["a=0", "b=1", "d=3"], []),
        (["a", "c=2", "b=1", "*", "d=3"], ["b=1"]),
        (["a", "b=2", "*", "d=3"], ["b=1"]),
        (["a", "b=1", "*", "e"], ["d=3", "e"]),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert broken_calls(["a", "b=1", "*", "d=3"], new) == broken


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_take_the_same_calls(release):
    released, breaks = json.loads(release.read_text()), {}
    for path, index in released["names"].items():
        now = surface.describe(resolve_name(path))
        for member, parameters in released["descriptions"][index].items():
            if broken := broken_calls(parameters, now[member]) if member in now else "missing":
                breaks[f"{path} {member}"] = broken
    assert breaks == {}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_commands_take_the_same_flags(release):
    released, now = json.loads(release.read_text())["commands"], surface.commands()
    assert {name: lost for name, flags in released.items() if (lost := set(flags) - set(now[name]))} == {}
