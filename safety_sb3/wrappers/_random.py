"""Wrappers with random numbers of their own. The env's seed decides them, and the env draws what it would alone."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import Wrapper
from safety_sb3.tensor_env import TensorWrapper
from safety_sb3.wrappers._kinds import wrappers_of


def _own_seed(wrapper: Any, seed: int) -> int:
    """Two wrappers of one env must not draw the same numbers."""
    return derived_seed(seed, 100 + len(wrappers_of(wrapper)))


class RandomWrapper(Wrapper):
    """For a Gymnasium env."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._rng = np.random.default_rng()

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if kwargs.get("seed") is not None:
            self._rng = np.random.default_rng(_own_seed(self, kwargs["seed"]))
        return super().reset(**kwargs)


class TensorRandomWrapper(TensorWrapper):
    """For a tensor env."""

    def __init__(self, venv: Any) -> None:
        super().__init__(venv)
        self._generator = th.Generator(self.device)
        self._generator.seed()

    def seed(self, seed: int | None = None) -> None:
        super().seed(seed)
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(_own_seed(self, seed))
