"""The sizes that `safety_sb3.load` accepts. A file that asks for more is refused before that is allocated."""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch as th
from gymnasium import spaces
from torch.nn.modules.module import register_module_parameter_registration_hook

from safety_sb3._observations import parts
from safety_sb3.errors import ContractError

MAX_BYTES = 2**32
"""The default for a checkpoint's unpacked size."""
MANIFEST_BYTES = 2**26
MANIFEST_VALUES, MANIFEST_LISTS = 2**23, 2**20
TEXT_LENGTH, AXES = 4096, 32
"""For each text and each array of a manifest."""
ENTRIES = 2**26
"""For each space, and for all arrays of a manifest together."""
ENVS = 2**20
BUFFER_STEPS = 10**9
ROLLOUT_STEPS = 10**8
TIME_SCALE = 1000


def require_within(what: str, size: float, limit: int, remedy: str = "Use another copy of the checkpoint.") -> None:
    """Refuse a size outside the limit."""
    if not 0 <= size <= limit:
        raise ContractError(f"The checkpoint gives {what} as {size:,}, and the limit is {limit:,}. {remedy}")


def _contents(data: Any) -> Iterator[Any]:
    """`data`, and everything in its nested lists and dicts."""
    waiting, seen = [data], set()
    while waiting:
        yield (item := waiting.pop())
        if isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            waiting += item.values() if isinstance(item, Mapping) else item


def parsed_manifest(text: bytes) -> Any:
    """A manifest's data. Its values are counted before any is built."""
    require_within("its manifest's values", text.count(b","), MANIFEST_VALUES)
    require_within("its manifest's lists and mappings", text.count(b"[") + text.count(b"{"), MANIFEST_LISTS)

    def checked(mapping: dict[str, Any]) -> dict[str, Any]:
        texts = [*mapping, *(value for value in mapping.values() if isinstance(value, str))]
        require_within("a text's length", max(map(len, texts), default=0), TEXT_LENGTH)
        return mapping

    return json.loads(text, object_hook=checked, parse_int=_short_int)


def _short_int(digits: str) -> int:
    # Python's integers have no end, and multiplying long ones takes quadratic time. Any `int(a float)` fits.
    require_within("a number's digits", len(digits), 400)
    return int(digits)


def check_arrays(manifest: dict[str, Any]) -> None:
    """Before decoding, which spreads one stored number over a whole array."""
    shapes = [item["shape"] for item in _contents(manifest) if isinstance(item, dict) and "array" in item]
    require_within("an array's axes", max(map(len, shapes), default=0), AXES)
    require_within("its arrays' entries", sum(math.prod(max(1, abs(n)) for n in shape) for shape in shapes), ENTRIES)


def check_spaces(*all_spaces: spaces.Space) -> None:
    """After decoding: a discrete space takes no room itself, but its one-hot rows do."""
    for space in all_spaces:
        sizes = [
            part.nvec.sum(dtype=float) if hasattr(part, "nvec") else spaces.flatdim(part)
            for part in parts(space).values()
        ]
        require_within("a space's entries", sum(map(int, sizes)), ENTRIES)


def check_counts(settings: dict[str, Any], n_envs: int) -> None:
    """The settings that size buffers."""
    require_within("n_envs", n_envs, ENVS)
    require_within("n_steps × n_envs", settings.get("n_steps", 1) * float(n_envs), ROLLOUT_STEPS)
    for name in ("buffer_size", "batch_size"):
        require_within(name, settings.get(name) or 0, BUFFER_STEPS)


def check_tensors(data: Any, max_bytes: int) -> None:
    """A stored tensor can be a huge view of a few bytes."""
    sizes = [item.numel() * item.element_size() for item in _contents(data) if isinstance(item, th.Tensor)]
    require_within("its tensors' bytes", sum(sizes), max_bytes, "If that is right, pass a higher max_bytes.")


@contextmanager
def networks_within(stored_bytes: int) -> Iterator[None]:
    """Stop this thread from building networks that the stored weights could not fill.

    A layer registers its parameters before it writes to them, so a huge one has taken no memory yet.
    """
    thread, total, limit = threading.get_ident(), 0, 2 * stored_bytes

    def count(_module: Any, _name: str, parameter: th.Tensor | None) -> None:
        nonlocal total
        if parameter is not None and threading.get_ident() == thread:
            # Even an empty tensor takes room in a file, so countless tiny layers are stopped too.
            total += 100 + parameter.numel() * parameter.element_size()
            require_within("its networks' bytes", total, limit, "That is twice its stored weights. Use another copy.")

    with register_module_parameter_registration_hook(count):
        yield
