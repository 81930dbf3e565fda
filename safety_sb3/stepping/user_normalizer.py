"""The statistics of a `VecNormalize` or `TensorVecNormalize` that the user put around the env.

A model trained behind one only makes sense with them, so they are saved with it and applied exactly once.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch as th
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from safety_sb3._moments import RunningMoments, never_varied
from safety_sb3._observations import WHOLE, Obs, from_parts, parts
from safety_sb3._swap import swapped
from safety_sb3._torch import widest_float
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import BatchedEnv, layers
from safety_sb3.tensor_env import TensorVecEnv, TensorVecNormalize

Normalizer: TypeAlias = VecNormalize | TensorVecNormalize
Statistics: TypeAlias = dict[str, Any]
"""Plain data, the same for both wrappers."""
_BYPASSED: list[int] = []
"""The wrappers that `observed_with` has turned off for now."""


def find_normalizer(env: BatchedEnv | None) -> Normalizer | None:
    """The outermost normalising wrapper of an env."""
    wrappers = [] if env is None else [layer for layer in layers(env) if isinstance(layer, Normalizer)]
    if any(wrapper.norm_obs for wrapper in wrappers[1:]):
        raise ContractError(
            "The env has two normalising wrappers, and a model keeps the statistics of the outer one only. Remove one. "
            "VecNormalize.load adds a wrapper itself, so give it the bare env."
        )
    return next(iter(wrappers), None)


def statistics_of(wrapper: Normalizer | None) -> Statistics | None:
    """What a wrapper does to observations; None if it does nothing."""
    if wrapper is None or not wrapper.norm_obs:
        return None
    moments = {
        key: {"mean": rms.mean.tolist(), "var": rms.var.tolist(), "count": float(rms.count)}
        for key, rms in parts(wrapper.obs_rms).items()
    }
    return {"clip_obs": float(wrapper.clip_obs), "epsilon": float(wrapper.epsilon), "moments": moments}


def statistics_alone(wrapper: Normalizer) -> Any:
    """A copy of all that `learned_behind` reads."""
    return deepcopy(_as_in_training(wrapper))


def learned_behind(wrapper: Normalizer | None) -> Statistics | None:
    """`statistics_of`, for a model that was trained behind it. They stay while a tool plays with it turned off."""
    return None if wrapper is None else statistics_of(_as_in_training(wrapper))


def _as_in_training(wrapper: Normalizer) -> Any:
    own = {name: vars(wrapper).get(name) for name in ("obs_rms", "clip_obs", "epsilon")}
    return SimpleNamespace(**own, norm_obs=wrapper.norm_obs or id(wrapper) in _BYPASSED)


def as_given(wrapper: Normalizer, obs: Obs, original: Obs) -> Obs:
    """`obs` with each part that the wrapper standardised taken from `original`, whose images may be transposed."""
    keys = parts(wrapper.obs_rms) if wrapper.norm_obs else {}
    return from_parts({**parts(obs), **{key: parts(original)[key] for key in keys}}, obs)


def in_env_units(wrapper: Normalizer | None, obs: Obs) -> Obs:
    """The latest batch of tensors as it was before the wrapper, unless another wrapper has reshaped it since."""
    if wrapper is None or not wrapper.norm_obs:
        return obs
    before, after = parts(wrapper.get_original_obs()), parts(obs)
    if any(key not in after or after[key].shape != before[key].shape for key in parts(wrapper.obs_rms)):
        return obs
    return from_parts({**after, **{key: th.as_tensor(before[key]).clone() for key in parts(wrapper.obs_rms)}}, obs)


def fits(statistics: Statistics | None, obs: Obs, batch_axes: int = 0) -> bool:
    """Whether there are statistics, and they have the shapes of this space or of these observations."""
    return statistics is not None and all(
        key in parts(obs) and parts(obs)[key].shape[batch_axes:] == np.shape(saved["mean"])
        for key, saved in statistics["moments"].items()
    )


def _mapped(obs: Obs, statistics: Any, function: Callable[[th.Tensor, th.Tensor, th.Tensor], th.Tensor]) -> Obs:
    """Apply a function of a part, its mean and its deviation. That is infinite for an entry that never varied."""
    result = dict(parts(obs))
    for key, saved in statistics["moments"].items() if fits(statistics, obs, 1) else ():
        deviation = np.where(never_varied(saved), np.inf, np.sqrt(np.add(saved["var"], statistics["epsilon"])))
        like: Any = {"dtype": widest_float(result[key].device), "device": result[key].device}
        result[key] = function(result[key], th.tensor(saved["mean"], **like), th.tensor(deviation, **like))
    return from_parts(result, obs)


def standardized(obs: Obs, statistics: Statistics | None) -> Obs:
    """What the wrapper would make of a batch of tensors, but with 0 for each entry that never varied."""
    if statistics is None:
        return obs
    clip = statistics["clip_obs"]
    return _mapped(obs, statistics, lambda part, mean, std: ((part - mean) / std).clamp(-clip, clip).float())


def unstandardized(obs: Obs, statistics: Statistics | None) -> Obs:
    """The inverse of `standardized`. A clipped entry could be anywhere, so it is put beyond the range's usual edge."""
    if statistics is None:
        return obs

    def restored(part: th.Tensor, mean: th.Tensor, std: th.Tensor) -> th.Tensor:
        is_clipped = part.abs() >= statistics["clip_obs"]
        return mean + part * th.where(std.isinf(), is_clipped * (1 + mean.abs()), std * (1 + 1e-3 * is_clipped))

    return _mapped(obs, statistics, restored)


def _attributes(wrapper: Normalizer, statistics: Statistics) -> dict[str, Any]:
    moments = {}
    for key, saved in statistics["moments"].items():
        mean, var = np.array(saved["mean"]), np.array(saved["var"])
        rms: Any
        if isinstance(wrapper, VecNormalize):
            rms = RunningMeanStd()
            rms.mean, rms.var = mean, var
        else:
            rms = RunningMoments(mean.shape, wrapper.device)
            rms.mean, rms.var = (th.as_tensor(moment).to(rms.mean) for moment in (mean, var))
        rms.count, moments[key] = saved["count"], rms
    settings = {"clip_obs": statistics["clip_obs"], "epsilon": statistics["epsilon"]}
    return {"obs_rms": from_parts(moments, wrapper.observation_space), **settings}


def _wrap(env: BatchedEnv, statistics: Statistics) -> Normalizer:
    if not fits(statistics, env.observation_space):
        shapes = ", ".join(str(np.shape(saved["mean"])) for saved in statistics["moments"].values())
        raise ContractError(
            f"The model's normalising wrapper saw observations of shape {shapes}, and this env gives "
            f"{env.observation_space}. Wrap it as it was wrapped for training, normaliser included."
        )
    keys = None if WHOLE in statistics["moments"] else list(statistics["moments"])
    if isinstance(env, TensorVecEnv):
        return TensorVecNormalize(env, norm_obs_keys=keys)
    return VecNormalize(env, norm_reward=False, norm_obs_keys=keys)


def restore_statistics(env: BatchedEnv, statistics: Statistics) -> BatchedEnv:
    """The env to go on training with: its wrapper, which is added if it is missing, gets the model's statistics."""
    wrapper = find_normalizer(env)
    if wrapper is None or not wrapper.norm_obs:
        env = wrapper = _wrap(env, statistics)
    vars(wrapper).update(_attributes(wrapper, statistics))
    return env


@contextmanager
def observed_with(env: BatchedEnv, statistics: Statistics | None) -> Iterator[BatchedEnv]:
    """The env with these statistics frozen in place of its own, and with its rewards left as they are."""
    wrapper = find_normalizer(env)
    if statistics is not None and (wrapper is None or not wrapper.norm_obs):
        with observed_with(env, None), observed_with(outer := _wrap(env, statistics), statistics):
            yield outer
        return
    settings = {"norm_obs": False} if wrapper is None or statistics is None else _attributes(wrapper, statistics)
    settings |= {"training": False} | ({"norm_reward": False} if isinstance(wrapper, VecNormalize) else {})
    # The wrapper is the user's and may lie under others, so it is borrowed where it is.
    with ExitStack() as stack:
        if wrapper is not None:
            if statistics is None and wrapper.norm_obs:
                _BYPASSED.append(id(wrapper))
                stack.callback(_BYPASSED.remove, id(wrapper))
            stack.enter_context(swapped(wrapper, **settings))
        yield env


def undone_on_refusal(wrapper: Normalizer | None) -> AbstractContextManager[None]:
    """SB3's `VecNormalize` takes a NaN into its statistics before a port can refuse it. This takes it out again."""
    return _restored_on_refusal(wrapper) if isinstance(wrapper, VecNormalize) else nullcontext()


@contextmanager
def _restored_on_refusal(wrapper: VecNormalize) -> Iterator[None]:
    # An update replaces the arrays and does not write into them.
    before = [(rms, dict(vars(rms))) for rms in (*parts(vars(wrapper).get("obs_rms", {})).values(), wrapper.ret_rms)]
    try:
        yield
    except ContractError:
        for rms, attributes in before:
            vars(rms).update(attributes)
        raise
