"""The questions that every learner answers, from its own networks or from what `refine` fitted."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from safety_sb3._observations import Obs, batch_length, flat, from_user, map_parts, to_numpy
from safety_sb3.controller import Controller
from safety_sb3.engine.controllers import LearnerController
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.networks.fitted import Fit
from safety_sb3.networks.privileged import padded, require_present
from safety_sb3.networks.scales import ValueUnits
from safety_sb3.questions import answer, as_state, as_tensors
from safety_sb3.stepping.actions import inside
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.user_normalizer import (
    Statistics,
    statistics_of,
    without_constants,
)


class Answering(BaseAlgorithm):
    """The part of a learner that reads its networks."""

    failure_penalty: float
    history = 0
    critic_only: tuple[str, ...] = ()
    _memory: Memory | None = None
    _mode: Mode
    _steps_learned: int = 0
    _env_adopted = False
    _saved_statistics: Statistics | None = None
    _refined: Fit | None = None
    """What `refine` fitted. It answers in place of the critic, and of the actors that it replaces."""

    @abstractmethod
    def network_value(self, obs: Obs) -> th.Tensor:
        """Values in the networks' units, of shape `(n,)`. PPO and SAC give `(n, k)` for `k` named margins.

        Args:
            obs: A batch of tensors.
        """

    @property
    def _input_space(self) -> spaces.Space:
        """What the networks see."""
        return self.observation_space if self._memory is None else self._memory.window_space

    def _for_actor(self, obs: Obs) -> Obs:
        return padded(obs, self.observation_space, self.critic_only)

    def _for_critic(self, obs: Obs) -> Obs:
        require_present(obs, self.critic_only)
        return obs

    def _wrapper_statistics(self) -> Statistics | None:
        """The statistics of the user's normalising wrapper, which the model's inputs are expected to have passed."""
        return statistics_of(self._vec_normalize_env) if self._env_adopted else self._saved_statistics

    def _value_units(self) -> ValueUnits:
        if not self._mode.is_margin:
            return ValueUnits()
        return self.policy.margin_scale.value_units(self.failure_penalty)  # type: ignore[operator, union-attr]

    def _in_env_units(self, network_value: th.Tensor) -> th.Tensor:
        units = self._value_units()
        return units.capped(units.to_env(network_value))

    def _margin_values(self, network_value: th.Tensor) -> th.Tensor:
        """In the env's units, with a column for each named margin, or one. The value is the lowest of a row."""
        return self._in_env_units(flat(network_value))

    def _deployed_values(self, obs: Obs) -> th.Tensor:
        """As `_margin_values`, from the fit if there is one."""
        if (fit := self._refined) is not None:
            return fit.margin_values(obs)
        return self._margin_values(self.network_value(self._for_critic(obs)))

    def _fitted_action(self, player: int, obs: Any) -> np.ndarray | None:
        """A player's action for what `_as_deployed` gave, if the fit acts for that player."""
        if self._refined is None or not self._refined.acts_for(player):
            return None
        batch, is_batch = as_tensors(self.policy, obs)
        space: Any = self._refined.player_spaces[player]
        actions = inside(space, self._refined.act(player, batch).numpy(force=True).reshape(-1, *space.shape))
        return actions if is_batch else actions[0]

    def as_controller(self) -> Controller:
        """The model as a `Controller`, on tensors in the env's units. It follows the model as that trains on."""
        return LearnerController(self)

    def _as_deployed(self, obs: Any, state: Any = None, episode_start: Any = None) -> Any:
        """What a user hands in, as the actors take it: with its past, and without the entries that a filter ignores."""
        if (statistics := self._wrapper_statistics()) is None and not (self._memory or self.critic_only):
            return from_user(obs)
        batch, is_batch = as_tensors(self, obs, state, episode_start)
        batch = self._for_actor(without_constants(batch, statistics))
        return map_parts(lambda part: part if is_batch else part[0], to_numpy(batch))

    def _answer(self, obs: Any, function: Callable[[Obs], th.Tensor], state: Any = None) -> np.ndarray:
        """Apply a function of batches of tensors to what a user hands in."""
        self.policy.set_training_mode(False)
        return answer(self, obs, lambda batch: function(without_constants(batch, self._wrapper_statistics())), state)

    def value(self, obs: Any, state: Any = None) -> np.ndarray:
        """The learned value, in the margins' units. In a margin mode, `>= 0` means "can win from here".

        It is an estimate, and it speaks of the future only: it leaves out `g(obs)` itself, and is not trained on
        states that have already failed.

        Args:
            obs: One observation or a batch.
            state: With `history`, the state that `predict` takes with these observations. None begins an episode.

        Returns:
            An array of shape `(n,)`, or `()` for one observation. NaN for an observation that is not finite.
        """
        if self._refined is not None:
            return self._answer(obs, lambda batch: self._deployed_values(batch).amin(1), state)
        return self.value_from(obs, self.network_value, state)

    def value_from(self, obs: Any, network_value: Callable[[Obs], th.Tensor], state: Any = None) -> np.ndarray:
        """`value` with another reading of the networks, for an algorithm that has several.

        Args:
            obs: One observation or a batch.
            network_value: From a batch of tensors to values in the networks' units, of shape `(n,)`.
            state: As in `value`.
        """
        if self._steps_learned and not self._n_updates and self._mode.keeps_pessimism:
            warnings.warn("No update has been made yet, so every state is valued safe. Learn for longer.", stacklevel=3)
        return self._answer(
            obs, lambda batch: self._margin_values(network_value(self._for_critic(batch))).amin(1), state
        )

    @property
    def margin_names(self) -> tuple[str, ...]:
        """The names of the margins that `margin_values` has a value for; empty if it has none."""
        return self.as_controller().margin_names

    def margin_values(self, obs: Any, state: Any = None) -> np.ndarray:
        """A value for each of `margin_names`: how low that margin will get, in its own units. `value` is their minimum.

        Args:
            obs: One observation or a batch.
            state: As in `value`.

        Returns:
            An array of shape `(n, k)`, or `(k,)` for one observation.
        """
        if not self.margin_names:
            raise ContractError(
                "This model has one value, for the lowest margin. Train PPO or SAC on an env that names its margins, "
                "as with_margins(env, g={...}) does, or refine the model on one."
            )
        return self._answer(obs, self._deployed_values, state)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False, **kwargs: Any
    ) -> tuple[np.ndarray, Any]:
        """SB3's `predict`, which here also takes tensors.

        Args:
            observation: One observation or a batch. It may lack the keys of `critic_only`.
            state: With `history`, what the last call returned. None begins an episode in every env.
            episode_start: With `history`, a flag for each env whose episode begins with this observation.
            deterministic: Whether to give the most likely action, which is the one to deploy. A controller that
                `refine` trained has no other.
            kwargs: Any further ones of the SB3 parent, such as `action_masks`.

        Returns:
            The action in the env's units, and the next state. With two players, the control alone.
        """
        seen = self._as_deployed(observation, state, episode_start)
        if (action := self._fitted_action(0, seen)) is None:
            action, state = super().predict(seen, state, episode_start, deterministic, **kwargs)
            action = inside(self.policy.action_space, action)
        if self._memory is not None:
            window = as_tensors(self.policy, seen)[0]
            rows = th.tensor(action, device=self.device).reshape(batch_length(window), -1)
            state = (self._memory.after(window, rows).numpy(force=True),)
        return action, state

    def remember(self, state: Any, executed_action: Any) -> Any:
        """Put the action that really ran into a state, in place of the one that `predict` proposed.

        Args:
            state: What `predict` has just returned. Without `history` it is returned as it is.
            executed_action: What a filter, say, made of that action: one for each env, in the env's units.

        Returns:
            The state for the next call.
        """
        if self._memory is None:
            return state
        width = int(np.prod(self.policy.action_space.shape or ()))
        rows = th.tensor(from_user(executed_action), dtype=th.float32).reshape(-1, width)
        return (self._memory.amended(as_state(self._memory, state, len(rows)), rows).numpy(),)
