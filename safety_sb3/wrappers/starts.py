"""Start episodes from states of the user's choice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3.errors import ContractError
from safety_sb3.tensor_env import TensorWrapper
from safety_sb3.wrappers._layer import Layer, Wrappable, described, wrappers_of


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
    if isinstance(starts, spaces.Space):
        if not (isinstance(starts, spaces.Box) and starts.is_bounded()):
            raise ContractError(f"starts={starts} cannot be drawn from uniformly. Pass a Box with finite bounds.")
    elif not callable(starts):
        starts = np.array(starts)
        if starts.ndim < 2 or len(starts) == 0:
            raise ContractError(f"starts has the shape {starts.shape}. Pass a row for each state, as [[x, v]].")
    return WithStarts.around(env, starts, place)


def _draw(starts: Any, rng: np.random.Generator, n: int) -> np.ndarray:
    if isinstance(starts, spaces.Box):
        return rng.uniform(starts.low, starts.high, (n, *starts.shape))
    if not callable(starts):
        return starts[rng.integers(len(starts), size=n)]
    states = np.array(starts(rng, n))
    if states.ndim < 2 or len(states) != n:
        raise ContractError(f"starts(rng, {n}) returned the shape {states.shape}. Return {n} rows, one for each state.")
    return states


class WithStarts(Layer):
    """What `with_starts` returns. A tensor env is placed after each reset, and a Gymnasium env within its own."""

    next_start: np.ndarray | None = None
    """On a Gymnasium env, the state that the next reset takes in place of a drawn one."""

    def __init__(self, env: Any, starts: Any, place: Any) -> None:
        super().__init__(env)
        if isinstance(env, TensorWrapper):
            raise ContractError(f"with_starts would bypass {type(env).__name__}. Apply it before other wrappers.")
        if any(isinstance(wrapper, WithStarts) for wrapper in wrappers_of(env)):
            raise ContractError("The env has its starts from with_starts already. Build it anew with the other starts.")
        self._starts = starts
        self._place: Any = place or getattr(type(self.unwrapped), "place", None)
        if not callable(self._place):
            raise ContractError(
                f"{type(self.unwrapped).__name__} has no method place. Pass place=, a function that puts the env into "
                "a state and returns its observation."
            )
        self._reseed(None)

    def _reseed(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed) if self._rows else None

    def _placed(self, *args: Any) -> Obs:
        if (obs := self._place(self.unwrapped, *args)) is None:
            raise ContractError("place returned None. Return the observation of the new state.")
        return obs

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        if self._rows and envs.any():
            return self._placed(self._array(_draw(self._starts, self._rng, *self._rows)), envs.clone())
        return obs

    def _reset_and_place(self, reset: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # The env's info is dropped, since it speaks of the start that is replaced.
        reset(**kwargs)
        base, chosen, self.next_start = self.unwrapped, self.next_start, None
        obs = self._placed(_draw(self._starts, base.np_random, 1)[0] if chosen is None else np.array(chosen))
        space = base.observation_space
        return np.asarray(obs, space.dtype) if isinstance(space, spaces.Box) else obs, {}

    def reset(self, **kwargs: Any) -> Any:
        reset = super().reset  # type: ignore[misc]
        if self._rows or kwargs.get("options"):
            return reset(**kwargs)
        # Placed under all wrappers, so that they treat this observation as they treat any other.
        with swapped(self.unwrapped, reset=partial(self._reset_and_place, self.unwrapped.reset)):
            return reset(**kwargs)
