"""The collection loop of SAC and DQN, for both kinds of env and any number of players."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import ReplayBufferSamples, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps

from safety_sb3._arrays import upload
from safety_sb3._observations import Obs, to_device
from safety_sb3._swap import swapped
from safety_sb3.buffers_replay import ReachAvoidReplayBuffer
from safety_sb3.engine import defaults
from safety_sb3.engine.replaying import Replaying
from safety_sb3.engine.weighting import weighted_by
from safety_sb3.errors import ContractError
from safety_sb3.networks.actors import Player
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.ports import Port

_DRAWN_TOGETHER = 8
_WIDENING, _WIDEST = 0.8, 0.05
"""The share of its gap to the best that a discrete control's target loses, and the most, in the networks' units."""


class OffPolicyLearner(Replaying):
    """The base of an algorithm with a Q-function and a replay buffer. List it before the SB3 class.

    The algorithm supplies `value_heads`, `network_q` and `next_value`. Its own `train` then gets batches whose reward
    is the finished target and whose done flag is 1. With discrete actions, it explores at its `exploration_rate`.
    """

    _COUNTED_IN_STEPS: ClassVar[set[str]] = Replaying._COUNTED_IN_STEPS | {  # noqa: SLF001
        "n_steps",
        "action_noise",
        "replay_buffer_class",
    }
    _held: th.Tensor
    """In a fast loop, the action that each env keeps for some steps; NaN where it has none."""

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults in a margin mode: DQN's for discrete actions, and otherwise SAC's but for the temperature.

        Args:
            env: The batch of envs.
            given: The user's arguments, which win.
        """
        if not isinstance(env.action_space, spaces.Box):
            return defaults.q_learning(env, given)
        return {
            **defaults.replay(env, most_steps_per_update=64),
            **defaults.common(env, given, 3e-3),
            "tau": 0.05,
            # Longer folds count the crashes of exploration against the controller.
            "n_steps": 1 if self._mode.keeps_pessimism else 3,
        }

    def choose(self, player: Player, obs: Obs, deterministic: bool, **inputs: Any) -> th.Tensor:
        chosen = player.act(obs, deterministic, **inputs)
        if deterministic or player.units.is_box:
            return chosen
        explores = th.rand_like(chosen, dtype=th.float32) < self.exploration_rate  # type: ignore[attr-defined]
        return th.where(explores, player.units.uniform(len(chosen)), chosen)

    def network_value(self, obs: Obs) -> th.Tensor:
        return self.network_q(obs, self._sample_actions(obs, deterministic=True))

    def _setup_model(self) -> None:
        if isinstance(self.action_noise, VectorizedActionNoise) and self.action_noise.n_envs != self.n_envs:
            self.action_noise = self.action_noise.base_noise
        super()._setup_model()

    def _has_actor(self) -> bool:
        return hasattr(self.policy_aliases.get("MultiInputPolicy"), "make_actor")

    def _with_own_extractors(self, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
        if not self._has_actor():
            raise ContractError(f"{type(self).__name__} acts by its critic, so critic_only cannot be. Use PPO or SAC.")
        return super()._with_own_extractors(policy_kwargs)

    def _on_new_episodes(self, port: Port, obs: Obs) -> None:
        super()._on_new_episodes(port, obs)
        self._held = th.full((port.n_envs, 1), th.nan, dtype=th.float32, device=self.device)
        if isinstance(self.replay_buffer, ReachAvoidReplayBuffer):
            self.replay_buffer.interrupt()

    @th.no_grad()
    def collect_rollouts(
        self,
        env: Any,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Add steps to the replay buffer. Called by `learn`, with the arguments of SB3's method."""
        port = self._start_rollout()
        if train_freq.frequency < 1 or (port.n_envs > 1 and train_freq.unit != TrainFrequencyUnit.STEP):
            raise ContractError(f"{train_freq} cannot be collected from {port.n_envs} envs. Pass a number of steps.")
        if self.policy.training:
            self.policy.set_training_mode(False)
        callback.on_rollout_start()
        num_collected_steps = num_collected_episodes = 0
        explorer = self._explorer()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if self._is_time_for_new_noise(num_collected_steps):
                self._reset_noise(port.n_envs)
            buffer_actions = self._explore(explorer, learning_starts, action_noise)
            actions = self._env_actions(buffer_actions)
            step, usable = self._step_envs(port, actions)
            if self._time_scale > 1:
                self._hold(buffer_actions, step.dones, replay_buffer)
            num_collected_steps += 1
            callback.update_locals(locals() | self._step_locals(port, step))
            keep_going = callback.on_step()
            self._store(replay_buffer, port, step, usable)
            self._arrive_at(port, step.obs)
            if not keep_going:
                return RolloutReturn(num_collected_steps * port.n_envs, num_collected_episodes, False)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            num_collected_episodes += self._end_episodes(step.dones, action_noise, log_interval)
        callback.on_rollout_end()
        n_steps = num_collected_steps * port.n_envs
        if self.num_timesteps <= learning_starts < self._steps_of_run and self.gradient_steps:
            # SB3's `learn` has restarted its count, and would hold the updates back for a second warm-up.
            with th.enable_grad():
                self.train(self.gradient_steps if self.gradient_steps > 0 else n_steps, self.batch_size)
        return RolloutReturn(n_steps, num_collected_episodes, True)

    @property
    def _steps_of_run(self) -> int:
        """With `schedule_steps`, all `learn` calls are one run, which warms up once."""
        return self._steps_learned if self.schedule_steps else self.num_timesteps

    def _explorer(self) -> Callable[[Obs], th.Tensor]:
        """For one rollout: from observations to the joint action that the actors would try."""
        return partial(self._sample_actions, deterministic=False)

    def _explore(self, explorer: Any, learning_starts: int, action_noise: ActionNoise | None) -> th.Tensor:
        """The joint action to try, in the unit box."""
        obs = to_device(self._last_obs, self.device)
        if self._steps_of_run < learning_starts and not (self.use_sde and self.use_sde_at_warmup):
            actions = self._units.uniform(self.n_envs)
        else:
            actions = explorer(obs)
        actions = self.explore(obs, actions)
        if action_noise is not None:
            noise = upload(action_noise(), actions.device, actions.dtype).reshape(actions.shape)
            actions = (actions + noise).clamp(-1, 1)
        if self._time_scale > 1 and self._steps_learned // self.n_envs % self._time_scale:
            actions = th.where(self._held.isnan(), actions, self._held).to(actions)
        return actions

    def explore(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        """The actions to try in training; by default those given. It is asked before every step.

        Args:
            obs: A batch of tensors, with a row for each env.
            actions: What the algorithm would try: a flat row for each, as the buffer stores them.
        """
        return actions

    def _hold(self, actions: th.Tensor, dones: np.ndarray, buffer: Any) -> None:
        """In a fast loop one step's action hardly changes Q. So it is kept for several, and a target spans those."""
        self._held = th.where(upload(dones, self.device)[:, None], th.nan, actions)
        buffer.n_steps = max(self.n_steps, 2) * self._time_scale

    def _end_episodes(self, dones: np.ndarray, action_noise: ActionNoise | None, log_interval: int | None) -> int:
        before, ended = self._episode_num, int(dones.sum())
        self._episode_num += ended
        if ended and action_noise is not None:
            action_noise.reset(**({"indices": np.flatnonzero(dones)} if self.n_envs > 1 else {}))
        if log_interval and self._episode_num // log_interval > before // log_interval:
            self.dump_logs()
        return ended

    @abstractmethod
    def next_value(self, next_obs: Obs) -> th.Tensor:
        """What targets bootstrap from, in the networks' units, of shape `(n, k)`. Each of the `k` is backed up.

        In a margin mode it must hold no entropy bonus.

        Args:
            next_obs: A batch of tensors.
        """

    @abstractmethod
    def network_q(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        """Q-values in the networks' units, of shape `(n,)`.

        Args:
            obs: A batch of tensors.
            actions: A flat row for each, as the buffer stores them: a Box's are in [-1, 1].
        """

    @th.no_grad()
    def sample_targets(self, buffer: Any, batch_size: int) -> ReplayBufferSamples:
        """A batch whose reward is the finished target, in the networks' units, and whose done flag is 1.

        Args:
            buffer: The replay buffer.
            batch_size: The number of transitions.
        """
        batch = buffer.sample(batch_size, env=self._vec_normalize_env)
        v_next = self.next_value(batch.next_observations)
        if isinstance(buffer, ReachAvoidReplayBuffer):
            calibration = self._value_units()
            targets = calibration.to_network(buffer.targets(batch, calibration.to_env(v_next), self.gamma, calibration))
            if calibration.edge is not None and self._mode.arrived is not None and not self._units.is_box:
                targets = targets - self._lost_advantage(batch.observations, batch.actions[:, :1])
        else:
            discounts = self.gamma if batch.discounts is None else batch.discounts
            targets = self._mode.target(batch.rewards, v_next, 1 - batch.dones, discounts, {})
        return ReplayBufferSamples(
            batch.observations, batch.actions, batch.next_observations, th.ones_like(targets), targets
        )

    def _lost_advantage(self, obs: Obs, controls: th.Tensor) -> th.Tensor:
        """Advantage learning (Bellemare et al., AAAI 2016), which leaves the best control and its value as they are.

        Arriving a step later costs less than a network errs, so without it the policy may wait for ever.
        """
        own = self._own_controller()
        gaps = own.network_value(obs).flatten() - own.network_q(obs, controls).flatten()
        return (_WIDENING * gaps).clamp(0, _WIDEST)[:, None]

    def _batches(
        self, count: int, size: int, reader: Callable[[Obs], th.Tensor] | None
    ) -> Iterator[tuple[Obs, th.Tensor, th.Tensor]]:
        """Observations, actions and targets for `count` updates. With a `reader`, its features stand in."""
        # Drawing a batch costs mostly overhead, and the target network hardly moves within a few updates.
        together = _DRAWN_TOGETHER if reader is not None and self._mode.is_margin else 1
        for done in range(0, count, together):
            self._reset_noise()
            batch = self.sample_targets(self.replay_buffer, size * min(together, count - done))
            if reader is None:
                yield batch.observations, batch.actions, batch.rewards
            else:
                features = reader(batch.observations)
                yield from zip(features.split(size), batch.actions.split(size), batch.rewards.split(size), strict=True)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Update the networks from replay.

        Args:
            gradient_steps: The number of updates.
            batch_size: The number of transitions in each.
        """
        if getattr(self.replay_buffer, "n_usable", 1) > 0 and not self._is_frozen:
            is_weighted = getattr(self.replay_buffer, "is_weighted", False)
            with weighted_by(self.replay_buffer, self) if is_weighted else nullcontext():
                self._update(gradient_steps, batch_size)

    def _update(self, gradient_steps: int, batch_size: int) -> None:
        view = SimpleNamespace(sample=lambda size, env=None, own=self.replay_buffer: self.sample_targets(own, size))
        # SB3's update reads the buffer from an attribute, and has no hook for the targets.
        with swapped(self, replay_buffer=view):
            super().train(gradient_steps, batch_size)

    def q_value(self, obs: Any, control: Any, state: Any = None) -> np.ndarray:
        """The value of taking `control` now and following the learned controller afterwards, in the margins' units.

        With two players, it is the value against the learned disturbance.

        Args:
            obs: One observation or a batch.
            control: One action for each observation, or one for all, in the env's units.
            state: As in `value`.

        Returns:
            An array of shape `(n,)`, or `()` for one observation.
        """
        return self._answer_q(obs, control, state)
