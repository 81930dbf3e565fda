"""Controls that act some steps after they are sent."""

from numbers import Integral
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, flat, from_user
from safety_sb3.errors import ContractError
from safety_sb3.stepping.actions import members
from safety_sb3.stepping.memory import LONGEST
from safety_sb3.tensor_env import TensorStep, TensorVecEnv
from safety_sb3.wrappers._kinds import Wrappable, control_space_of, described, flags, opened
from safety_sb3.wrappers._random import RandomWrapper, TensorRandomWrapper


@described
def with_delay(env: Wrappable, steps: int | range | tuple[int, int], initial: Any = None) -> Any:
    """Let each control act some steps after it is sent. Learn with a `history` of at least as many steps.

    The observation does not show the waiting controls. On a game, the disturbance acts at once. `executed_action` is
    dropped, since it would be that of an earlier control: put a filter outside this wrapper.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`.
        steps: The delay, from 0 to 256. A pair `(lowest, highest)`, both included, or a `range` draws one for each
            episode.
        initial: The control that acts until an episode's first one arrives. By default the middle of a Box, and the
            middle one of discrete actions, or the lower of the two.

    Returns:
        An env of the same kind.
    """
    env = opened(env)
    space, delays = control_space_of(env, "with_delay"), _delays(steps)
    given = _middle(space) if initial is None else np.asarray(from_user(initial), float)
    if given.size != np.prod(space.shape) or not members(space, th.tensor(given).float().reshape(1, -1)):
        raise ContractError(f"initial={initial!r} is outside {space}. Pass a control of that space.")
    return (TensorDelayed if isinstance(env, TensorVecEnv) else Delayed)(env, delays, given.ravel())


def _delays(steps: Any) -> list[int]:
    is_pair = isinstance(steps, tuple | list) and len(steps) == 2
    ends = [*steps[:1], *steps[-1:]] if is_pair or isinstance(steps, range) else [steps, steps]
    are_whole = ends and all(isinstance(end, Integral) and not isinstance(end, bool) for end in ends)
    if not (are_whole and 0 <= ends[0] <= ends[1] <= LONGEST):
        raise ContractError(
            f"steps={steps!r} is not usable. Pass a whole number from 0 to {LONGEST}, or a pair (lowest, highest)."
        )
    return list(steps if isinstance(steps, range) else range(ends[0], ends[1] + 1))


def _middle(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return (space.low.astype(float) + space.high) / 2
    counts = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    return np.asarray(((space.n if counts is None else counts) - 1) // 2)


class Delayed(RandomWrapper):
    """`with_delay` on a Gymnasium env."""

    def __init__(self, env: Any, delays: list[int], initial: np.ndarray) -> None:
        super().__init__(env)
        self._delays, self._initial = delays, initial

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = super().reset(**kwargs)
        self._waiting = [self._initial] * self._rng.choice(self._delays)
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        space, width = self.action_space, len(self._initial)
        row = np.array(action, space.dtype).ravel()
        self._waiting.append(row[:width].copy())
        row[:width] = self._waiting.pop(0)
        obs, reward, terminated, truncated, info = self.env.step(row.reshape(space.shape or ())[()])
        return obs, reward, terminated, truncated, {key: one for key, one in info.items() if key != "executed_action"}


class TensorDelayed(TensorRandomWrapper):
    """`with_delay` on a tensor env."""

    def __init__(self, venv: Any, delays: list[int], initial: np.ndarray) -> None:
        super().__init__(venv)
        self._delays = th.tensor(delays, device=self.device)
        self._initial = th.tensor(initial, dtype=th.float32, device=self.device)
        # Entry i of an env's row was sent i steps before the newest.
        self._sent = self._initial.expand(self.num_envs, delays[-1] + 1, -1)
        self._delay = self._delays[:1].expand(self.num_envs)

    def _begin(self, envs: th.Tensor) -> None:
        drawn = th.randint(len(self._delays), envs.shape, generator=self._generator, device=self.device)
        self._delay = th.where(envs, self._delays[drawn], self._delay)
        self._sent = th.where(envs[:, None, None], self._initial, self._sent)

    def reset(self) -> Obs:
        self._begin(th.ones(self.num_envs, dtype=th.bool, device=self.device))
        return super().reset()

    def reset_where(self, envs: th.Tensor) -> Obs:
        self._begin(envs)
        return super().reset_where(envs)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        rows, width = flat(actions), len(self._initial)
        self._sent = th.cat([rows[:, None, :width], self._sent[:, :-1]], 1)
        due = self._sent.gather(1, self._delay[:, None, None].expand(-1, 1, width))[:, 0]
        result = super().step_tensor(th.cat([due, rows[:, width:]], 1).to(actions.dtype).reshape(actions.shape))
        self.executed_action = None
        self._begin(flags(self, "dones", result[2]))
        return result
