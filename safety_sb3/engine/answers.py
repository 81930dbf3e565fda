"""The controller that a learner holds, and the questions that it answers for the learner."""

from abc import abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from safety_sb3._observations import Obs, batch_length, from_user, to_numpy
from safety_sb3.controller import Controller, Learned, Traits
from safety_sb3.engine.controllers import Hooked
from safety_sb3.errors import ContractError
from safety_sb3.learned import PolicyController, RefinedController
from safety_sb3.modes import Mode
from safety_sb3.networks.actors import Player
from safety_sb3.networks.fitted import Fit
from safety_sb3.networks.scales import ValueUnits
from safety_sb3.questions import answer, as_state, as_tensors, checked_controls
from safety_sb3.stepping.actions import inside
from safety_sb3.stepping.batching import BatchedEnv, simulator
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.user_normalizer import Statistics, learned_behind, unstandardized

_HOOKS = "network_value", "network_q", "disturbance_against", "choose", "actor_inputs"


class Answering(BaseAlgorithm):
    """The part of a learner that hands its networks to a controller, and asks that."""

    failure_penalty: float
    history = 0
    critic_only: tuple[str, ...] = ()
    _memory: Memory | None = None
    _mode: Mode
    _players: list[Player]
    _margin_names: tuple[str, ...] = ()
    """Those whose values the networks learn."""
    _steps_learned: int = 0
    _time_scale: int = 1
    _is_learning = False
    _needs_env = False
    _env_adopted = False
    _saved_statistics: Statistics | None = None
    _refined: Fit | None = None
    """What `refine` fitted. It answers in place of the critic, and of the actors that it replaces."""
    _controller: Any = None
    _built_from: tuple[Any, ...] = ()
    _writes: Any = None

    @abstractmethod
    def network_value(self, obs: Obs) -> th.Tensor:
        """Values in the networks' units, of shape `(n,)`. PPO and SAC give `(n, k)` for `k` named margins.

        Args:
            obs: A batch of tensors.
        """

    @abstractmethod
    def _is_as_built(self) -> bool:
        """Whether its critic still calls every state safe, as a new one does."""

    @property
    def _input_space(self) -> spaces.Space:
        """What the networks see."""
        return self.observation_space if self._memory is None else self._memory.window_space

    def _wrapper_statistics(self) -> Statistics | None:
        """The statistics of the user's normalising wrapper, which the model's inputs are expected to have passed."""
        return learned_behind(self._vec_normalize_env) if self._env_adopted else self._saved_statistics

    def _value_units(self) -> ValueUnits:
        if not self._mode.is_margin:
            return ValueUnits()
        return self.policy.margin_scale.value_units(self.failure_penalty)  # type: ignore[operator, union-attr]

    def as_controller(self) -> Learned:
        """The `Controller` that holds the model's networks, and so follows their training. `refine` replaces it."""
        hooks = [getattr(getattr(self, name, None), "__func__", getattr(self, name, None)) for name in _HOOKS]
        sources = id(self), self.policy, self._players, self._refined, self._mode, self._time_scale, *hooks
        if self._controller is None or sources != self._built_from:
            is_ours = all(hook is None or getattr(hook, "__module__", "").startswith("safety_sb3.") for hook in hooks)
            own = self._new_controller(PolicyController if is_ours else Hooked)
            self._controller = own if self._refined is None else RefinedController(own, self._refined)
            self._built_from = sources
        self._brief(self._controller if self._refined is None else self._controller.base)
        return self._controller

    def _new_controller(self, cls: Any) -> Any:
        own = cls(self.policy, self._players, self._input_space, self._mode)
        own.traits = Traits(type(self).__name__, self._memory, self.critic_only, self._time_scale)
        own.margin_names, own.needs_env, own.has_learned = self._margin_names, self._needs_env, False
        own.trainer = SimpleNamespace(lend=self._lend, past_disturbances=self._archived_disturbances)
        if cls is Hooked:
            own.learner = self
        return self._brief(own)

    def _brief(self, own: PolicyController) -> PolicyController:
        """Tell it what has changed besides the weights."""
        # Learning never takes it back to how it was built, but loaded weights can. Looking waits for the device.
        if not self._is_learning and (writes := next(self.policy.parameters())._version) != self._writes:
            own.has_learned, self._writes = False, writes
        vars(own).update(
            failure_penalty=self.failure_penalty,
            steps_learned=self._steps_learned,
            normalizer=self._vec_normalize_env if self._env_adopted else self._saved_statistics,
            has_learned=own.has_learned or not self._is_as_built(),
        )
        return own

    def _own_controller(self) -> Any:
        """That of its own networks, also if it is refined."""
        held = self.as_controller()
        return held.base if isinstance(held, RefinedController) else held

    def _lend(self, env: BatchedEnv, deterministic: bool) -> Controller:
        if self.env is not None and simulator(env) is simulator(self.env):
            if self._is_learning:
                raise ContractError("This is the training env, whose episodes it would cut. Pass a second instance.")
            # Training cannot pick its episodes up where it left them.
            self._last_obs = None
        if deterministic and not self._needs_env:
            return self._own_controller()
        return self._new_controller(Hooked).playing(env, deterministic)

    def _archived_disturbances(self) -> list[Act]:
        return []

    def _answer(self, obs: Any, question: Callable[[Any, Obs], th.Tensor], state: Any = None) -> np.ndarray:
        """Ask the controller about what a user hands in, which has passed any normalising wrapper, as in SB3."""
        held = self.as_controller()
        return answer(held, obs, lambda batch: question(held, unstandardized(batch, held.statistics)), state)

    @th.no_grad()
    def _act(self, player: int, obs: Any, state: Any, starts: Any, deterministic: bool, **kwargs: Any) -> Any:
        """A player's action for what a user hands in, and the windows that it saw."""
        held, own, actor = self.as_controller(), self._own_controller(), self._players[player].actor
        windows, is_batch = as_tensors(held, obs, state, starts)
        given, space = unstandardized(windows, held.statistics), actor.action_space
        if (deterministic and not kwargs) or (self._refined is not None and self._refined.acts_for(player)):
            rows = (held.disturbance if player else held.control)(given)
            actions = rows.numpy(force=True).reshape(-1, *space.shape)
        else:
            ask = actor.predict if player else super().predict
            actions = ask(to_numpy(own.inputs(given, for_critic=False)), deterministic=deterministic, **kwargs)[0]
        return inside(space, actions if is_batch else actions.squeeze(0)), windows

    def value(self, obs: Any, state: Any = None) -> np.ndarray:
        """The learned value, in the margins' units. In a margin mode, `>= 0` means "can win from here".

        It is an estimate, and it speaks of the future only: it leaves out `g(obs)` itself, and is not trained on
        states that have already failed.

        Args:
            obs: One observation or a batch.
            state: With `history`, the state that `predict` takes with these observations. None begins an episode.

        Returns:
            An array of shape `(n,)`, or `()` for one observation. NaN where the networks know nothing: for an
            observation that is not finite or far outside the range of training, and before the first update.
        """
        return self._answer(obs, lambda held, batch: held.value(batch), state)

    def value_from(self, obs: Any, network_value: Callable[[Obs], th.Tensor], state: Any = None) -> np.ndarray:
        """`value` with another reading of the networks, for an algorithm that has several.

        Args:
            obs: One observation or a batch.
            network_value: From a batch of tensors to values in the networks' units, of shape `(n,)`.
            state: As in `value`.
        """
        own = self._own_controller()

        def value(batch: Obs) -> th.Tensor:
            batch = unstandardized(batch, own.statistics)
            return own.where_known(batch, own.in_env_units(network_value(own.inputs(batch, for_critic=True))).amin(1))

        return answer(own, obs, value, state)

    def _answer_q(self, obs: Any, control: Any, state: Any = None) -> np.ndarray:
        return self._answer(obs, lambda held, batch: held.q(batch, checked_controls(held, control, batch)), state)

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
        return self._answer(obs, lambda held, batch: held.margin_values(batch), state)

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
        action, windows = self._act(0, observation, state, episode_start, deterministic, **kwargs)
        if self._memory is not None:
            rows = th.tensor(action, device=self.device).reshape(batch_length(windows), -1)
            state = (self._memory.after(windows, rows).numpy(force=True),)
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
