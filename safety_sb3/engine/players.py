"""The players' side of the naming law. The loops and updates go over a list of players, however long."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs
from safety_sb3.engine.checkpoints import Checkpointed
from safety_sb3.networks.actors import Player
from safety_sb3.stepping.batching import AnyEnv, as_batch
from safety_sb3.stepping.game import control_dim, declared_control_dim, split


class OnePlayer:
    """The mixin of a one-player algorithm, whose control chooses the whole action. List it first among the bases."""

    policy: Any

    def control_actor(self) -> Any:
        """The network that acts; by default the policy."""
        return self.policy

    def _make_players(self) -> list[Player]:
        return [Player("ctrl", self.control_actor(), slice(None), 1.0)]


class PairOfPlayers(Checkpointed):
    """The mixin of a two-player algorithm. List it first among the bases, and implement `actors`.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class. Its `action_space` is the
            control's.
        env: An env of any kind whose action is the control followed by the disturbance: a flat Box, or a
            MultiDiscrete of two choices.
        args: The SB3 parent's further positional arguments.
        ctrl_action_dim: How many leading entries of the action are the control; by default the env's attribute.
        kwargs: The algorithm's keywords.
    """

    n_players = 2

    def __init__(
        self, policy: Any, env: AnyEnv | None, *args: Any, ctrl_action_dim: int | None = None, **kwargs: Any
    ) -> None:
        if env is not None:
            env = as_batch(env, kwargs.get("verbose", 0))
            # SB3's `load` constructs without the number, and then sets the one that the file holds.
            is_pending = ctrl_action_dim is None and not kwargs.get("_init_setup_model", True)
            ctrl_action_dim = declared_control_dim(env) if is_pending else control_dim(env, ctrl_action_dim)
        self.ctrl_action_dim: Any = ctrl_action_dim
        super().__init__(policy, env, *args, **kwargs)

    @abstractmethod
    def actors(self) -> tuple[Any, Any]:
        """The control's network and the disturbance's. Each is an SB3 policy whose `action_space` is its own part."""

    def disturbance_against(self, obs: Obs, controls: th.Tensor) -> th.Tensor:
        """The disturbance that Q is taken against. By default it is the actor's, which does not see the control.

        Args:
            obs: A batch of tensors.
            controls: A flat row for each, as the buffer stores them.
        """
        return self._players[1].act(obs, deterministic=True)

    def _control_space(self) -> Any:
        return split(self.action_space, self.ctrl_action_dim)[0]

    def _make_players(self) -> list[Player]:
        (ctrl, dstb), dim = self.actors(), self.ctrl_action_dim
        return [Player("ctrl", ctrl, slice(dim), 1.0), Player("dstb", dstb, slice(dim, None), -1.0)]

    def _adopt_env(self) -> None:
        super()._adopt_env()
        if self.env is not None:
            control_dim(self.env, self.ctrl_action_dim)

    def predict_disturbance(self, obs: Any, deterministic: bool = True, state: Any = None) -> np.ndarray:
        """The learned disturbance, in the env's units, as a bare array.

        Args:
            obs: One observation or a batch.
            deterministic: Whether to give the most likely one.
            state: With `history`, the state that `predict` takes with these observations.
        """
        return self._act(1, obs, state, None, deterministic)[0]
