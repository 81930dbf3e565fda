"""What the two collection loops share: taking a step, and the statistics, schedules and log that follow from it."""

import time
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed

from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3.engine.learner import Learner
from safety_sb3.engine.record import count_episodes, new_record
from safety_sb3.engine.time_scale import TimeScale
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import declared_time_limit, margin_names_of
from safety_sb3.stepping.memory import newest
from safety_sb3.stepping.ports import NumpyPort, Port, Step, open_port
from safety_sb3.stepping.recent import RecentEpisodes
from safety_sb3.stepping.user_normalizer import in_env_units, undone_on_refusal
from safety_sb3.storage.returns import MARGINS
from safety_sb3.tensor_env import TensorVecEnv


class Collector(Learner):
    """A learner that steps its env through a port."""

    _port: Port | None
    _episode_lengths: TimeScale | None
    _episode_record: dict[str, Any] | None = None
    """What training's episodes have shown. None if the model began its training in a release that kept none."""

    def _adopt_env(self) -> None:
        super()._adopt_env()
        self._port, self._episode_lengths = None, None
        # An update's figures stay on the device until the log is written.
        self._unlogged: dict[str, th.Tensor] = {}

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ContractError("This model has no env to learn from. Pass env= to load, or call set_env.")
        self._check_env(self.env)
        if self._margin_names:
            self._require_margins(margin_names_of(self.env), "env")
        if self._awaits_seed and self.seed is not None:
            # Only now, so that loading leaves the caller's generators alone. The env was seeded then.
            set_random_seed(seed := self._seed_to_go_on_with(), using_cuda=self.device.type == "cuda")
            self.action_space.seed(seed)
            self._awaits_seed = False
        restarts = reset_num_timesteps or self._last_obs is None
        with undone_on_refusal(self._vec_normalize_env):
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
            if restarts or self._port is None:
                obs, self._last_obs, self._port = self._last_obs, None, open_port(self.env, self._mode, self._memory)
                self._on_new_episodes(self._port, self._port.adopt(newest(self.observation_space, obs)))
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return result

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        """SB3's `learn`.

        Args:
            total_timesteps: The env steps to take, summed over all envs.
            args: As in SB3.
            kwargs: As in SB3: `callback`, `log_interval`, `tb_log_name`, `reset_num_timesteps`, `progress_bar`.
        """
        if self._controller is not None:
            # It must notice weights that were loaded since, before learning writes to them too.
            self.as_controller()
        self._is_learning = True
        try:
            return super().learn(total_timesteps, *args, **kwargs)  # type: ignore[safe-super]
        finally:
            self._is_learning, self._writes = False, next(self.policy.parameters())._version
            # For whoever holds the controller.
            self.as_controller()

    def _start_rollout(self) -> Port:
        """The port to collect from. Both loops call this before each rollout."""
        assert self._port is not None, "learn() opens the port"
        if self._last_obs is None:
            # The env was borrowed since the last rollout.
            with undone_on_refusal(self._vec_normalize_env):
                obs = self._port.reset()
            self._last_episode_starts = np.ones(self.n_envs, bool)
            if self._vec_normalize_env is not None:
                self._last_original_obs = self._vec_normalize_env.get_original_obs()
            self._on_new_episodes(self._port, obs)
        return self._port

    def _on_new_episodes(self, port: Port, obs: Obs) -> None:
        """Collection starts afresh from `obs`."""
        self._recent = RecentEpisodes(port.n_envs, self._mode, self._stats_window_size)
        self._in_failure = np.zeros(port.n_envs, bool)
        if not self._steps_learned:
            self._episode_record = new_record()
        if self._finds_time_scale and self._episode_lengths is None:
            self._episode_lengths = TimeScale(port.n_envs, declared_time_limit(port.env))
        self._arrive_at(port, obs)

    def _arrive_at(self, port: Port, obs: Obs) -> None:
        self._last_obs = port.native(obs)
        if self.normalize_obs:
            self.policy.obs_normalizer.update(obs)  # type: ignore[operator, union-attr]
        if self._mode.is_margin:
            self.policy.seen.update(in_env_units(self._vec_normalize_env, obs))  # type: ignore[operator, union-attr]

    def _step_envs(self, port: Port, actions: th.Tensor) -> tuple[Step, np.ndarray]:
        """Step with actions in the env's units. Returns the step, and which of its rows may be learned from."""
        try:
            with undone_on_refusal(self._vec_normalize_env):
                step = port.step(actions)
        except BaseException:
            # The envs have moved on without a record, so a later `learn` must reset them.
            self._last_obs = None
            raise
        self.num_timesteps += port.n_envs
        self._steps_learned += port.n_envs
        # An env that runs on after a failure must teach the same as one that stops there.
        usable, self._in_failure = ~self._in_failure, self._mode.failed(step.g) & ~step.dones
        self._recent.add(step)
        if has_ended := np.count_nonzero(step.dones):
            self._count_endings(step, self._recent.newest)
        if isinstance(port, NumpyPort):
            is_sb3s = type(self)._update_info_buffer is BaseAlgorithm._update_info_buffer
            if not (is_sb3s and step.info_keys.isdisjoint(("episode", "is_success"))):
                self._update_info_buffer(step.infos, step.dones)
        elif self.ep_info_buffer is not None and has_ended:
            # What SB3's Monitor would have put there.
            seconds, ended = (time.time_ns() - self.start_time) / 1e9, self._recent.newest[-self._stats_window_size :]
            rows = zip(ended["total"].tolist(), ended["length"].tolist(), strict=True)
            self.ep_info_buffer.extend({"r": total, "l": length, "t": seconds} for total, length in rows)
        if not self.bootstrap_on_timeout:
            step.timeouts = np.zeros_like(step.timeouts)
        if self._mode.is_margin:
            self.policy.margin_scale.observe(self._mode, step, usable)  # type: ignore[operator, union-attr]
        if (placed := self.after_step(step.next_obs, step.dones, self._in_failure)) is not None:
            step.obs = port.restarted(step.dones, placed)
        return step, usable

    def after_step(self, arrived: Obs, ended: np.ndarray, failed: np.ndarray) -> Obs | None:
        """A hook for an algorithm that counts visits or chooses its own starts. By default it does nothing.

        Args:
            arrived: Where the step arrived in each env, before any reset, as a batch of tensors.
            ended: Where the episode ended. Those envs have been reset.
            failed: Where the env runs on in a failed state.

        Returns:
            None; or, if it has put envs that ended into other states, the observations of all envs.
        """
        return None

    def restart_episodes(self, seed: int) -> None:
        """Between two rollouts, begin new episodes in all envs. It is for an algorithm that compares episodes.

        Args:
            seed: Seeds the env. The same seed gives the same starts, if the env can be seeded.
        """
        # A tensor env may draw from torch's generator, but the actors' noise must not repeat.
        with th.random.fork_rng():
            th.manual_seed(seed)
            self.env.seed(seed)  # type: ignore[union-attr]
            self._last_obs = None
            self._start_rollout()

    def _count_endings(self, step: Step, episodes: np.ndarray) -> None:
        if self._episode_record is not None:
            count_episodes(self._episode_record, self._steps_learned, episodes)
        if self._finds_time_scale and (lengths := self._episode_lengths) is not None:
            lengths.add(np.flatnonzero(step.dones), episodes["length"], step.timeouts)
            self._time_scale, self._finds_time_scale = max(self._time_scale, lengths.factor), not lengths.is_settled

    def _buffer_options(self) -> dict[str, Any]:
        return {**self._mode.options, **({"n_margins": self._n_margins} if self._n_margins else {})}

    def _signals(self, step: Step) -> dict[str, Any]:
        """What a buffer keeps of a step beside its reward."""
        return step.signals | {MARGINS: step.margins} if self._n_margins else step.signals

    @property
    def _is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.policy.parameters())

    def _reset_noise(self, n_envs: int = 1) -> None:
        """Draw every player new exploration matrices, if gSDE is in use."""
        for player in self._players if self.use_sde else ():
            player.actor.reset_noise(n_envs)

    def _is_time_for_new_noise(self, steps_into_rollout: int) -> bool:
        """Whether gSDE draws new exploration matrices before this step."""
        periodic = self.sde_sample_freq > 0 and steps_into_rollout % self.sde_sample_freq == 0
        return self.use_sde and (steps_into_rollout == 0 or periodic)

    def _step_locals(self, port: Port, step: Step) -> dict[str, Any]:
        """A step under the names that SB3's callbacks look for in `locals`."""
        obs = step.obs if self._memory is None else newest(self.observation_space, step.obs)
        return {"new_obs": port.native(obs), "rewards": step.g, "infos": step.infos, **port.endings(step)}

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        done = (
            self._steps_learned / self.schedule_steps
            if self.schedule_steps
            else num_timesteps / max(total_timesteps, 1)
        )
        self._current_progress_remaining = 1 - min(done, 1.0)
        self._anneal_gamma(min(done, 1.0))

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write the log, with the safety figures and a tensor env's metrics beside SB3's."""
        for name, figure in self._recent.summary().items():
            self.logger.record(f"rollout/{name}", figure)
        self.logger.record("train/gamma", self.gamma)
        if self._time_scale > 1:
            self.logger.record("train/time_scale", self._time_scale)
        for name in list(self._unlogged):
            self.logger.record(f"train/{name}", self._unlogged.pop(name).item())
        if isinstance(self.env, TensorVecEnv):
            for name, metric in self.env.metrics().items():
                self.logger.record(f"env/{name}", float(metric))
        if self._mode.is_margin and self.ep_success_buffer:
            # SB3 would log info["is_success"] under the same name as the mode's own verdict.
            self.ep_success_buffer.clear()
        # A tensor env may end more episodes in one step than SB3's window holds, and the means above cover them all.
        with swapped(self, ep_info_buffer=() if isinstance(self.env, TensorVecEnv) else self.ep_info_buffer):
            super().dump_logs(*args, **kwargs)
