"""Margins from functions, in place of an env's own reward."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch as th

from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import Wrapper
from safety_sb3.stepping.margins import as_column, as_number
from safety_sb3.stepping.reward_wrappers import FRAME_SKIPS, RUNNING_NORMALIZERS
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorVecNormalize, TensorWrapper
from safety_sb3.wrappers._kinds import Wrappable, arrived_in, flags, opened, wrappers_of
from safety_sb3.wrappers.repeat import REPEATS

Margin = Callable[[Any], Any]
Rewrite = Callable[[Any, Any, Any], Any]
"""A margin from the observation or the env, and the reward and the `l_x` that the env gave."""


def with_margins(
    env: Wrappable,
    g: Margin,
    l: Margin | None = None,
    *,
    of: Literal["observation", "env"] = "observation",
    terminate: bool = True,
) -> Any:
    """Make an env a safety problem: its reward becomes `g`, and `l_x` becomes `l`, of the state that a step arrives in.

    The env's own reward is kept in `info["task_reward"]`, or on a tensor env in the attribute `task_reward`. Its own
    terminations stay, and one with `g >= 0` counts as a safe ending.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`.
        g: The safety margin, `>= 0` outside the failure set. On a tensor env, it maps a batch to a tensor with an
            entry for each env. A function that indexes as `obs[..., 0]` can serve both kinds.
        l: The target margin, `>= 0` inside the target. Without it, the env's own `l_x`, if any, is passed on.
        of: What the functions are given: the `"observation"`, for which a tensor env must set `final_obs`; or the
            unwrapped `"env"`, for which a tensor env must make its resets through `reset_where`.
        terminate: Whether `g < 0` ends the episode, for which a tensor env must implement `reset_where`. Running on
            gives the same safe set, but wastes steps.

    Returns:
        An env of the same kind.
    """
    env, functions = opened(env), {"g": g} if l is None else {"g": g, "l": l}
    for name, function in functions.items():
        if not callable(function):
            raise ContractError(f"{name}={function!r} is no margin. Pass a function of the observation or the env.")
    if of not in ("observation", "env"):
        raise ContractError(f"of={of!r} is unknown. Pass 'observation' or 'env'.")
    for wrapper in wrappers_of(env):
        inner = type(wrapper).__name__
        skips = f"Margins outside {inner} miss the failures between two decisions. Apply with_margins first"
        if isinstance(wrapper, REPEATS):
            raise ContractError(f"{skips}.")
        if isinstance(wrapper, FRAME_SKIPS):
            warnings.warn(f"{skips}, and then repeat_actions in place of that wrapper.", stacklevel=2)
        if of == "observation" and isinstance(wrapper, (*RUNNING_NORMALIZERS, TensorVecNormalize)):
            raise ContractError(
                f"Margins outside {inner} would be computed from standardised observations, so that their zero level "
                "would drift. Apply with_margins first."
            )
    rewrites: dict[str, Rewrite] = {name: partial(_of_subject, function) for name, function in functions.items()}
    return (TensorMargins if isinstance(env, TensorVecEnv) else WithMargins)(env, rewrites, of == "env", terminate)


def _of_subject(margin: Margin, subject: Any, _reward: Any, _l: Any) -> Any:
    return margin(subject)


class WithMargins(Wrapper):
    """`with_margins` on a Gymnasium env."""

    supplies_margin = True

    def __init__(self, env: Any, functions: dict[str, Rewrite], of_env: bool, terminate: bool) -> None:
        super().__init__(env)
        self._functions, self._of_env, self._terminate = functions, of_env, terminate

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        given = self.unwrapped if self._of_env else obs, reward, info.get("l_x")
        g, *l = (as_number(f"The margin {name}", function(*given)) for name, function in self._functions.items())
        info = {**info, "task_reward": reward, **({"l_x": l[0]} if l else {})}
        return obs, g, bool(terminated) or (self._terminate and g < 0), truncated, info


class TensorMargins(TensorWrapper):
    """`with_margins` on a tensor env."""

    supplies_margin = True

    task_reward: Any = None

    def __init__(self, venv: Any, functions: dict[str, Rewrite], of_env: bool, terminate: bool) -> None:
        super().__init__(venv)
        self._functions, self._of_env, self._terminate = functions, of_env, terminate
        if terminate and not self._resets_singly:
            raise ContractError(
                f"{type(self.unwrapped).__name__} cannot end one env's episode early. Implement its reset_where, or "
                "pass terminate=False, which learns the same safe set from more steps."
            )

    def _margins(self, subject: Any, reward: Any = None, l_x: Any = None) -> th.Tensor:
        given, size = (subject, reward, l_x), (self.num_envs, self.device)
        return th.stack([as_column(f"The margin {name}", f(*given), *size) for name, f in self._functions.items()])

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        base, resets = self.unwrapped, []
        reset_where = base.reset_where

        def read_and_reset(envs: th.Tensor) -> Obs:
            resets.append((envs.clone().bool().reshape(-1), self._margins(base)))
            return reset_where(envs)

        with swapped(base, reset_where=read_and_reset if self._of_env else reset_where):
            obs, self.task_reward, raw_dones, raw_timeouts, l_x = super().step_tensor(actions)
        dones, timeouts = flags(self, "dones", raw_dones), flags(self, "timeouts", raw_timeouts)
        if not (resets if self._of_env else self.final_obs is not None) and dones.any():
            remedy = "make its resets through its reset_where" if self._of_env else "set final_obs"
            raise ContractError(
                f"Env {int(dones.int().argmax())} was reset before its last margin could be read. "
                f"Let {type(base).__name__}.step_tensor {remedy}."
            )
        self.final_obs = arrived_in(self, obs, dones) if self.final_obs is not None or not dones.any() else None
        margins = self._margins(base if self._of_env else self.final_obs, self.task_reward, l_x)
        for envs, before_reset in reversed(resets):
            margins = th.where(envs, before_reset, margins)
        g, l_x = margins[0], margins[1] if len(margins) > 1 else l_x
        if not self._terminate:
            return obs, g, dones, timeouts, l_x
        if (cut := (g < 0) & ~dones).any():
            # The reset may overwrite the env's own tensors.
            l_x, self.task_reward, self.executed_action = (
                None if x is None else x.clone() for x in (l_x, self.task_reward, self.executed_action)
            )
            obs = self.venv.reset_where(cut)
        return obs, g, dones | cut, timeouts & ~(g < 0), l_x
