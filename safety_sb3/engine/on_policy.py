"""The collection loop of PPO and A2C, for both kinds of env and any number of players."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from safety_sb3._arrays import upload
from safety_sb3._observations import Obs, flat, map_parts, take_rows, to_device
from safety_sb3._swap import swapped
from safety_sb3.buffers_rollout import rollout_buffer_classes
from safety_sb3.engine import defaults
from safety_sb3.engine.checkpoints import Checkpointed
from safety_sb3.errors import ContractError
from safety_sb3.networks.actors import fit_to_action_box, join
from safety_sb3.networks.named_margins import per_margin
from safety_sb3.registry import get_mode
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.storage.rollout import ModeRolloutBuffer, with_final_advantages
from safety_sb3.tensor_env import TensorVecEnv


class OnPolicyLearner(Checkpointed, OnPolicyAlgorithm):
    """The base of an on-policy algorithm. List it before the SB3 class, whose `train` it feeds with nested returns.

    It collects the rollouts, on either kind of env, and needs only that the policy is an actor-critic one.
    """

    rollout_buffer: ModeRolloutBuffer
    _WITHOUT_BUFFER: ClassVar[dict[str, Any]] = {"rollout_buffer_class": lambda *_args, **_kwargs: None}
    _COUNTED_IN_STEPS: ClassVar[set[str]] = Checkpointed._COUNTED_IN_STEPS | {"gae_lambda"}  # noqa: SLF001

    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults in a margin mode: PPO's, as far as the algorithm takes them.

        Args:
            env: The batch of envs.
            given: The user's arguments, which win.
        """
        n_envs = env.num_envs
        n_steps = given.get("n_steps", 4 * max(1, round(min(2048, 256 * n_envs**0.5) / n_envs)))
        rollout = n_steps * n_envs
        minibatches = max(4, rollout // 1024) if rollout >= 256 else 1
        while rollout % minibatches:
            minibatches -= 1
        return {
            **defaults.actor_critic(env, given),
            "n_steps": n_steps,
            "batch_size": rollout // minibatches,
            "n_epochs": 4 if rollout >= 4096 else 8,
        }

    def actor_inputs(self, env: BatchedEnv) -> dict[str, th.Tensor | None]:
        """What the policy takes as keywords besides the observation, such as action masks; by default nothing.

        It is asked before every action, in training and in evaluation. Minibatches get a field for each entry.

        Args:
            env: The batch of envs that is about to step.
        """
        return {}

    @property
    def _needs_env(self) -> bool:  # type: ignore[override]
        return type(self).actor_inputs is not OnPolicyLearner.actor_inputs

    def _setup_model(self) -> None:
        super()._setup_model()
        for player in self._players:
            fit_to_action_box(player.actor)
        self._reset_noise()
        if self._needs_buffer:
            self.rollout_buffer = self._make_buffer()

    def _make_buffer(self) -> ModeRolloutBuffer:
        cls = self.rollout_buffer_class or rollout_buffer_classes(self.mode)[isinstance(self.env, TensorVecEnv)]
        chosen = self.rollout_buffer_kwargs.get("mode")
        if not issubclass(cls, ModeRolloutBuffer) or get_mode(chosen or cls.mode).name != self.mode:
            raise ContractError(
                f"rollout_buffer_class={cls.__name__} does not compute {self.mode} returns. "
                f"Leave it out, or subclass {rollout_buffer_classes(self.mode)[0].__name__}."
            )
        return cls(
            self.n_steps,
            self._input_space,
            self.action_space,
            device=self.device,
            gae_lambda=self.gae_lambda,
            gamma=self.gamma,
            n_envs=self.n_envs,
            n_players=len(self._players),
            **{**self._buffer_options(), **self.rollout_buffer_kwargs},
        )

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self.rollout_buffer = self._make_buffer()

    def value_heads(self) -> list[nn.Module]:
        return [self.policy.value_net]

    def network_value(self, obs: Obs) -> th.Tensor:
        return per_margin(flat(self.policy.predict_values(obs)))

    def _value(self, obs: Obs) -> th.Tensor:
        return self._in_env_units(self.network_value(to_device(obs, self.device)))

    def _in_env_units(self, network_value: th.Tensor) -> th.Tensor:
        units = self._value_units()
        return units.capped(units.to_env(network_value))

    @th.no_grad()
    def collect_rollouts(self, env: Any, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the rollout buffer and compute its returns. Called by `learn`, with the arguments of SB3's method."""
        port = self._start_rollout()
        port.reads_policy_mask = True
        if self._time_scale > 1:
            rollout_buffer.gae_lambda = self.gae_lambda ** (1 / self._time_scale)
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        sample, cuts = self._sampler(n_rollout_steps), []
        for n_steps in range(n_rollout_steps):
            if self._is_time_for_new_noise(n_steps):
                self._reset_noise(port.n_envs)
            obs_tensor = to_device(self._last_obs, self.device)
            inputs = self.actor_inputs(port.env)
            actions, values, log_probs = sample(obs_tensor, **inputs)
            clipped_actions = self._units.clip(self._env_actions(actions))
            step, usable = self._step_envs(port, clipped_actions)
            callback.update_locals(locals() | self._step_locals(port, step))
            keep_going = callback.on_step()
            # When one named margin fails, the others are looked through, as a time limit is.
            cut = step.timeouts | (step.dones & (step.g < 0)) if self._n_margins else step.timeouts
            if len(rows := (cut & ~step.lost).nonzero()[0]):
                cuts.append((rows + n_steps * port.n_envs, take_rows(step.next_obs, rows)))
            rollout_buffer.add(
                obs_tensor,
                actions,
                step.g,
                self._last_episode_starts,
                values,
                log_probs,
                usable=usable,
                inputs=inputs,
                timeouts=cut,
                **self._signals(step),
            )
            if step.policy_mask is not None:
                rollout_buffer.policy_mask[n_steps] = step.policy_mask
            self._last_episode_starts = step.dones
            self._arrive_at(port, step.obs)
            if not keep_going:
                return False
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._finish_values(rollout_buffer, cuts)
        rollout_buffer.gamma, rollout_buffer.calibration = self.gamma, self._value_units()
        rollout_buffer.compute_returns_and_advantage(self._value(step.obs), step.dones)
        callback.on_rollout_end()
        return True

    def _sampler(self, n_steps: int) -> Callable[..., tuple[th.Tensor, th.Tensor, th.Tensor]]:
        """For one rollout: from observations to the joint action, the values, and each player's log-densities."""

        def sample(obs: Obs, **inputs: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
            outputs = [player.actor(obs, **inputs) for player in self._players]
            actions, values, log_densities = zip(*outputs, strict=True)
            return join(list(actions)), values[0], th.stack(log_densities, dim=1)

        return sample

    def _finish_values(self, buffer: ModeRolloutBuffer, cuts: list[tuple[np.ndarray, Obs]]) -> None:
        """Convert the values to the env's units, and value each time limit's final observation, all at once.

        `cuts` has those observations with their indices in the flattened rollout.
        """
        for column in map(th.as_tensor, (buffer.values, buffer.timeout_values)):
            column.copy_(self._in_env_units(column))
        if cuts:
            places, observations = zip(*cuts, strict=True)
            values = self._value(map_parts(lambda *parts: th.cat(parts), *observations))
            column = th.as_tensor(buffer.timeout_values).flatten(0, 1)
            column[upload(np.concatenate(places), column.device)] = values.to(column.device)

    def train(self) -> None:
        """Update the networks from the rollout just collected."""
        usable = self.rollout_buffer.usable
        # A lone step among failed ones has no spread to normalise its advantage by.
        if usable.sum() >= min(2, usable.size) and not self._is_frozen:
            self._update()
        self._after_rollout()

    def _after_rollout(self) -> None:
        """A rollout has been learned from, or passed over."""

    def minibatches(self, buffer: ModeRolloutBuffer, batch_size: int | None = None) -> Iterator[Any]:
        """What the SB3 class's `train` gets for one epoch; by default the buffer's shuffled minibatches.

        Args:
            buffer: The rollout buffer.
            batch_size: The size that `train` asks for.
        """
        return buffer.get(batch_size)

    def _update(self) -> None:
        # SB3's `explained_variance` wants NumPy.
        buffer = self.rollout_buffer
        values, returns = (th.as_tensor(column).cpu().numpy() for column in (buffer.values, buffer.returns))
        get = partial(self.minibatches, buffer)
        view, settings = SimpleNamespace(get=get, values=values, returns=returns), {}
        if not buffer.policy_mask.all():
            # The stock update knows no mask, so it gets advantages that are finished, and 0 where another drove.
            if is_asked := getattr(self, "normalize_advantage", False):
                settings = {"normalize_advantage": False}
            view.get = lambda batch_size=None: (with_final_advantages(one, is_asked) for one in get(batch_size))
        with swapped(self, rollout_buffer=view, **settings):
            super().train()

    @property
    def q_value(self) -> Callable[..., np.ndarray]:
        """Once the model is refined, `q_value(obs, control)` as SAC and DQN have it."""
        if self._refined is None:
            raise AttributeError(f"A {type(self).__name__} has no q_value until safety_sb3.refine has fitted one.")
        return self._answer_q
