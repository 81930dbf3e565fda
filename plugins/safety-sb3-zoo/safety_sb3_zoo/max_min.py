"""Q-learning for a game in which both players choose among a few actions, and the disturbance answers the control."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.dqn.policies import DQNPolicy

import safety_sb3 as s3


def _row_of(table: th.Tensor, controls: th.Tensor) -> th.Tensor:
    return table.take_along_dim(controls.long().reshape(-1, 1, 1), dim=1)[:, 0]


def _saddle(table: th.Tensor) -> th.Tensor:
    """For each table, the control whose worst case is best, and the disturbance that gives that case."""
    controls = table.amin(dim=2).argmax(dim=1)
    return th.stack([controls, _row_of(table, controls).argmin(dim=1)], dim=1)


class MaxMinPolicy(DQNPolicy):
    """SB3's Q-network with an output for each pair of actions. As a policy it is the control."""

    def __init__(self, observation_space: spaces.Space, action_space: Any, *args: Any, **kwargs: Any) -> None:
        self.table_shape = tuple(action_space.nvec.tolist())
        super().__init__(observation_space, spaces.Discrete(int(action_space.nvec.prod())), *args, **kwargs)
        self.action_space = action_space[0]

    def table(self, obs: Any) -> th.Tensor:
        """Q, of shape `(n, controls, disturbances)`."""
        return self.q_net(obs).reshape(-1, *self.table_shape)

    def _predict(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        return self.table(obs).amin(dim=2).argmax(dim=1)


class CnnPolicy(MaxMinPolicy):
    """For images."""

    def __init__(self, *args: Any, features_extractor_class: type = NatureCNN, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class MultiInputPolicy(MaxMinPolicy):
    """For Dict observations."""

    def __init__(self, *args: Any, features_extractor_class: type = CombinedExtractor, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class BestAnswer(BasePolicy):
    """The disturbance: the worst answer, by the same table, to the control's own choice."""

    def __init__(self, control: MaxMinPolicy, action_space: spaces.Space) -> None:
        super().__init__(control.observation_space, action_space, normalize_images=control.normalize_images)
        self.control = control

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        return _saddle(self.control.table(observation))[:, 1]


class TakesPairs(OffPolicyAlgorithm):
    """It stands between SB3's DQN and that one's base, to which DQN says that it takes only Discrete actions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supported_action_spaces"] = (spaces.MultiDiscrete,)
        super().__init__(*args, **kwargs)


class MaxMinDQN(DQN, TakesPairs):
    """SB3's DQN on pairs of actions."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MaxMinPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        # SB3 would explore with a pair, where the control alone is asked for.
        actions, state = self.policy.predict(observation, state, episode_start, deterministic)
        explores = not deterministic and np.random.random(actions.shape) < self.exploration_rate
        return np.where(explores, np.random.randint(self.policy.table_shape[0], size=actions.shape), actions), state  # type: ignore[index]


class AbstractDQN2P(s3.PairOfPlayers, s3.AbstractDQN, MaxMinDQN):
    """Two-player DQN in the mode given as `mode=`: `V = max over controls of min over disturbances of Q`.

    The env's action is a `MultiDiscrete([controls, disturbances])`, and its `ctrl_action_dim` is 1. The disturbance
    is taken to know the control, which is the cautious reading. It takes the parameters of SB3's `DQN`,
    `ctrl_action_dim`, and those of every learner. It keeps no league.
    """

    policy: Any

    def actors(self) -> tuple[Any, Any]:
        return self.policy, BestAnswer(self.policy, self.action_space[1])  # type: ignore[index]

    def disturbance_against(self, obs: Any, controls: th.Tensor) -> th.Tensor:
        return _row_of(self.policy.table(obs), controls).argmin(dim=1, keepdim=True)

    def explore(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        # The minimum of a row decides its worth, so a control that is only being tried also meets its worst answer.
        controls, disturbances = actions.split(1, dim=1)
        answers = th.rand(controls.shape, device=self.device) >= self.exploration_rate
        drawn = th.randint_like(disturbances, self.policy.table_shape[1])
        return th.cat([controls, th.where(answers, self.disturbance_against(obs, controls), drawn)], dim=1)

    def _outputs(self, actions: th.Tensor) -> th.Tensor:
        """Which output of the network stands for each pair. A single column holds those already."""
        return actions if actions.shape[1] == 1 else actions[:, :1] * self.policy.table_shape[1] + actions[:, 1:]

    def sample_targets(self, buffer: Any, batch_size: int) -> ReplayBufferSamples:
        batch = super().sample_targets(buffer, batch_size)
        return batch._replace(actions=self._outputs(batch.actions))

    def network_q(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return super().network_q(obs, self._outputs(actions))

    def network_value(self, obs: Any) -> th.Tensor:
        return self.policy.table(obs).amin(dim=2).amax(dim=1)

    def next_value(self, next_obs: Any) -> th.Tensor:
        # The double estimator, for both choices.
        return self.q_net_target(next_obs).gather(1, self._outputs(_saddle(self.policy.table(next_obs))))
