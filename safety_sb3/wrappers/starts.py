"""Start episodes from states of the user's choice."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import Wrapper
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorWrapper
from safety_sb3.wrappers._kinds import Wrappable, arrived_in, described, flags, named_margins, opened, wrappers_of


@described
def with_starts(env: Wrappable, starts: Any, place: Callable[..., Any] | None = None) -> Any:
    """Start every episode from a drawn state. A value is learned only where episodes go, so start widely.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv` without other wrappers.
        starts: A `Box`, to draw from uniformly; an array with a row for each state to choose from; or a function
            `starts(rng, n)` that returns `n` rows from a NumPy generator. None of them should have failed already.
        place: `place(env, state)` puts the unwrapped env, just reset, into a state and returns its observation. For
            a tensor env, `place(env, states, envs)` gets a row for every env, uses those where `envs` is true, and
            returns all observations. By default the env's method `place`, which the reference envs have.

    Returns:
        An env of the same kind. A Gymnasium `reset` that is given `options` keeps the env's own start.
    """
    env = opened(env)
    if isinstance(env, TensorWrapper):
        raise ContractError(f"with_starts would bypass {type(env).__name__}. Apply it before other wrappers.")
    if any(isinstance(wrapper, WithStarts) for wrapper in wrappers_of(env)):
        raise ContractError("The env has its starts from with_starts already. Build it anew with the other starts.")
    base = env if isinstance(env, TensorVecEnv) else env.unwrapped
    place = place or getattr(type(base), "place", None)
    if not callable(place):
        raise ContractError(
            f"{type(base).__name__} has no method place. Pass place=, a function that puts the env into a state and "
            "returns its observation."
        )
    return (TensorStarts if isinstance(env, TensorVecEnv) else WithStarts)(env, _Starts(starts), place)


class _Starts:
    def __init__(self, starts: Any) -> None:
        if isinstance(starts, spaces.Space):
            if not (isinstance(starts, spaces.Box) and starts.is_bounded()):
                raise ContractError(f"starts={starts} cannot be drawn from uniformly. Pass a Box with finite bounds.")
        elif not callable(starts):
            starts = np.array(starts)
            if starts.ndim < 2 or len(starts) == 0:
                raise ContractError(f"starts has the shape {starts.shape}. Pass a row for each state, as [[x, v]].")
        self._starts = starts

    def draw(self, rng: np.random.Generator, n: int) -> np.ndarray:
        starts = self._starts
        if isinstance(starts, spaces.Box):
            return rng.uniform(starts.low, starts.high, (n, *starts.shape))
        if not callable(starts):
            return starts[rng.integers(len(starts), size=n)]
        states = np.array(starts(rng, n))
        if states.ndim < 2 or len(states) != n:
            raise ContractError(
                f"starts(rng, {n}) returned the shape {states.shape}. Return {n} rows, one for each state."
            )
        return states


def _placed(obs: Obs) -> Obs:
    if obs is None:
        raise ContractError("place returned None. Return the observation of the new state.")
    return obs


class WithStarts(Wrapper):
    """`with_starts` on a Gymnasium env."""

    def __init__(self, env: Any, starts: _Starts, place: Callable[..., Any]) -> None:
        super().__init__(env)
        self._starts, self._place = starts, place
        self.next_start: np.ndarray | None = None

    def _draw_start(self) -> np.ndarray:
        chosen, self.next_start = self.next_start, None
        return self._starts.draw(self.unwrapped.np_random, 1)[0] if chosen is None else chosen

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        base = self.unwrapped
        reset = base.reset

        def reset_and_place(**kwargs: Any) -> tuple[Any, dict[str, Any]]:
            # The env's info is dropped, since it speaks of the start that is replaced.
            reset(**kwargs)
            obs = _placed(self._place(base, self._draw_start()))
            space = base.observation_space
            return np.asarray(obs, space.dtype) if isinstance(space, spaces.Box) else obs, {}

        # Placed under all wrappers, so that they treat this observation as they treat any other.
        with swapped(base, reset=reset if kwargs.get("options") else reset_and_place):
            return self.env.reset(**kwargs)


class TensorStarts(TensorWrapper):
    """`with_starts` on a tensor env."""

    def __init__(self, venv: Any, starts: _Starts, place: Callable[..., Any]) -> None:
        super().__init__(venv)
        self._starts, self._place, self._rng = starts, place, np.random.default_rng()

    def seed(self, seed: int | None = None) -> None:
        super().seed(seed)
        self._rng = np.random.default_rng(seed)

    def _start(self, envs: th.Tensor) -> Obs:
        states = th.as_tensor(self._starts.draw(self._rng, self.num_envs), dtype=th.float32, device=self.device)
        return _placed(self._place(self.venv, states, envs))

    def reset(self) -> Obs:
        self.venv.reset()
        return self._start(th.ones(self.num_envs, dtype=th.bool, device=self.device))

    def reset_where(self, envs: th.Tensor) -> Obs:
        self.venv.reset_where(envs)
        return self._start(envs)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        obs, g, raw_dones, timeouts, l_x = super().step_tensor(actions)
        dones = flags(self, "dones", raw_dones)
        if (margins := named_margins(self.venv)) is not None:
            self.margins = margins
        if dones.any():
            # Placing may overwrite the env's own tensors.
            g, timeouts, l_x = g.clone(), timeouts.clone(), None if l_x is None else l_x.clone()
            self.final_obs = None if self.final_obs is None else arrived_in(self, obs, dones)
            obs = self._start(dones)
        return obs, g, dones, timeouts, l_x
