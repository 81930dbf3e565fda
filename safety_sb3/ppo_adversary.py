"""A PPO learner whose one player is the disturbance, against a controller that does not change."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import to_device
from safety_sb3.networks.actors import Player
from safety_sb3.ppo_base import AbstractPPO
from safety_sb3.stepping import game
from safety_sb3.stepping.batching import BatchedEnv, policy_for
from safety_sb3.stepping.memory import Memory
from safety_sb3.stepping.ports import Port, Step
from safety_sb3.stepping.user_normalizer import statistics_of


class Adversary(AbstractPPO):
    """It learns the value of `control`, the first `dim` entries of the action, and descends it."""

    def __init__(self, control: game.Act, dim: int, env: BatchedEnv, memory: Memory | None, **settings: Any) -> None:
        self._control, self._dim, self._memory = control, dim, memory
        super().__init__(policy_for(env), env, **settings)

    def _setup_model(self) -> None:
        self.action_space = game.split(self.action_space, self._dim)[1]
        super()._setup_model()

    def _adopt_env(self) -> None:
        super()._adopt_env()
        if statistics_of(self._vec_normalize_env) is None:
            # A wrapper that is turned off for the attack is none of its own.
            self._vec_normalize_env = None

    def _setup_inputs(self) -> None:
        """It sees what the controller remembers."""

    def _check_players(self, env: BatchedEnv) -> None:
        """The frozen controller is the game's other player."""

    def _make_players(self) -> list[Player]:
        return [Player("dstb", self.policy, slice(None), -1.0)]

    def _step_envs(self, port: Port, actions: th.Tensor) -> tuple[Step, np.ndarray]:
        joint = game.together(self._control, lambda _: actions)(to_device(self._last_obs, port.device))
        return super()._step_envs(port, joint)
