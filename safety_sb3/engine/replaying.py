"""An off-policy learner's replay buffer: which kind it gets, what goes in, and which it may take over."""

import warnings
from typing import Any, ClassVar

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from safety_sb3._arrays import upload
from safety_sb3._observations import choose_rows, from_user, to_numpy
from safety_sb3.buffers_history import HistoryReplayBuffer
from safety_sb3.buffers_replay import ReachAvoidReplayBuffer, TensorReplayBuffer
from safety_sb3.engine.checkpoints import Checkpointed
from safety_sb3.errors import ContractError
from safety_sb3.files.atomic import write_atomically
from safety_sb3.files.moved import old_names
from safety_sb3.hindsight import HindsightReplayBuffer
from safety_sb3.stepping.ports import Port, Step
from safety_sb3.stepping.user_normalizer import as_given
from safety_sb3.tensor_env import TensorVecEnv


class Replaying(Checkpointed, OffPolicyAlgorithm):
    """A learner that keeps its steps."""

    replay_buffer: Any
    _WITHOUT_BUFFER: ClassVar[dict[str, Any]] = {"replay_buffer": "ours", "replay_buffer_class": None, "n_steps": 1}

    def _setup_model(self) -> None:
        cls = self.replay_buffer_class
        if cls is not None and not issubclass(cls, ReachAvoidReplayBuffer) and self._mode.is_margin:
            raise ContractError(
                f"replay_buffer_class={cls.__name__} treats the margin as a reward to add up or relabel. "
                "Leave it out, or subclass ReachAvoidReplayBuffer."
            )
        if (declared := getattr(cls, "_MODE", self.mode)) != self.mode:
            raise ContractError(
                f"The replay buffer's _MODE is {declared}, and the learner's {self.mode}. Use one mode."
            )
        super()._setup_model()
        if self.replay_buffer is None and self._needs_buffer:
            self.replay_buffer = self._make_buffer()

    def _make_buffer(self) -> Any:
        is_tensor = isinstance(self.env, TensorVecEnv)
        cls: Any = self.replay_buffer_class or (TensorReplayBuffer if is_tensor else ReachAvoidReplayBuffer)
        settings: dict[str, Any] = {}
        if self._memory is not None and issubclass(cls, HerReplayBuffer | HindsightReplayBuffer):
            raise ContractError(f"{cls.__name__} cannot relabel the goals in a history. Leave one of the two out.")
        if self._memory is not None and cls in (TensorReplayBuffer, ReachAvoidReplayBuffer):
            cls, settings = HistoryReplayBuffer, {"memory": self._memory, "on_device": cls.on_device}
        if issubclass(cls, ReachAvoidReplayBuffer):
            settings |= {"n_steps": self.n_steps, "mode": self.mode, **self._buffer_options()}
        elif self.n_steps > 1:
            warnings.warn(f"{cls.__name__} is not told of n_steps={self.n_steps}. Leave the class out.", stacklevel=2)
        if issubclass(cls, HerReplayBuffer):
            settings["env"] = self.env
        buffer = cls(
            self.buffer_size,
            self._input_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **settings | self.replay_buffer_kwargs,
        )
        self._adopt_buffer(buffer)
        return buffer

    def _adopt_buffer(self, buffer: Any) -> None:
        mode = getattr(buffer, "mode", None)
        if (mode != self.mode and (mode or self._mode.is_margin)) or buffer.n_envs != self.n_envs:
            raise ContractError(
                f"The replay buffer is for the {mode or 'stock SB3'} backup and {buffer.n_envs} envs, but this learner "
                f"has the {self.mode} backup and {self.n_envs} envs. Use a buffer from a learner like it."
            )
        space = buffer.memory.window_space if isinstance(buffer, HistoryReplayBuffer) else buffer.observation_space
        if (space, buffer.action_space) != (self._input_space, self.action_space):
            raise ContractError(
                f"The replay buffer is for {space} and {buffer.action_space}, but this learner has "
                f"{self._input_space} and {self.action_space}. Use a buffer from the same env and history."
            )
        if isinstance(buffer, ReachAvoidReplayBuffer):
            if (kept := buffer.n_margins) != self._n_margins:
                raise ContractError(
                    f"The replay buffer keeps {kept} named margins, and this learner has {self._n_margins}. "
                    "Use a buffer from the same env."
                )
            if kept:
                # A new buffer takes the learner's names.
                self._require_margins(vars(buffer).setdefault("margin_names", self._margin_names), "replay buffer")
            buffer.attach(self.env)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """SB3's `load_replay_buffer`, which unpickles the file. A buffer of another mode is refused.

        Args:
            path: A file written by `save_replay_buffer`.
            truncate_last_traj: As in SB3; it concerns `HerReplayBuffer` only.
        """
        own = self.replay_buffer
        try:
            with old_names():
                super().load_replay_buffer(path, truncate_last_traj)
            self._adopt_buffer(loaded := self.replay_buffer)
        finally:
            self.replay_buffer = own
        self.replay_buffer = loaded
        if isinstance(loaded, ReachAvoidReplayBuffer):
            loaded.n_steps, loaded.options = self.n_steps, dict(self._mode.options)
            loaded.interrupt()
        if self._memory is not None:
            # The running episodes' past is in the other buffer.
            self._last_obs = None

    def save_replay_buffer(self, path: Any) -> None:
        """SB3's `save_replay_buffer`. A file of that name stays whole until the new one is.

        Args:
            path: A file name, which gets `.pkl` if it has no suffix, or an open binary file.
        """
        if self.replay_buffer is None:
            raise ContractError("A model that was loaded without an env has no replay buffer to save. Train it first.")
        with write_atomically(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if self.replay_buffer is None or self.replay_buffer.size() == 0:
            self.replay_buffer = self._make_buffer()
        elif isinstance(self.replay_buffer, ReachAvoidReplayBuffer):
            self.replay_buffer.attach(self.env)

    def _store(self, buffer: Any, port: Port, step: Step, usable: np.ndarray) -> None:
        obs, next_obs, g = self._last_obs, step.next_obs, step.g
        if (wrapper := self._vec_normalize_env) is not None:
            # As in SB3, replay keeps what the wrapper was given, and applies its latest statistics when sampling.
            obs = port.copy(as_given(wrapper, obs, self._last_original_obs))
            self._last_original_obs = wrapper.get_original_obs()
            final_obs = port.copy(wrapper.unnormalize_obs(port.native(next_obs)))
            ended = upload(step.dones, port.device)
            next_obs = choose_rows(ended, final_obs, port.copy(as_given(wrapper, step.obs, self._last_original_obs)))
            g = wrapper.get_original_reward() if isinstance(wrapper, VecNormalize) else g
        action = port.units.to_unit(step.executed_action)
        if isinstance(buffer, HindsightReplayBuffer):
            # The networks also meet relabelled steps, which the normaliser and the ceiling must make room for.
            arrived, l = buffer.in_hindsight(step)
            self.policy.margin_scale.raise_ceiling(np.minimum(l, g)[usable])  # type: ignore[operator, union-attr]
            if self.normalize_obs:
                self.policy.obs_normalizer.update(arrived)  # type: ignore[operator, union-attr]
        if isinstance(buffer, ReachAvoidReplayBuffer):
            # A time limit needs the final observation, unless the step failed anyway.
            usable = usable & ~(step.timeouts & step.lost & ~self._mode.failed(g))
            columns: dict[str, Any] = {"timeouts": step.timeouts, "usable": usable, **self._signals(step)}
            buffer.add(obs, next_obs, action, g, step.dones, **columns)
        else:
            infos = [info | {"TimeLimit.truncated": cut} for info, cut in zip(step.infos, step.timeouts, strict=True)]
            buffer.add(from_user(obs), to_numpy(next_obs), to_numpy(action), g, step.dones, infos)
