"""Margins from functions, in place of an env's own reward."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch as th

from safety_sb3._arrays import Array, namespace
from safety_sb3._observations import Obs
from safety_sb3._parameters import parameters_of, split, taken_by
from safety_sb3._swap import swapped
from safety_sb3.errors import NO_MARGIN, ContractError
from safety_sb3.stepping.margins import as_names
from safety_sb3.stepping.reward_wrappers import HIDDEN_FAILURES, RUNNING_NORMALIZERS, refuse_frame_skips
from safety_sb3.tensor_env import TensorVecNormalize, copied
from safety_sb3.wrappers._layer import Layer, Outcome, Wrappable, described, wrappers_of
from safety_sb3.wrappers.hardware import Noisy
from safety_sb3.wrappers.parameters import WithParameters

Margin = Callable[..., Any]


@described
def with_margins(
    env: Wrappable,
    g: Margin | Mapping[str, Margin],
    l: Margin | None = None,
    *,
    of: Literal["observation", "env"] = "observation",
    terminate: bool = True,
    parameters: Mapping[str, tuple[float, float]] | None = None,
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
        parameters: By their names, the ranges `(low, high)` of numbers that a filter will be given at run time. Each
            episode draws them uniformly, and the env's observation, a flat Box, then ends with them. A margin gets the
            plain observation, and those that it names as further arguments. An env with a method `set_parameters` is
            given all by name after each reset; a tensor env gets an entry for each env.

    Returns:
        An env of the same kind.
    """
    names = as_names(tuple(g)) if isinstance(g, Mapping) else ()
    limits: Any = g if names else {"g": g}
    functions = [*limits.items(), *([] if l is None else [("l", l)])]
    for name, function in functions:
        if not callable(function):
            raise ContractError(f"{name}={function!r} cannot be called. Pass a function of the observation or the env.")
    if of not in ("observation", "env"):
        raise ContractError(f"of={of!r} is unknown. Pass 'observation' or 'env'.")
    if parameters is not None:
        env = WithParameters.around(env, parameters)
        taken = {one for name, function in functions for one in _taken(name, function, env)}
        if (unused := sorted(parameters.keys() - taken)) and not hasattr(env.unwrapped, "set_parameters"):
            raise ContractError(
                f"Nothing reads the parameter {unused[0]}. Let a margin take it, as in lambda obs, {unused[0]}: ..., "
                "or give the env a method set_parameters."
            )
    return WithMargins.around(env, functions, names, of == "env", terminate)


def _taken(name: str, function: Margin, env: Any) -> list[str]:
    return taken_by(function, parameters_of(env.observation_space), f"The margin {name}")


class NewMargins(Layer):
    """Replaces the margins of the state that a step arrives in, and with `terminate` ends an episode at `g < 0`."""

    def __init__(self, env: Any, terminate: bool) -> None:
        super().__init__(env)
        self._terminate = terminate
        if terminate and not self._resets_singly:
            raise ContractError(
                f"{type(self.unwrapped).__name__} cannot end one env's episode early. Implement its reset_where, or "
                "pass terminate=False, which learns the same safe set from more steps."
            )

    def _require_arrivals(self, step: Outcome, are_known: bool, remedy: str = "set final_obs") -> None:
        if not are_known and step.dones.any():
            raise ContractError(
                f"Env {int(step.dones.int().argmax())} was reset before its last margin could be read. "
                f"Let {type(self.unwrapped).__name__}.step_tensor {remedy}."
            )
        step.has_final_obs = step.has_final_obs or not step.dones.any()

    def _with_g(self, step: Outcome, g: Array) -> Outcome:
        step.reward = g
        if self._terminate:
            self._restart((failed := g < 0) & ~step.dones)
            step.dones, step.timeouts = step.dones | failed, step.timeouts & ~failed
        return step


def _counted(calls: list[None], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    calls.append(None)
    return step(*args, **kwargs)


class WithMargins(NewMargins):
    """What `with_margins` returns. Its `functions` are the limits and then any target, each with its name."""

    supplies_margin = True

    def __init__(self, env: Any, functions: list[Any], names: tuple[str, ...], of_env: bool, terminate: bool) -> None:
        refuse_frame_skips(map(type, wrappers := wrappers_of(env)))
        for wrapper in wrappers:
            inner = type(wrapper).__name__
            if not of_env and isinstance(wrapper, (*RUNNING_NORMALIZERS, TensorVecNormalize)):
                raise ContractError(
                    f"Margins applied after {inner} would be computed from standardised observations, so that their "
                    "zero level would drift. Apply with_margins first."
                )
            if not of_env and isinstance(wrapper, Noisy) and wrapper.noisy_sensors:
                raise ContractError(
                    "Margins applied after with_noise would be computed from noisy observations, and miss true "
                    "failures. Apply with_margins first."
                )
        super().__init__(env, terminate)
        self._functions, self.margin_names, self._of_env = functions, names, of_env
        self._takes, self._drawn = [_taken(name, one, env) for name, one in functions], dict[str, Any]()
        modules = [type(wrapper).__module__ for wrapper in wrappers]
        self._may_skip = not all(module.startswith(("gymnasium.", "safety_sb3.")) for module in modules)

    def _step_env(self, action: Any) -> Outcome:
        if not self._may_skip:
            return super()._step_env(action)
        # Only counting tells whether a user's own wrapper skips frames.
        name, calls = "step_tensor" if self._rows else "step", list[None]()
        with swapped(self.unwrapped, **{name: partial(_counted, calls, getattr(self.unwrapped, name))}):
            step = super()._step_env(action)
        if len(calls) > 1:
            raise ContractError(f"Margins applied after a wrapper that takes {len(calls)} steps {HIDDEN_FAILURES}")
        return step

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        self._drawn = copied(split(self.observation_space, obs)[1])
        return obs

    def _read(self, subject: Any) -> Array:
        """A column for each function."""
        columns = [
            self._margin(f"The margin {name}", function(subject, **{key: self._drawn[key][()] for key in keys}))
            for (name, function), keys in zip(self._functions, self._takes, strict=True)
        ]
        return th.stack(columns, -1) if self._rows else np.array(columns)

    def _read_and_reset(self, resets: list[Any], reset_where: Any, envs: th.Tensor) -> Obs:
        resets.append((envs.reshape(-1) != 0, self._read(self.unwrapped)))
        return reset_where(envs)

    def _step(self, action: Any) -> Outcome:
        resets: list[Any] = []
        if self._of_env and self._rows:
            # A tensor env resets itself within its step, and has no hook before that.
            with swapped(base := self.unwrapped, reset_where=partial(self._read_and_reset, resets, base.reset_where)):
                step = self._step_env(action)
            self._require_arrivals(step, bool(resets), "make its resets through its reset_where")
        else:
            step = self._step_env(action)
            self._require_arrivals(step, step.has_final_obs)
        margins = self._read(self.unwrapped if self._of_env else split(self.observation_space, step.obs)[0])
        for envs, before_reset in reversed(resets):
            margins = self._choose(envs, before_reset, margins)
        step.info["task_reward"], limits = step.reward, margins[..., : len(self.margin_names) or 1]
        if step.info.get(NO_MARGIN):
            step.info[NO_MARGIN] = False
        if margins.shape != limits.shape:
            step.info["l_x"] = margins[..., -1][()]
        if self.margin_names:
            step.info["margins"] = limits
        return self._with_g(step, namespace(limits).amin(limits, -1))
