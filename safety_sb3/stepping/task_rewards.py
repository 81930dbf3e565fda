"""The env's own reward, which `with_margins` keeps beside the margin."""

import numpy as np
import torch as th

from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.ports import Step
from safety_sb3.tensor_env import TensorVecEnv


def task_rewards(env: BatchedEnv, step: Step) -> np.ndarray:
    """That of the step which the env has just taken, for each copy; NaN where it keeps none."""
    if isinstance(env, TensorVecEnv):
        if (kept := getattr(env, "task_reward", None)) is not None:
            return th.as_tensor(kept).numpy(force=True).astype(float).reshape(env.num_envs)
    elif "task_reward" in step.info_keys:
        return np.array([np.ravel(info.get("task_reward", np.nan))[0] for info in step.infos], float)
    return np.full(env.num_envs, np.nan)
