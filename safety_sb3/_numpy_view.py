"""Batched environments behind SB3's `VecEnv` interface."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from safety_sb3._observations import map_parts, storage_dtype, to_numpy
from safety_sb3.errors import NO_MARGIN


class BatchView(VecEnv):
    """A `VecEnv` over one object, `source`, that steps all environments at once. Subclasses reset and step it."""

    def __init__(self, source: Any, observation_space: Any, action_space: Any) -> None:
        self.source = source
        super().__init__(source.num_envs, observation_space, action_space)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def close(self) -> None:
        self.source.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self.source, attr_name, None) if attr_name == "render_mode" else getattr(self.source, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        setattr(self.source, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._require_all(indices)
        result = getattr(self.source, method_name)(*args, **kwargs)
        result = to_numpy(result) if isinstance(result, th.Tensor) else result
        has_rows = isinstance(result, np.ndarray) and result.shape[:1] == (self.num_envs,)
        return list(result) if has_rows else [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"A batched env cannot address only the envs {indices}. Leave indices out.")


class NumpyView(BatchView):
    """What `TensorVecEnv.as_numpy` returns."""

    def __init__(self, source: Any) -> None:
        super().__init__(source, source.observation_space, source.action_space)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self.source.seed(seed)
        return [seed] * self.num_envs

    def reset(self) -> VecEnvObs:
        return to_numpy(self.source.reset())

    def step_wait(self) -> VecEnvStepReturn:
        env = self.source
        actions = th.tensor(self._actions, dtype=storage_dtype(self.action_space), device=env.device)
        obs, g, dones, timeouts, l_x = env.step_tensor(actions)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": bool(flag)} for flag in timeouts.tolist()]
        margins = getattr(env, "margins", None) if getattr(env, "margin_names", None) else None
        columns = {"l_x": l_x, "executed_action": env.executed_action, "margins": margins}
        for key in ("policy_mask", "task_reward"):
            if isinstance(column := getattr(env, key, None), th.Tensor):
                columns[key] = column
        if getattr(env, NO_MARGIN, False):
            columns[NO_MARGIN] = th.ones_like(dones)
        for key, column in columns.items():
            if column is not None:
                for info, value in zip(infos, to_numpy(column), strict=True):
                    info[key] = value
        ended = to_numpy(dones).astype(bool)
        if env.final_obs is not None and ended.any():
            final_obs = to_numpy(env.final_obs)
            for i in np.flatnonzero(ended):
                infos[i]["terminal_observation"] = map_parts(lambda part, i=i: part[i], final_obs)
        return to_numpy(obs), to_numpy(g), ended, infos
