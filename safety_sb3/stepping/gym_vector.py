"""A Gymnasium vector env behind SB3's `VecEnv` interface."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import NormalizeObservation
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from safety_sb3._numpy_view import BatchView
from safety_sb3._observations import map_parts, parts
from safety_sb3._swap import swapped
from safety_sb3.errors import ContractError


class GymVectorView(BatchView):
    """Resets finished envs within the step, so that Gymnasium never gets to invent a step with reward 0."""

    def __init__(self, source: VectorEnv) -> None:
        super().__init__(source, source.single_observation_space, source.single_action_space)
        # The attribute comes first: `metadata` can be one dict shared by all vector envs over the same class.
        declared = source.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._autoreset = AutoresetMode(getattr(source.unwrapped, "autoreset_mode", declared))
        resets_singly = isinstance(source.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if self._autoreset == AutoresetMode.NEXT_STEP and not resets_singly:
            raise ContractError(
                f"{source} resets one step late, with a made-up reward of 0, and cannot reset single envs. Build it "
                "with gymnasium.make_vec(..., vectorization_mode='sync'), or give it same-step autoreset."
            )
        if self._autoreset == AutoresetMode.NEXT_STEP and not getattr(source.unwrapped, "shared_memory", True):
            raise ContractError(
                f"With shared_memory=False, {source} makes up a step with reward 0 even after a reset. Pass "
                "shared_memory=True, or autoreset_mode=AutoresetMode.SAME_STEP."
            )
        layer: Any = source
        while layer is not None and not isinstance(layer, NormalizeObservation):
            layer = vars(layer).get("env")
        if layer is not None and source.num_envs > 1:
            raise ContractError(
                "Gymnasium's vector NormalizeObservation cannot reset single envs, and its statistics are not saved "
                "with a model. Remove it: with normalize_obs=True, the learner standardises observations itself."
            )
        self._known_copies: set[str] = set()

    def _is_theirs(self, name: str) -> bool:
        """Whether the single envs have it. Asking them for a missing one ends the workers of an AsyncVectorEnv."""
        inner = self.source.unwrapped
        return not hasattr(self.source, name) and hasattr(inner, "call") and all(inner.call("has_wrapper_attr", name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._is_theirs(attr_name):
            values = self.source.unwrapped.get_attr(attr_name)
            return [values[i] for i in self._get_indices(indices)]
        return super().get_attr(attr_name, indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if self._is_theirs(method_name):
            self._require_all(indices)
            return list(self.source.unwrapped.call(method_name, *args, **kwargs))
        return super().env_method(method_name, *args, indices=indices, **kwargs)

    def reset(self) -> VecEnvObs:
        obs, columns = self.source.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._before = obs, _ = deepcopy(obs), columns
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        inner = self.source.unwrapped
        with swapped(inner, _add_info=partial(_add_exactly, inner._add_info)):
            obs, rewards, terminated, truncated, columns = self.source.step(self._actions)
        obs, dones = deepcopy(obs), np.logical_or(terminated, truncated)
        infos = [self._info_of(columns, i) for i in range(self.num_envs)]
        for i in np.flatnonzero(dones).tolist():
            if self._autoreset == AutoresetMode.SAME_STEP:
                final_obs, infos[i] = infos[i].get("final_obs"), infos[i].get("final_info", infos[i])
                if isinstance(inner, AsyncVectorEnv):
                    final = {**parts(final_obs), "l_x": infos[i].get("l_x")}
                    self._refuse_overwriting(self._row(*self._before, i), final, self._row(obs, columns, i))
            else:
                final_obs = map_parts(lambda part, i=i: part[i], obs)
            # Gymnasium's vector RecordEpisodeStatistics miscounts after a partial reset. Learners count for themselves.
            infos[i].pop("episode", None)
            infos[i] |= {"terminal_observation": final_obs, "TimeLimit.truncated": not terminated[i]}
        if dones.any() and self._autoreset != AutoresetMode.SAME_STEP:
            obs = deepcopy(self.source.reset(options={"reset_mask": dones})[0])
        self._before = obs, columns
        return obs, np.array(rewards, np.float32), dones, infos

    def _row(self, obs: Any, columns: Any, i: int) -> dict[str, Any]:
        """What a reset could overwrite: one env's arrays, and the `l_x` in its info."""
        arrays = {key: part[i] for key, part in parts(obs).items() if part.ndim > 1}
        return arrays | {"l_x": self._info_of(columns, i).get("l_x")}

    def _refuse_overwriting(self, before: dict[str, Any], final: dict[str, Any], start: dict[str, Any]) -> None:
        """Gymnasium's workers reset before they send the last step, and let nobody step their envs in another way."""
        for key in start.keys() - self._known_copies:
            if not np.array_equal(final[key], start[key]):
                self._known_copies.add(key)
            elif not np.array_equal(final[key], before[key]):
                raise ContractError(
                    f"An episode's last {key or 'observation'} jumped to that of the next start, so in {self.source} "
                    "the reset overwrites what its step returned. Return copies, or pass "
                    "autoreset_mode=AutoresetMode.NEXT_STEP."
                )

    def _info_of(self, columns: dict[str, Any] | list[dict[str, Any]], i: int) -> dict[str, Any]:
        if isinstance(columns, list):
            return columns[i]
        if "_l_x" in columns and self.num_envs > 1 and np.asarray(columns["l_x"]).dtype.kind in "iu":
            raise ContractError(
                f"info['l_x'] arrived as the integers {columns['l_x']}. Gymnasium rounds the whole column when the "
                "first env reports an integer. Make the env report float(l_x)."
            )
        return {
            key: self._info_of(column, i) if isinstance(column, dict) else column[i]
            for key, column in columns.items()
            if not key.startswith("_") and (f"_{key}" not in columns or columns[f"_{key}"][i])
        }


def _add_exactly(add_info: Callable[..., Any], columns: dict[str, Any], info: dict[str, Any], i: int) -> Any:
    """Gymnasium casts a column to the type of its first entry. In a column of objects, each `l_x` stays as it is."""
    if "final_obs" in info:
        # The reset that follows may overwrite it.
        info = deepcopy(info)
    if "l_x" in info and "l_x" not in columns:
        columns["l_x"] = np.full(add_info.__self__.num_envs, None)  # type: ignore[attr-defined]
    for key, value in info.items():
        # A plugin's signals are not known here, so any column of integers is widened for a value that is none.
        column = columns.get(key)
        if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and np.asarray(value).dtype.kind == "f":
            columns[key] = column.astype(float)
    return add_info(columns, info, i)
