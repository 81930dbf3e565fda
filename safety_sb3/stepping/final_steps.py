"""An episode's last step, from an env that returns one array or one info and goes on changing it.

SB3's vector envs keep what the step returned, and then reset the env, which overwrites it.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from safety_sb3.stepping.batching import layers


def keeping_final_steps(env: VecEnv) -> Callable[[np.ndarray], Any]:
    """The env's `step`, with what ends an episode copied before the reset."""
    inner = layers(env)[-1]
    if not isinstance(inner, DummyVecEnv | SubprocVecEnv):
        return env.step
    name = "envs" if isinstance(inner, DummyVecEnv) else "remotes"

    def step(actions: np.ndarray) -> Any:
        own, stepping = getattr(inner, name), list[_Pipe]()
        # Only for the step, so that the user finds their own envs there at any other time.
        setattr(inner, name, [_Copying(one) if name == "envs" else _Pipe(one, stepping) for one in own])
        try:
            return env.step(actions)
        finally:
            setattr(inner, name, own)

    return step


class _Copying:
    def __init__(self, env: Any) -> None:
        self._env = env

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        # The next env may write into the same info.
        return deepcopy(result) if result[2] or result[3] else (*result[:4], dict(result[4]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _Pipe:
    """To a worker of a `SubprocVecEnv`. It asks for the step and the reset apart, so that the step is sent first."""

    def __init__(self, pipe: Any, stepping: list["_Pipe"]) -> None:
        self._pipe, self._stepping, self._step = pipe, stepping, ()

    def send(self, message: tuple[str, Any]) -> None:
        if message[0] == "step":
            self._stepping.append(self)
            message = "env_method", ("step", (message[1],), {})
        self._pipe.send(message)

    def take_step(self) -> None:
        self._step = _, _, terminated, truncated, _ = self._pipe.recv()
        if terminated or truncated:
            self._pipe.send(("reset", (None, None)))

    def recv(self) -> Any:
        # All resets begin before any is waited for.
        while self._stepping:
            self._stepping.pop(0).take_step()
        if not self._step:
            return self._pipe.recv()
        (obs, reward, terminated, truncated, info), self._step, reset_info = self._step, (), {}
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"], (obs, reset_info) = obs, self._pipe.recv()
        return obs, reward, terminated or truncated, info, reset_info
