"""Margins from functions, in place of an env's own reward."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as th

from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import Wrapper
from safety_sb3.stepping.margins import as_column, as_names, as_number, as_row
from safety_sb3.stepping.reward_wrappers import FRAME_SKIPS, RUNNING_NORMALIZERS
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorVecNormalize, TensorWrapper
from safety_sb3.wrappers._kinds import (
    Wrappable,
    arrived_in,
    described,
    flags,
    named_margins,
    names_of,
    opened,
    wrappers_of,
)
from safety_sb3.wrappers.noise import has_noisy_sensors
from safety_sb3.wrappers.repeat import REPEATS

Margin = Callable[[Any], Any]
Rewrite = Callable[[Any, Any], Any]
"""A margin from the observation or the env, and the `l_x` that the env gave."""


class Margins(NamedTuple):
    """What a wrapper computes. The new `g` is the minimum of all `limits`, and of the env's own `g` if that is kept."""

    limits: dict[str, Rewrite]
    l: Rewrite | None
    names: tuple[str, ...]
    """The wrapped env's `margin_names`: those that are kept, and then those of the limits. Empty for none."""
    keeps_g: bool = False

    @property
    def functions(self) -> list[tuple[str, Rewrite]]:
        """The limits and then any target, each with what errors call it."""
        own = [*self.limits.items(), *([("l", self.l)] if self.l else [])]
        return [(f"The margin {name}", function) for name, function in own]


@described
def with_margins(
    env: Wrappable,
    g: Margin | Mapping[str, Margin],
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
            entry for each env. A function that indexes as `obs[..., 0]` can serve both kinds. A dict of such
            functions names the limits: the reward is their minimum, and learners learn a value for each.
        l: The target margin, `>= 0` inside the target. Without it, the env's own `l_x`, if any, is passed on.
        of: What the functions are given: the `"observation"`, for which a tensor env must set `final_obs`; or the
            unwrapped `"env"`, for which a tensor env must make its resets through `reset_where`.
        terminate: Whether `g < 0` ends the episode, for which a tensor env must implement `reset_where`. Running on
            gives the same safe set, but wastes steps.

    Returns:
        An env of the same kind.
    """
    env, names = opened(env), as_names(tuple(g)) if isinstance(g, Mapping) else ()
    limits: Any = g if names else {"g": g}
    for name, function in (*limits.items(), *([] if l is None else [("l", l)])):
        if not callable(function):
            raise ContractError(f"{name}={function!r} cannot be called. Pass a function of the observation or the env.")
    if of not in ("observation", "env"):
        raise ContractError(f"of={of!r} is unknown. Pass 'observation' or 'env'.")
    for wrapper in wrappers_of(env):
        inner = type(wrapper).__name__
        skips = f"Margins applied after {inner} miss the failures between two decisions. Apply with_margins first"
        if isinstance(wrapper, REPEATS):
            raise ContractError(f"{skips}.")
        if isinstance(wrapper, FRAME_SKIPS):
            warnings.warn(f"{skips}, and then repeat_actions in place of that wrapper.", stacklevel=2)
        if of == "observation" and isinstance(wrapper, (*RUNNING_NORMALIZERS, TensorVecNormalize)):
            raise ContractError(
                f"Margins applied after {inner} would be computed from standardised observations, so that their zero "
                "level would drift. Apply with_margins first."
            )
        if of == "observation" and has_noisy_sensors(wrapper):
            raise ContractError(
                "Margins applied after with_noise would be computed from noisy observations, and miss true failures. "
                "Apply with_margins first."
            )
    margins = Margins(
        {name: partial(_of_subject, one) for name, one in limits.items()},
        None if l is None else partial(_of_subject, l),
        names,
    )
    return (TensorMargins if isinstance(env, TensorVecEnv) else WithMargins)(env, margins, of == "env", terminate)


def _of_subject(margin: Margin, subject: Any, _l: Any) -> Any:
    return margin(subject)


class WithMargins(Wrapper):
    """`with_margins` on a Gymnasium env."""

    supplies_margin = True

    def __init__(self, env: Any, margins: Margins, of_env: bool, terminate: bool) -> None:
        super().__init__(env)
        self._own, self._functions, self._of_env, self._terminate = margins, margins.functions, of_env, terminate
        self.margin_names = margins.names

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        own, given = self._own, (self.unwrapped if self._of_env else obs, info.get("l_x"))
        limits = [as_number(name, function(*given)) for name, function in self._functions]
        info = {**info, "task_reward": reward, **({"l_x": limits.pop()} if own.l else {})}
        if own.keeps_g and own.names:
            kept = as_row("info['margins']", info.get("margins"), names_of(self.env))
            info["margins"] = np.concatenate([kept, limits])
        elif own.names:
            info["margins"] = np.array(limits)
        # NumPy's minimum keeps a NaN, which Python's may drop.
        g = float(np.min([*limits, as_number("The reward", reward)] if own.keeps_g else limits))
        return obs, g, bool(terminated) or (self._terminate and g < 0), truncated, info


class TensorMargins(TensorWrapper):
    """`with_margins` on a tensor env."""

    supplies_margin = True

    task_reward: Any = None

    def __init__(self, venv: Any, margins: Margins, of_env: bool, terminate: bool) -> None:
        super().__init__(venv)
        self._own, self._functions, self._of_env, self._terminate = margins, margins.functions, of_env, terminate
        self.margin_names = margins.names
        if terminate and not self._resets_singly:
            raise ContractError(
                f"{type(self.unwrapped).__name__} cannot end one env's episode early. Implement its reset_where, or "
                "pass terminate=False, which learns the same safe set from more steps."
            )

    def _margins(self, subject: Any, l_x: Any = None) -> th.Tensor:
        """A row for each function."""
        rows = [as_column(name, f(subject, l_x), self.num_envs, self.device) for name, f in self._functions]
        return th.stack(rows) if rows else th.empty(0, self.num_envs, device=self.device)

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
        margins = self._margins(base if self._of_env else self.final_obs, l_x)
        for envs, before_reset in reversed(resets):
            margins = th.where(envs, before_reset, margins)
        limits, l_x = (margins[:-1], margins[-1]) if self._own.l else (margins, l_x)
        kept = named_margins(self.venv) if self._own.keeps_g else None
        if self.margin_names:
            self.margins = limits.T if kept is None else th.cat([kept, limits.T], dim=1)
        if self._own.keeps_g:
            limits = th.cat([limits, as_column("step_tensor's g", self.task_reward, self.num_envs, self.device)[None]])
        g = limits.amin(0)
        if not self._terminate:
            return obs, g, dones, timeouts, l_x
        if (cut := (g < 0) & ~dones).any():
            # The reset may overwrite the env's own tensors.
            l_x, self.task_reward, self.executed_action = (
                None if x is None else x.clone() for x in (l_x, self.task_reward, self.executed_action)
            )
            obs = self.venv.reset_where(cut)
        return obs, g, dones | cut, timeouts & ~(g < 0), l_x
