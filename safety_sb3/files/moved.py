"""Stored files name classes by their modules. This is the one table of those that have moved since."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

MOVED = {
    "safety_sb3.envs.gymnasium_env": "safety_sb3.envs.system",
    "safety_sb3.engine.rollout": "safety_sb3.storage.rollout",
    "safety_sb3.engine.soap": "safety_sb3.updates.soap",
    "safety_sb3.league.two_players": "safety_sb3.engine.two_players",
}
MOVED_WRAPPERS = {f"safety_sb3_zoo{way}behind_filter": "with_filter" for way in (":", ".", ".behind:", ".behind.")}
"""The same for the wrappers that stored recipes name."""


@contextmanager
def old_names() -> Iterator[None]:
    """Let pickle find the moved modules. SB3 calls it itself, and takes no unpickler."""
    added = {old: import_module(new) for old, new in MOVED.items() if old not in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for old in added:
            del sys.modules[old]
