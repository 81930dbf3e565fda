"""Keys of a Dict observation that only the critic sees."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, parts, storage_dtype
from safety_sb3.errors import ContractError, did_you_mean


def as_keys(given: Any, space: spaces.Space) -> tuple[str, ...]:
    """`critic_only`, checked against the observations."""
    keys = (given,) if isinstance(given, str) else tuple(given or ())
    if keys and not isinstance(space, spaces.Dict):
        raise ContractError(f"critic_only names keys of a Dict observation, but the env has {space}. Give it a Dict.")
    for key in keys:
        if key not in (known := list(parts(space))):
            raise ContractError(f"critic_only names {key!r}, which is none of {known}.{did_you_mean(str(key), known)}")
    if keys and set(keys) == set(parts(space)):
        raise ContractError(f"critic_only={keys} leaves the actor nothing to see. Take a key out.")
    return keys


def without(space: spaces.Space, keys: Sequence[str]) -> spaces.Space:
    """The space without these keys."""
    if not (keys and isinstance(space, spaces.Dict)):
        return space
    return spaces.Dict([(key, part) for key, part in space.spaces.items() if key not in keys])


def hide_from(actor: Any, keys: Sequence[str]) -> None:
    """Make an actor's own feature extractor get zeros for these keys. Call it after the normaliser has its hook."""
    extractor = getattr(actor, "pi_features_extractor", actor.features_extractor)
    extractor.register_forward_pre_hook(partial(_zeroed, tuple(keys)))


def _zeroed(keys: Sequence[str], _extractor: Any, inputs: tuple[Obs, ...]) -> tuple[Obs, ...]:
    return inputs[0] | {key: th.zeros_like(inputs[0][key]) for key in keys}, *inputs[1:]


def padded(obs: Obs, space: spaces.Space, keys: Sequence[str]) -> Obs:
    """A batch for an actor, with zeros for these keys, whether or not it has them."""
    if not keys:
        return obs
    first = next(iter(obs.values()))
    hidden = {key: parts(space)[key] for key in keys}
    return obs | {
        key: first.new_zeros(first.shape[0], *own.shape, dtype=storage_dtype(own)) for key, own in hidden.items()
    }


def require_present(obs: Obs, keys: Sequence[str]) -> None:
    """Refuse a batch that the critic cannot judge."""
    if missing := [key for key in keys if key not in obs]:
        raise ContractError(
            f"The critic reads {missing}, which this observation lacks. Pass them, or fit a value that does without: "
            "safety_sb3.refine(model, env)."
        )
