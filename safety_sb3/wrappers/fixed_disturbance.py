"""A game as a one-player env."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn, VecEnvWrapper

from safety_sb3._observations import to_device
from safety_sb3.controller import memory_of
from safety_sb3.questions import opponent
from safety_sb3.shield.provenance import CHANGES, describe_call
from safety_sb3.stepping import game
from safety_sb3.stepping.batching import AnyEnv, as_batch, attribute
from safety_sb3.stepping.memory import forgotten
from safety_sb3.tensor_env import TensorVecEnv, copied


class FixedDisturbance(VecEnvWrapper):
    """A game as a `VecEnv` whose action is the control alone, for SB3's `evaluate_policy` and `EvalCallback`.

    Args:
        env: A game env of any kind, or its id.
        disturbance: `"none"` for zero, or the nearest to it that the box allows; `"random"`, uniform at each step; a
            constant array; a function from a batch of NumPy observations to disturbances in the env's units; or a
            two-player model, whose disturbance is used as it is at each step.
        ctrl_action_dim: How many leading entries of the action are the control; by default the model's or the env's.
    """

    def __init__(self, env: AnyEnv, disturbance: Any = "none", ctrl_action_dim: int | None = None) -> None:
        batch = as_batch(env)
        given = getattr(disturbance, "ctrl_action_dim", None) if ctrl_action_dim is None else ctrl_action_dim
        self._dim = game.control_dim(batch, given)
        control = game.split(batch.action_space, self._dim)[0]
        self._disturb, self._memory = opponent(disturbance, batch, self._dim), memory_of(disturbance)
        self._changes = (*(attribute(batch, CHANGES) or ()), describe_call(type(self).__name__, disturbance))
        super().__init__(batch.as_numpy() if isinstance(batch, TensorVecEnv) else batch, action_space=control)

    def reset(self) -> VecEnvObs:
        """Start new episodes."""
        self._obs = copied(self.venv.reset())
        self._state: th.Tensor | None = None
        return copied(self._obs)

    def step_async(self, actions: np.ndarray) -> None:
        """Begin a step.

        Args:
            actions: The controls, one row for each env.
        """
        obs = to_device(self._obs, th.device("cpu"))
        self._seen = obs if self._memory is None else self._memory.window(obs, self._state)
        self._controls = np.array(actions, np.float32).reshape(self.num_envs, self._dim)
        joint = np.hstack([np.reshape(actions, (self.num_envs, self._dim)), self._disturb(self._seen).numpy()])
        self.venv.step_async(joint.astype(self.action_space.dtype))

    def step_wait(self) -> VecEnvStepReturn:
        """Finish the step."""
        obs, rewards, dones, infos = self.venv.step_wait()
        self._obs, infos = copied(obs), [dict(info) for info in infos]
        for i, info in enumerate(infos):
            if info.get("executed_action") is not None:
                self._controls[i] = info["executed_action"] = info["executed_action"][: self._dim]
        if self._memory is not None:
            self._state = forgotten(self._memory.after(self._seen, th.from_numpy(self._controls)), dones)
        return obs, rewards, dones, infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """An attribute of the wrapped envs. `ctrl_action_dim` is None, since this is no longer a game.

        Args:
            attr_name: Its name.
            indices: Which envs; by default all.
        """
        if attr_name in (own := {"ctrl_action_dim": None, CHANGES: self._changes}):
            return [own[attr_name] for _ in self._get_indices(indices)]
        return super().get_attr(attr_name, indices)
