"""What learning leaves: a policy's networks as a controller, and any controller with what `refine` fitted to it."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Protocol, Self

import torch as th
from gymnasium import spaces

from safety_sb3._fingerprint import layers_of, space_as_data
from safety_sb3._observations import Obs, flat
from safety_sb3._swap import has_swapped_methods
from safety_sb3._torch import has_forward_hooks
from safety_sb3.controller import Controller, Learned, design_fingerprint
from safety_sb3.modes import Mode
from safety_sb3.networks import ranges
from safety_sb3.networks.actors import Player, join
from safety_sb3.networks.copies import frozen_copy
from safety_sb3.networks.fitted import Fit
from safety_sb3.networks.privileged import padded, require_present, without
from safety_sb3.networks.scales import ValueUnits
from safety_sb3.questions import as_inputs, controls, disturbances
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.user_normalizer import Statistics, learned_behind, standardized

_KNOWN_CODE = "safety_sb3.", "stable_baselines3.", "torch.nn."


class Trainer(Protocol):
    """What a controller asks of the learner that holds it. A copy of the controller has none."""

    def lend(self, env: BatchedEnv, deterministic: bool) -> Controller:
        """As `Controller.for_env`."""

    def past_disturbances(self) -> list[Act]:
        """As `Controller.past_disturbances`."""


class PolicyController(Learned):
    """A policy of PPO, A2C, SAC or DQN, with the statistics and the units that its networks need.

    Args:
        policy: It holds all the networks.
        players: The control, and then any disturbance.
        space: What the networks see.
        mode: What was learned.

    Attributes:
        normalizer: The user's normalising wrapper that it learns behind, or that wrapper's statistics.
    """

    failure_penalty = 0.0
    normalizer: Any = None
    trainer: Trainer | None = None

    def __init__(self, policy: Any, players: Sequence[Player], space: spaces.Space, mode: Mode) -> None:
        control, *others = (player.actor.action_space for player in players)
        super().__init__(space, control, mode, next(iter(others), None))
        self.policy, self.players, self.training = policy, list(players), False

    def choose(self, index: int, inputs: Obs) -> th.Tensor:
        """A player's action as its actor puts it out."""
        return self.players[index].act(inputs, deterministic=True)

    def network_value(self, inputs: Obs) -> th.Tensor:
        """In the networks' units."""
        if not self.has_q:
            return self.policy.predict_values(inputs)
        if hasattr(self.policy, "q_net"):
            return self.policy.q_net(inputs).amax(1)
        return self.network_q(inputs, self.choose(0, inputs))

    def network_q(self, inputs: Obs, controls: th.Tensor) -> th.Tensor:
        """In the networks' units, of controls in the unit box, against the disturbance."""
        if hasattr(self.policy, "q_net"):
            return self.policy.q_net(inputs).gather(1, controls.long())
        actions = join([controls, *(self.choose(1, inputs) for _ in self.players[1:])])
        twins = th.stack(tuple(self.policy.critic(inputs, actions)), 2)
        return twins.mean(2) if self.mode.is_margin else twins.amin(2)

    @property
    def has_q(self) -> bool:
        return not hasattr(self.policy, "predict_values")

    def inputs(self, obs: Obs, for_critic: bool) -> Obs:
        """Observations as the networks take them."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        obs = standardized(obs, self.statistics)
        if for_critic:
            require_present(obs, self.traits.critic_only)
        return obs if for_critic else padded(obs, self.observation_space, self.traits.critic_only)

    def in_env_units(self, network_values: th.Tensor) -> th.Tensor:
        """With a column for each named margin, or one."""
        units = self.policy.margin_scale.value_units(self.failure_penalty) if self.mode.is_margin else ValueUnits()
        return units.capped(units.to_env(flat(network_values)))

    def control(self, obs: Obs) -> th.Tensor:
        return self.players[0].to_env(self.choose(0, self.inputs(obs, for_critic=False)))

    def disturbance(self, obs: Obs) -> th.Tensor:
        return self.players[1].to_env(self.choose(1, self.inputs(obs, for_critic=False)))

    def estimates(self, obs: Obs) -> th.Tensor:
        return self.in_env_units(self.network_value(self.inputs(obs, for_critic=True)))

    def estimate_q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        if not self.has_q:
            return super().estimate_q(obs, control)
        unit = self.players[0].units.to_unit(control)
        return self.in_env_units(self.network_q(self.inputs(obs, for_critic=True), unit)).amin(1)

    def is_familiar(self, obs: Obs) -> th.Tensor:
        require_present(obs, self.traits.critic_only)
        return super().is_familiar(obs)

    def known_range(self) -> ranges.Range:
        own, seen = (getattr(self.policy, name, None) for name in ("obs_normalizer", "seen"))
        known = ranges.behind(self.statistics, self.observation_space, {} if own is None else own.range(), self.device)
        return ranges.widened(known or super().known_range(), {} if seen is None else seen.range())

    @property
    def device(self) -> th.device:
        return self.players[0].units.device

    @property
    def statistics(self) -> Statistics | None:
        return self.normalizer if isinstance(self.normalizer, dict) else learned_behind(self.normalizer)

    def for_env(self, env: BatchedEnv, deterministic: bool = True) -> Controller:
        return self if self.trainer is None else self.trainer.lend(env, deterministic)

    def past_disturbances(self) -> list[Act]:
        return [] if self.trainer is None else self.trainer.past_disturbances()

    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        return self.policy.state_dict(), []

    def design(self) -> list[Any]:
        policy, boxes = self.policy, [space_as_data(player.actor.action_space) for player in self.players]
        flags = policy.squash_output, policy.normalize_images, getattr(policy, "use_sde", False)
        space = space_as_data(self.observation_space)
        return [space, boxes, layers_of(policy), flags, float(self.failure_penalty), *self.traits.critic_only]

    def revision(self) -> Any:
        return self.steps_learned, self.has_learned, self.failure_penalty, self.statistics, super().revision()

    def is_plain(self) -> bool:
        return _has_only_known_code(self)

    def train(self, mode: bool = True) -> Self:
        # It only ever answers. Its learner switches the networks that it updates.
        self.policy.set_training_mode(False)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        for player in self.players:
            player.units = ActionUnits(player.actor.action_space, player.actor.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        is_live = not isinstance(self.normalizer, dict | None)
        return super().__getstate__() | {"trainer": None, "normalizer": self.statistics if is_live else self.normalizer}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy(self)
        vars(twin).update(frozen_copy(vars(twin)))
        return twin


class RefinedController(Learned):
    """A controller whose values, and any players that were improved, are those that `refine` fitted.

    Args:
        base: It plays for whoever the fit does not.
        fit: What was fitted.
    """

    refinement: Any = None

    def __init__(self, base: Controller, fit: Fit) -> None:
        space = without(base.observation_space, base.traits.critic_only)
        super().__init__(space, base.action_space, base.mode, base.disturbance_space)
        self.base, self.fit, self.margin_names, self.training = base, fit, fit.margin_names, False
        self.traits, self.steps_learned = replace(base.traits, risk=fit.risk, runs_on=fit.runs_on), base.steps_learned

    @property
    def policy(self) -> Any:
        """That of a learner's controller."""
        return self.base.policy

    def _inputs(self, obs: Obs) -> Obs:
        return standardized(obs, None if self.fit.in_env_units else self.statistics)

    def control(self, obs: Obs) -> th.Tensor:
        return self.fit.act(0, self._inputs(obs)) if self.fit.acts_for(0) else controls(self.base, obs)

    def disturbance(self, obs: Obs) -> th.Tensor:
        return self.fit.act(1, self._inputs(obs)) if self.fit.acts_for(1) else disturbances(self.base, obs)

    def _against(self, obs: Obs) -> list[th.Tensor]:
        return [] if self.disturbance_space is None else [self.disturbance(obs)]

    def estimates(self, obs: Obs) -> th.Tensor:
        return self.fit.margin_values(self._inputs(obs))

    def estimate_q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        return self.fit.q(self._inputs(obs), [control, *self._against(obs)])

    def q_at(self, obs: Obs) -> Callable[[th.Tensor], th.Tensor]:
        obs = as_inputs(self, obs)
        return self.fit.q_at(self._inputs(obs), next(iter(self._against(obs)), None))

    def known_range(self) -> ranges.Range:
        statistics = None if self.fit.in_env_units else self.statistics
        return ranges.behind(statistics, self.observation_space, self.fit.features.range(), self.device)

    @property
    def device(self) -> th.device:
        return self.fit.level.device

    @property
    def statistics(self) -> Statistics | None:
        return self.base.statistics

    def for_env(self, env: BatchedEnv, deterministic: bool = True) -> Controller:
        base = self.base.for_env(env, deterministic)
        return self if base is self.base else RefinedController(base, self.fit)

    def past_disturbances(self) -> list[Act]:
        return self.base.past_disturbances()

    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        state, notes = self.base.weights() if isinstance(self.base, Learned) else ({}, [self.base.fingerprint()])
        return state | self.fit.state_dict(prefix="refined."), [*notes, str(self.fit.design)]

    def design(self) -> list[Any]:
        rest = self.base.design()[1:] if isinstance(self.base, PolicyController) else [design_fingerprint(self.base)]
        return [space_as_data(self.observation_space), *rest]

    def revision(self) -> Any:
        # A base that no longer plays decides nothing, and is not worth the time.
        plays = len(self.fit.actors) < len(self.fit.player_spaces)
        return self.stamp_of(self.fit), len(vars(self)), self.base.revision() if plays else self.statistics

    def is_plain(self) -> bool:
        return isinstance(self.base, Learned) and self.base.is_plain() and _has_only_known_code(self.fit)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        # Now, since they must not be built while an exporter traces.
        self.fit.units(0)
        return self


def _has_only_known_code(network: th.nn.Module) -> bool:
    modules = list(network.modules())
    hooks = [vars(one)[name].values() for one in modules for name in ("_forward_hooks", "_forward_pre_hooks")]
    code = [*map(type, modules), *(getattr(hook, "func", hook) for own in hooks for hook in own)]
    is_known = all(str(getattr(one, "__module__", "")).startswith(_KNOWN_CODE) for one in code)
    return is_known and not (has_forward_hooks() or any(map(has_swapped_methods, modules)))
