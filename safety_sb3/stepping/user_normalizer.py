"""The statistics of a `VecNormalize` or `TensorVecNormalize` that the user put around the env.

A model trained behind one only makes sense with them, so they are saved with it and applied exactly once.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch as th
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from safety_sb3._moments import RunningMoments, never_varied, within_range
from safety_sb3._observations import WHOLE, Obs, device_of, from_parts, parts, to_device
from safety_sb3._swap import swapped
from safety_sb3._torch import widest_float
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import BatchedEnv, layers
from safety_sb3.tensor_env import TensorVecEnv, TensorVecNormalize

Normalizer: TypeAlias = VecNormalize | TensorVecNormalize
Statistics: TypeAlias = dict[str, Any]
"""Plain data, the same for both wrappers."""


def find_normalizer(env: BatchedEnv | None) -> Normalizer | None:
    """The outermost normalising wrapper of an env."""
    return None if env is None else next((layer for layer in layers(env) if isinstance(layer, Normalizer)), None)


def statistics_of(wrapper: Normalizer | None) -> Statistics | None:
    """What a wrapper does to observations; None if it does nothing."""
    if wrapper is None or not wrapper.norm_obs:
        return None
    moments = {
        key: {"mean": rms.mean.tolist(), "var": rms.var.tolist(), "count": float(rms.count)}
        for key, rms in parts(wrapper.obs_rms).items()
    }
    return {"clip_obs": float(wrapper.clip_obs), "epsilon": float(wrapper.epsilon), "moments": moments}


def as_given(wrapper: Normalizer, obs: Obs, original: Obs) -> Obs:
    """`obs` with each part that the wrapper standardised taken from `original`, whose images may be transposed."""
    keys = parts(wrapper.obs_rms) if wrapper.norm_obs else {}
    return from_parts({**parts(obs), **{key: parts(original)[key] for key in keys}}, obs)


def in_env_units(env: BatchedEnv) -> Callable[[Obs], Obs]:
    """From the env's latest observations to what they were before its normalising wrapper, if that can be undone."""
    wrapper = find_normalizer(env)
    if wrapper is None or not _fits(statistics_of(wrapper), env.observation_space, 0):
        return lambda obs: obs
    return lambda obs: to_device(as_given(wrapper, obs, wrapper.get_original_obs()), device_of(obs))


def _fits(statistics: Statistics | None, obs: Obs, batch_axes: int) -> bool:
    return statistics is not None and all(
        key in parts(obs) and parts(obs)[key].shape[batch_axes:] == np.shape(saved["mean"])
        for key, saved in statistics["moments"].items()
    )


def standardized(obs: Obs, statistics: Statistics | None) -> Obs:
    """What a wrapper with these statistics, if any, would make of a batch of tensors, `without_constants`."""
    if statistics is None:
        return obs
    if not _fits(statistics, obs, 1):
        raise ContractError(
            "The model was trained with a wrapper that reshapes observations outside its normalising one, so its "
            "statistics cannot be applied here. Train it with the normalising wrapper outermost, or without one."
        )
    result, clip = dict(parts(obs)), statistics["clip_obs"]
    for key, saved in statistics["moments"].items():
        device = result[key].device
        mean, var = (th.tensor(saved[name], dtype=widest_float(device), device=device) for name in ("mean", "var"))
        result[key] = ((result[key] - mean) / (var + statistics["epsilon"]).sqrt()).clamp(-clip, clip).float()
    return without_constants(from_parts(result, obs), statistics)


def without_constants(obs: Obs, statistics: Statistics | None) -> Obs:
    """Standardised observations, with 0 for each entry that never varied: the networks know nothing of its effect."""
    if statistics is None or not _fits(statistics, obs, 1):
        return obs
    result = dict(parts(obs))
    for key, saved in statistics["moments"].items():
        if (constant := never_varied(saved)).any():
            result[key] = result[key] * th.as_tensor(~constant, device=result[key].device)
    return from_parts(result, obs)


def ranges(obs: Obs, statistics: Statistics | None) -> list[th.Tensor]:
    """For each part that a wrapper's statistics have measured, which rows in the env's units lie within them."""
    if statistics is None or not _fits(statistics, obs, 1):
        return []
    checks = []
    for key, saved in statistics["moments"].items():
        part, moments = parts(obs)[key], (saved["mean"], saved["var"] * ~never_varied(saved))
        if saved["count"] > 1:
            checks.append(
                within_range(part, *(th.tensor(one, dtype=th.float32, device=part.device) for one in moments))
            )
    return checks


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
    if not _fits(statistics, env.observation_space, 0):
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
    with nullcontext() if wrapper is None else swapped(wrapper, **settings):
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
