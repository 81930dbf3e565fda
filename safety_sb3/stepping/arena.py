"""An env made ready for evaluation, and given back as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv

from safety_sb3._torch import outside_inference_mode
from safety_sb3.stepping.batching import BatchedEnv, as_batch, layers
from safety_sb3.stepping.user_normalizer import Statistics, observed_with
from safety_sb3.tensor_env import TensorVecEnv


@contextmanager
def arena(env: Any, n_episodes: int, statistics: Statistics | None, seed: int | None) -> Iterator[BatchedEnv]:
    """The env as a batch that observes through `statistics`. With a seed, the global generators are restored after."""
    with ExitStack() as stack:
        if callable(env):
            env = stack.enter_context(closing(env()))
        # An env that was built in inference mode cannot be stepped outside it. Any other must stay usable there.
        if not (isinstance(env, TensorVecEnv) and _has_inference_tensors(env)):
            stack.enter_context(outside_inference_mode())
        if isinstance(env, str):
            env = stack.enter_context(closing(DummyVecEnv([partial(gym.make, env)] * min(n_episodes, 32))))
        batch = stack.enter_context(observed_with(as_batch(env, monitor_wrapper=False), statistics))
        if seed is not None:
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(th.random.fork_rng(devices=range(th.cuda.device_count())))
            reseed(batch, seed)
        yield batch


def _has_inference_tensors(env: TensorVecEnv) -> bool:
    return any(isinstance(x, th.Tensor) and x.is_inference() for layer in layers(env) for x in vars(layer).values())


def reseed(env: BatchedEnv, seed: int, globally: int | None = None) -> None:
    """Seed the env, and the global generators that it may draw from, by default with the same number."""
    th.manual_seed(seed if globally is None else globally)
    np.random.seed(seed if globally is None else globally)
    env.seed(seed)


def derived_seed(seed: int, purpose: int) -> int:
    """A seed whose stream is independent of `seed`'s own, and of those for other purposes."""
    return int(np.random.SeedSequence([seed, purpose]).generate_state(1)[0] >> 2)
