"""An episode's last observation, from an env that returns one array and goes on changing it.

SB3's vector envs keep that array, and then reset the env, which overwrites it.
"""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from safety_sb3._observations import parts
from safety_sb3.stepping.batching import layers

_ENOUGH = 10
"""So many final observations that equal the next start are no coincidence."""


def keeping_final_steps(env: VecEnv) -> Callable[[np.ndarray], Any]:
    """The env's `step`, with what ends an episode copied before the reset. In another process, it can only warn."""
    inner = layers(env)[-1]
    if isinstance(inner, SubprocVecEnv):
        return _Watched(env)
    if not isinstance(inner, DummyVecEnv):
        return env.step
    own: list[Any] = []
    copying: list[Any] = []

    def step(actions: np.ndarray) -> Any:
        # Only for the step, so that the user finds their own envs there at any other time.
        if (envs := inner.envs) != own:
            own[:], copying[:] = envs, map(_Copying, envs)
        inner.envs = copying
        try:
            return env.step(actions)
        finally:
            inner.envs = envs

    return step


class _Copying:
    def __init__(self, env: Any) -> None:
        self._env = env

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        return deepcopy(result) if result[2] or result[3] else result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _Watched:
    def __init__(self, env: VecEnv) -> None:
        self._env, self._left = env, _ENOUGH

    def __call__(self, actions: np.ndarray) -> Any:
        obs, _, dones, infos = result = self._env.step(actions)
        for i in np.flatnonzero(dones) if self._left else ():
            # An env that reuses its info loses the entry itself.
            final = infos[i].get("terminal_observation")
            if final is not None and any((part[i] != parts(final)[key]).any() for key, part in parts(obs).items()):
                self._left = 0
                break
            self._left -= 1
            if self._left == 0:
                warnings.warn(
                    "No final observation has differed from the next start, so the env seems to overwrite what it "
                    "returned, and time limits bootstrap from the wrong state. Return a copy from step.",
                    stacklevel=1,
                )
                break
        return result
