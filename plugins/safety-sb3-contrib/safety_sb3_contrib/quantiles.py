"""What the two quantile critics share."""

from abc import abstractmethod
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import safety_sb3 as s3

SHARPNESS = 50.0
"""The factor on values while a margin learner trains.

sb3-contrib's loss is quadratic for errors below 1, and scaled margins are smaller than that. Without the factor, the
critics would learn expectiles, which are less cautious than the quantiles that they are read as.
"""


class QuantileLearner(s3.OnePlayer, s3.OffPolicyLearner):
    """A critic that learns the distribution of the value. Each of its quantiles is backed up on its own."""

    @abstractmethod
    def quantiles(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        """The critic's quantiles in the networks' units, of shape `(n, k)`.

        Args:
            obs: A batch of tensors.
            actions: A flat row for each, as the replay buffer stores them.
        """

    def network_q(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return self.quantiles(obs, actions).mean(dim=1)

    def value(self, obs: Any, quantile: float | None = None, state: Any = None) -> np.ndarray:  # type: ignore[override]
        """The learned value of following the controller, in the margins' units.

        Args:
            obs: One observation or a batch.
            quantile: A level from 0 to 1; by default the mean is given. At 0.05, the outcome is estimated to be at
                least this in 95% of the runs. It speaks of the env's randomness, and does not bound the critic's own
                error. Levels beyond the outermost learned ones give those.
            state: With `history`, the state that `predict` takes with these observations. Pass it by name.

        Returns:
            An array of shape `(n,)`, or `()` for one observation.
        """
        if quantile is None:
            return super().value(obs, state)
        if not 0 <= quantile <= 1:
            raise s3.ContractError(f"quantile={quantile} is no level. Pass a number from 0 to 1, such as 0.05.")

        def at_level(batch: Any) -> th.Tensor:
            atoms = self.quantiles(batch, self.greedy_actions(batch))
            # The i-th of k sorted atoms stands at the level (i + 1/2) / k.
            k = atoms.shape[1]
            return atoms.quantile(float(np.clip((quantile * k - 0.5) / max(k - 1, 1), 0, 1)), dim=1)

        return self.value_from(obs, at_level, state)

    @abstractmethod
    def greedy_actions(self, obs: Any) -> th.Tensor:
        """The controller's actions, as the replay buffer stores them.

        Args:
            obs: A batch of tensors.
        """

    @property
    def sharpness(self) -> float:
        """The factor by which the critics' outputs are magnified during `train`."""
        return SHARPNESS if self.learning_mode.is_margin else 1.0

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        with ExitStack() as stack:
            for head in self.value_heads():
                stack.enter_context(head.register_forward_hook(lambda _head, _inputs, out: out * self.sharpness))
            super().train(gradient_steps, batch_size)

    def sample_targets(self, buffer: Any, batch_size: int) -> ReplayBufferSamples:
        batch = super().sample_targets(buffer, batch_size)
        return batch._replace(rewards=batch.rewards * self.sharpness)
