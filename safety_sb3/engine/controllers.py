"""A learner, and a past actor of its league, as a `Controller`."""

from collections.abc import Callable
from copy import copy
from functools import reduce
from typing import Any, Self

import torch as th

from safety_sb3._fingerprint import layers_of, space_as_data
from safety_sb3._observations import Obs
from safety_sb3._swap import has_swapped_methods
from safety_sb3._torch import Watch, has_forward_hooks
from safety_sb3.controller import Controller, Learned
from safety_sb3.errors import ContractError
from safety_sb3.networks.actors import Player, frozen_copy
from safety_sb3.networks.privileged import require_present, without
from safety_sb3.questions import as_inputs
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.batching import BatchedEnv, simulator
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.user_normalizer import (
    Statistics,
    find_normalizer,
    ranges,
    standardized,
    statistics_of,
    without_constants,
)

_KNOWN_CODE = "safety_sb3.", "stable_baselines3.", "torch.nn."


class LearnerController(Learned):
    """Reads a learner as it is at each call, so that a filter follows a model that trains on."""

    def __init__(self, learner: Any, env: BatchedEnv | None = None, deterministic: bool = True) -> None:
        control, *others = (player.actor.action_space for player in learner._players)
        space = without(learner._input_space, () if learner._refined is None else learner.critic_only)
        super().__init__(space, control, learner.learning_mode, next(iter(others), None))
        self._memory, self._critic_only = learner._memory, learner.critic_only
        self._learner, self.policy, self._env, self._deterministic = learner, learner.policy, env, deterministic
        self._env_normalizes = statistics_of(find_normalizer(env)) is not None
        self._watch = Watch()
        self.needs_env, self.steps_learned, self.training = learner._needs_env, learner._steps_learned, False

    def _inputs(self, obs: Obs) -> Obs:
        if self.policy.training:
            self.policy.set_training_mode(False)
        return (without_constants if self._env_normalizes else standardized)(obs, self.statistics)

    def _act(self, player: int, obs: Obs) -> th.Tensor:
        inputs = self._learner.actor_inputs(self._env) if self.needs_env and self._env is not None else {}
        return self._learner._deployed(player, self._inputs(obs), self._deterministic, **inputs)

    def control(self, obs: Obs) -> th.Tensor:
        return self._act(0, obs)

    def disturbance(self, obs: Obs) -> th.Tensor:
        return self._act(1, obs)

    def value(self, obs: Obs) -> th.Tensor:
        return self.margin_values(obs).amin(1)

    def margin_values(self, obs: Obs) -> th.Tensor:
        return self._learner._deployed_values(self._inputs(obs))

    def q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        return self._learner._q_of_control(self._inputs(obs), control)

    def _q_at(self, obs: Obs) -> Callable[[th.Tensor], th.Tensor] | None:
        if (fit := self._learner._refined) is None:
            return None
        obs = as_inputs(self, obs)
        return fit.q_at(self._inputs(obs), None if self.disturbance_space is None else self.disturbance(obs))

    def is_familiar(self, obs: Obs) -> th.Tensor:
        fit, checks = self._learner._refined, [] if self._env_normalizes else ranges(obs, self.statistics)
        if fit is None:
            require_present(obs, self._critic_only)
        if (own := getattr(self.policy, "obs_normalizer", None) if fit is None else fit.features) is not None:
            checks += own.ranges(self._inputs(obs))
        return reduce(th.logical_and, checks) if checks else super().is_familiar(obs)

    @property
    def _risk(self) -> float | None:
        return getattr(self._learner._refined, "risk", None)

    @property
    def _ends_at_target(self) -> bool:
        return super()._ends_at_target and not getattr(self._learner._refined, "runs_on", False)

    @property
    def has_q(self) -> bool:
        return hasattr(self._learner, "network_q") or self._learner._refined is not None

    @property
    def margin_names(self) -> tuple[str, ...]:  # type: ignore[override]
        fit = self._learner._refined
        return self._learner._margin_names if fit is None else fit.margin_names

    @property
    def device(self) -> th.device:
        return self._learner.device

    @property
    def statistics(self) -> Statistics | None:
        return self._learner._wrapper_statistics()

    def for_env(self, env: BatchedEnv, deterministic: bool = True) -> Controller:
        learner = self._learner
        if learner.env is not None and simulator(env) is simulator(learner.env):
            if learner._is_learning:
                raise ContractError("This is the training env, whose episodes it would cut. Pass a second instance.")
            # Training cannot pick its episodes up where it left them.
            learner._last_obs = None
        return LearnerController(learner, env, deterministic)

    def past_disturbances(self) -> list[Act]:
        return self._learner._archived_disturbances()

    def snapshot(self) -> Self:
        twin = copy(self._learner)
        networks = {name: value for name, value in vars(twin).items() if isinstance(value, th.nn.Module)}
        vars(twin).update(frozen_copy(networks | {"_players": twin._players, "_memory": twin._memory}, self.policy))
        twin._saved_statistics, twin._env_adopted, twin.env = self.statistics, False, None
        twin.device = th.device("cpu")
        twin.policy.cpu().requires_grad_(False).set_training_mode(False)
        for player in twin._players:
            player.units = ActionUnits(player.actor.action_space, twin.device)
        frozen = type(self)(twin)
        if twin._refined is not None:
            # As a submodule, so that the exporter finds its weights. Its action units must not be built while tracing.
            frozen.fit = twin._refined.cpu()
            frozen.fit.units(0)
        return frozen

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The learner itself holds an env and open log files.
        return self.snapshot()

    def _weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        state, fit = self.policy.state_dict(), self._learner._refined
        return (state, []) if fit is None else (state | fit.state_dict(prefix="refined."), [str(fit.design)])

    def _design(self) -> list[Any]:
        policy, learner = self.policy, self._learner
        boxes = [space_as_data(player.actor.action_space) for player in learner._players]
        flags = policy.squash_output, policy.normalize_images, getattr(policy, "use_sde", False)
        design = [
            space_as_data(self.observation_space),
            boxes,
            layers_of(policy),
            flags,
            float(learner.failure_penalty),
        ]
        return [*design, *self._critic_only]

    def revision(self) -> Any:
        fit = self._learner._refined
        # The compiled updates write to the weights without counting a version.
        counts = self._learner._steps_learned, self._learner._n_updates, fit
        if self._watch.networks != (networks := (self.policy,) if fit is None else (self.policy, fit)):
            self._watch = Watch(*networks)
        return *counts, self.statistics, self._watch.stamp()

    def _tape_stamp(self) -> Any:
        learner = self._learner
        if self.policy.training:
            self.policy.set_training_mode(False)
        own = learner.failure_penalty, learner.policy, len(vars(learner)), len(vars(self))
        return own if learner.device.type == "cpu" and not has_forward_hooks() else None

    def _has_only_known_code(self) -> bool:
        modules = [module for network in self._watch.networks for module in network.modules()]
        hooks = [hook for one in modules for hook in (*one._forward_hooks.values(), *one._forward_pre_hooks.values())]
        owners = [self, self._learner, *modules]
        code = [*map(type, owners), *(getattr(hook, "func", hook) for hook in hooks)]
        is_known = all(str(getattr(one, "__module__", "")).startswith(_KNOWN_CODE) for one in code)
        return is_known and self._learner.policy is self.policy and not any(map(has_swapped_methods, owners))


class PastActor(Controller):
    """A copy of a player's actor, with the observation statistics that it was used to. Its value claims nothing."""

    def __init__(self, player: Player, policy: Any) -> None:
        super().__init__(policy.observation_space, player.actor.action_space)
        # PPO's control is the whole policy, which holds the disturbance too.
        others = [policy.dstb_actor] if player.actor is policy else []
        normalizer = getattr(policy, "obs_normalizer", None)
        self.actor, self.normalizer = frozen_copy((player.actor, normalizer), policy, *others)
        self._player = Player(player.name, self.actor, player.columns, player.sign)
        self.eval()

    def control(self, obs: Obs) -> th.Tensor:
        return self._player.to_env(self._player.act(obs, deterministic=True))

    def value(self, obs: Obs) -> th.Tensor:
        return th.full_like(self.control(obs)[:, 0], th.nan)
