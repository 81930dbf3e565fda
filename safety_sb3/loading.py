"""Open a checkpoint without knowing its class."""

import pkgutil
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.utils import get_device

from safety_sb3._torch import making_float32, outside_inference_mode
from safety_sb3.errors import ContractError
from safety_sb3.files.archive import open_checkpoint
from safety_sb3.files.atomic import File
from safety_sb3.files.limits import MAX_BYTES
from safety_sb3.registry import get_learner, list_learners, require_plugins
from safety_sb3.stepping.batching import AnyEnv, as_batch, device_for
from safety_sb3.two_stage import stages_from


def load(
    path: File,
    env: AnyEnv | None = None,
    device: th.device | str = "auto",
    *,
    trusted: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """Rebuild a saved learner from its manifest and tensors. Nothing that the file names is imported or run.

    Args:
        path: A file written by a learner's `save`, or an open binary file.
        env: An env of either kind to go on learning with. `value` and `predict` need none.
        device: Where the networks go; by default a tensor env's device, else a GPU if there is one.
        trusted: Allows a model with code in it, such as a lambda, a custom policy or a subclass, to be opened with
            pickle. That can run anything, so pass it only for your own files.
        max_bytes: The largest unpacked size that is opened; 4 GiB by default.

    Returns:
        The learner, or a `TwoStageController` if the file holds one.
    """
    return load_with_settings(path, env, device, {}, trusted=trusted, max_bytes=max_bytes)


@outside_inference_mode()
@making_float32()
def load_with_settings(
    path: File,
    env: AnyEnv | None,
    device: th.device | str,
    settings: dict[str, dict[str, Any]],
    *,
    trusted: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """`load`, for a caller that has the settings which hold code, by the learner's name, and so needs no pickle."""
    batch = None if env is None else as_batch(env)
    device = get_device(device_for(batch, device))
    with open_checkpoint(path, max_bytes) as checkpoint:
        manifest = checkpoint.manifest
        if "two_stage" in manifest:
            if env is not None:
                raise ContractError(f"{path} holds a two-stage controller, which does not learn on. Leave env out.")
            stage = partial(
                load_with_settings, env=None, device=device, settings=settings, trusted=trusted, max_bytes=max_bytes
            )
            return stages_from(checkpoint, stage)
        is_known = manifest["learner"] in list_learners()
        if not is_known:
            require_plugins(manifest["plugins"], f"{path} holds a {manifest['learner']}, which")
        cls: Any = get_learner(manifest["learner"]) if is_known else object
        # The learner's runnable Abstract class behaves the same, so any of its ancestors will do.
        names = [
            f"safety_sb3:{manifest['learner']}",
            *(f"{base.__module__}:{base.__qualname__}" for base in cls.__mro__),
        ]
        is_registered = is_known and manifest["class"] in names
        custom = manifest["custom_settings"] if is_registered else [f"the class {manifest['class']}"]
        if set(custom) <= (given := settings.get(manifest["learner"], {})).keys():
            return cls._from_checkpoint(checkpoint, batch, device, {name: given[name] for name in custom})
    if not trusted:
        raise ContractError(
            f"{path} needs code that is not part of safety_sb3: {', '.join(custom)}. "
            "If you trust the file, pass trusted=True or --trusted, which opens it with pickle."
        )
    return (cls if is_registered else pkgutil.resolve_name(manifest["class"])).load(path, batch, device)
