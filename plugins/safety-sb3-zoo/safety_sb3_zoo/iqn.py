"""Implicit quantile networks (Dabney et al., ICML 2018). A margin backup is monotone, so it applies to each draw."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

import safety_sb3 as s3

_COSINES, _DRAWS, _LEVELS_OF_MEAN = 32, 8, 16


def _midpoints(n: int) -> th.Tensor:
    return (th.arange(n)[None] + 0.5) / n


def _drawn_levels(n: int, device: th.device) -> th.Tensor:
    """For each of `n` rows, a level from each of `_DRAWS` equal slices."""
    return (th.arange(_DRAWS, device=device) + th.rand(n, _DRAWS, dtype=th.float32, device=device)) / _DRAWS


def _of_actions(values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    return values.take_along_dim(actions.long().reshape(-1, 1, 1), dim=2).squeeze(2)


def _checked_level(name: str, level: float) -> float:
    if not 0 <= level <= 1:
        raise s3.ContractError(f"{name}={level} is no level. Pass a number from 0 to 1, such as 0.05.")
    return float(level)


class QuantileNetwork(BasePolicy):
    """From observations and levels `(n, k)` to each action's value at those levels, `(n, k, actions)`."""

    frequencies: th.Tensor
    mean_levels: th.Tensor
    acting_levels: th.Tensor

    def __init__(
        self,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        dueling: bool,
        act_on_quantile: float | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dueling, self.act_on_quantile = dueling, act_on_quantile
        # The level enters before the last hidden layer, so that the others run once for all levels.
        early, late = net_arch[:-1], net_arch[-1:]
        width = early[-1] if early else features_dim
        self.trunk = nn.Sequential(*create_mlp(features_dim, -1, early, activation_fn))
        self.embedding = nn.Sequential(nn.Linear(_COSINES, width), nn.ReLU())
        self.head = nn.Sequential(*create_mlp(width, int(kwargs["action_space"].n) + dueling, late, activation_fn))
        mean = _midpoints(_LEVELS_OF_MEAN)
        acting = mean if act_on_quantile is None else th.tensor([[act_on_quantile]])
        constants = {"frequencies": math.pi * th.arange(_COSINES), "mean_levels": mean, "acting_levels": acting}
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def extra_repr(self) -> str:
        # A certificate records this text, since these two change what the same weights do.
        return f"dueling={self.dueling}, act_on_quantile={self.act_on_quantile}"

    def forward(self, obs: Any, levels: th.Tensor) -> th.Tensor:
        features = self.trunk(self.extract_features(obs, self.features_extractor))
        values = self.head(features[:, None] * (1 + self.embedding((levels[..., None] * self.frequencies).cos())))
        if not self.dueling:
            return values
        advantages = values[..., 1:]
        return values[..., :1] + advantages - advantages.mean(dim=2, keepdim=True)

    def greedy(self, obs: Any) -> th.Tensor:
        """The action that is best at the acting levels, for each observation."""
        return self(obs, self.acting_levels).mean(dim=1).argmax(dim=1)

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        return self.greedy(observation)


class IQNPolicy(DQNPolicy):
    """SB3's `DQNPolicy` with a `QuantileNetwork`."""

    def __init__(self, *args: Any, dueling: bool = False, act_on_quantile: float | None = None, **kwargs: Any) -> None:
        self.options = {"dueling": dueling, "act_on_quantile": act_on_quantile}
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> Any:
        return QuantileNetwork(**self._update_features_extractor(self.net_args), **self.options).to(self.device)  # type: ignore[arg-type]


class CnnPolicy(IQNPolicy):
    """For images."""

    def __init__(self, *args: Any, features_extractor_class: type = NatureCNN, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class MultiInputPolicy(IQNPolicy):
    """For Dict observations."""

    def __init__(self, *args: Any, features_extractor_class: type = CombinedExtractor, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class QuantileRegression(DQN):
    """SB3's DQN with the quantile loss. Each batch brings finished targets: a row of draws for each transition."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": IQNPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    replay_buffer: Any
    learning_mode: Any

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        # Within this distance the loss is quadratic and fits expectiles, which pulls the tails in. For a margin, that
        # would make the low levels too hopeful.
        kappa = 0.0 if self.learning_mode.is_margin else 1.0
        for _ in range(gradient_steps):
            batch, levels = self.replay_buffer.sample(batch_size), _drawn_levels(batch_size, self.device)
            errors = (
                batch.rewards[:, None, :]
                - _of_actions(self.q_net(batch.observations, levels), batch.actions)[..., None]
            )
            distances = nn.functional.smooth_l1_loss(errors, th.zeros_like(errors), reduction="none", beta=kappa)
            loss = ((levels[..., None] - (errors < 0).float()).abs() * distances).mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.q_net.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            self._n_updates += 1
            self.logger.record("train/loss", loss.item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


class AbstractIQN(s3.AbstractDQN, QuantileRegression):
    """IQN in the mode given as `mode=`. It learns how the outcome of each action is distributed.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"` or `"MultiInputPolicy"`.
        env: An env of any kind, with Discrete actions.
        args: The further positional arguments of SB3's `DQN`.
        act_on_quantile: The controller takes the action that is best at this level, such as 0.1. By default it takes
            the one with the best mean.
        dueling: Whether the network has one head for the state and one for each action's advantage.
        double: Whether the online network picks the next action, and the target network values it. Without, targets
            are too high, which in a margin mode means falsely safe.
        kwargs: The keywords of SB3's `DQN`, and those of every learner.
    """

    algorithm = "IQN"
    q_net: Any
    q_net_target: Any

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        act_on_quantile: float | None = None,
        dueling: bool = False,
        double: bool = True,
        **kwargs: Any,
    ) -> None:
        level = None if act_on_quantile is None else _checked_level("act_on_quantile", act_on_quantile)
        self.act_on_quantile, self.dueling, self.double = level, dueling, double
        kwargs["policy_kwargs"] = (kwargs.get("policy_kwargs") or {}) | {"dueling": dueling, "act_on_quantile": level}
        super().__init__(policy, env, *args, **kwargs)

    def network_q(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return _of_actions(self.q_net(obs, self.q_net.mean_levels), actions).mean(dim=1)

    def network_value(self, obs: Any) -> th.Tensor:
        return self.network_q(obs, self.q_net.greedy(obs))

    def next_value(self, next_obs: Any) -> th.Tensor:
        actions = (self.q_net if self.double else self.q_net_target).greedy(next_obs)
        return _of_actions(self.q_net_target(next_obs, _drawn_levels(len(actions), self.device)), actions)

    def value(self, obs: Any, state: Any = None, *, quantile: float | None = None) -> np.ndarray:
        """The learned value of following the controller, in the margins' units.

        Args:
            obs: One observation or a batch.
            state: With `history`, the state that `predict` takes with these observations.
            quantile: A level from 0 to 1; by default the mean is given. At 0.05, the outcome is estimated to be at
                least this in 95% of the runs. It speaks of the env's randomness, not of the critic's own error.

        Returns:
            An array of shape `(n,)`, or `()` for one observation.
        """
        if quantile is None:
            return super().value(obs, state)
        level = th.tensor([[_checked_level("quantile", quantile)]], dtype=th.float32, device=self.device)

        def at_level(batch: Any) -> th.Tensor:
            return _of_actions(self.q_net(batch, level), self.q_net.greedy(batch))[:, 0]

        return self.value_from(obs, at_level, state)
