"""A MuJoCo model as `dynamics`, for a filter that looks ahead."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np

import safety_sb3 as s3

_START = 1.0
"""The time at which each step begins. When a step blows up, MuJoCo starts over at 0 in a pose that looks safe."""


def mujoco_dynamics(
    model: Any, limits: Mapping[str, Callable[[Any], Any]], substeps: int | None = None, hidden: int | None = None
) -> s3.Dynamics:
    """One step of a MuJoCo model, on observations that are its `qpos`, `qvel` and any `act`, in that order.

    The action is the model's `ctrl`. A step that MuJoCo finds unstable gives NaN, and so never counts as safe.

    Args:
        model: An `MjModel`, the path of its XML file, or one of Gymnasium's MuJoCo envs. It is copied.
        limits: As for `protect`: by their names, functions of one observation that are `>= 0` where the limit is kept.
        substeps: MuJoCo's steps in one of the env's; for a Gymnasium env by default its `frame_skip`.
        hidden: How many leading entries of `qpos` the observation leaves out, such as the place on a flat floor. The
            motion must not depend on them. By default as in the Gymnasium env, and otherwise 0.
    """
    import mujoco

    env: Any = getattr(model, "unwrapped", None)
    if hasattr(env, "frame_skip"):
        _require_unchanged(model)
        model, substeps = env.model, env.frame_skip if substeps is None else substeps
        hidden = getattr(env, "observation_structure", {}).get("skipped_qpos") if hidden is None else hidden
    if isinstance(model, str | os.PathLike):
        model = mujoco.MjModel.from_xml_path(os.fspath(model))
    if not isinstance(model, mujoco.MjModel):
        raise s3.ContractError(
            f"{model!r} is no MuJoCo model. Pass an MjModel, its XML file or a Gymnasium MuJoCo env."
        )
    if not (isinstance(substeps, Integral) and int(substeps) > 0):
        raise s3.ContractError(f"substeps={substeps} is not usable. Pass how many of MuJoCo's steps one action lasts.")
    if (hidden or 0) not in range(model.nq + 1):
        raise s3.ContractError(f"hidden={hidden} is not usable. Pass a whole number from 0 to {model.nq}.")
    if not (isinstance(limits, Mapping) and limits and all(map(callable, limits.values()))):
        raise s3.ContractError("limits must be a dict of functions, such as {'height': lambda obs: obs[0] - 0.7}.")
    return _Mujoco(copy(model), dict(limits), int(substeps), int(hidden or 0))


def _require_unchanged(env: Any) -> None:
    """Refuse wrappers that come between the policy and MuJoCo."""
    while isinstance(env, gym.Wrapper):
        is_same = (env.observation_space, env.action_space) == (env.env.observation_space, env.env.action_space)
        if isinstance(env, gym.ActionWrapper | gym.ObservationWrapper) or not is_same:
            raise s3.ContractError(
                f"{type(env).__name__} changes the env's actions or observations, which MuJoCo's model knows nothing "
                "of. Pass env.unwrapped, and wrap the result in a function that makes the same change."
            )
        env = env.env


class _Mujoco(s3.Dynamics):
    def __init__(self, model: Any, limits: dict[str, Any], substeps: int, hidden: int) -> None:
        import mujoco

        self._model, self._data, self._limits, self._substeps = model, mujoco.MjData(model), limits, substeps
        self._first = np.append(_START, model.qpos0[:hidden])

    def __call__(self, obs: Any, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from mujoco import rollout

        model, n, skipped = self._model, len(action), len(self._first)
        wanted = (n, 1 + model.nq + model.nv + model.na - skipped), (n, model.nu)
        if (shapes := (np.shape(obs), np.shape(action))) != wanted:
            raise s3.ContractError(
                f"The observations and actions have the shapes {shapes}, and this model's state and ctrl {wanted}. "
                "Check hidden=. For an observation that is not the state, write a Dynamics of your own."
            )
        states = np.hstack([np.tile(self._first, (n, 1)), obs])
        ends = rollout.rollout(model, self._data, states, np.repeat(action[:, None], self._substeps, 1))[0][:, -1]
        is_sound = abs(ends[:, 0] - _START - self._substeps * model.opt.timestep) < model.opt.timestep / 2
        after, g = np.where(is_sound[:, None], ends[:, skipped:], np.nan), np.full(n, np.nan)
        g[is_sound] = [np.min([limit(row) for limit in self._limits.values()]) for row in after[is_sound]]
        return after, g
