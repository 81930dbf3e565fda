"""Controllers that need more of a learner than its policy: its own hooks, or a past actor of its league."""

from copy import copy
from typing import Any, Self

import torch as th

from safety_sb3._observations import Obs
from safety_sb3.controller import Controller
from safety_sb3.learned import PolicyController
from safety_sb3.networks.actors import Player
from safety_sb3.networks.copies import frozen_copy, without_training
from safety_sb3.stepping.batching import BatchedEnv


class Hooked(PolicyController):
    """For an algorithm that reads its networks in its own way, and for play with exploration noise."""

    learner: Any
    _env: BatchedEnv | None = None
    _deterministic = True

    def playing(self, env: BatchedEnv, deterministic: bool) -> Self:
        """A twin that reads what it needs from this env."""
        vars(twin := copy(self)).update(vars(self), _env=env, _deterministic=deterministic)
        return twin

    def choose(self, index: int, inputs: Obs) -> th.Tensor:
        more = self.learner.actor_inputs(self._env) if self.needs_env and self._env is not None else {}
        return self.learner.choose(self.players[index], inputs, self._deterministic, **more)

    def network_value(self, inputs: Obs) -> th.Tensor:
        return self.learner.network_value(inputs)

    def network_q(self, inputs: Obs, controls: th.Tensor) -> th.Tensor:
        if len(self.players) > 1:
            controls = th.cat([controls, self.learner.disturbance_against(inputs, controls).to(controls)], dim=1)
        return self.learner.network_q(inputs, controls)

    @property
    def has_q(self) -> bool:
        return hasattr(self.learner, "network_q")

    def is_plain(self) -> bool:
        return False

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.learner.device = super()._apply(*args, **kwargs).device
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"learner": without_training(self.learner), "_env": None}


class PastActor(Controller):
    """A copy of a player's actor, with the observation statistics that it was used to. Its value claims nothing."""

    def __init__(self, player: Player, policy: Any) -> None:
        super().__init__(policy.observation_space, player.actor.action_space)
        # PPO's control is the whole policy, which holds the disturbance too.
        others = [policy.dstb_actor, getattr(policy, "seen", None)] if player.actor is policy else []
        normalizer = getattr(policy, "obs_normalizer", None)
        self.actor, self.normalizer = frozen_copy((player.actor, normalizer), *others)
        self._player = Player(player.name, self.actor, player.columns, player.sign)
        self.eval()

    def control(self, obs: Obs) -> th.Tensor:
        return self._player.to_env(self._player.act(obs, deterministic=True))

    def value(self, obs: Obs) -> th.Tensor:
        return th.full_like(self.control(obs)[:, 0], th.nan)
