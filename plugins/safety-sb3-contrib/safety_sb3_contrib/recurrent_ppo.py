"""PPO with an LSTM, whose state is the controller's memory."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import safety_sb3 as s3

_HIDDEN = 32
_SEQUENCE = 16
"""The most steps that a gradient goes back through."""
_FIXED = ("n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs", "features_extractor_class")


class WithoutState(BaseFeaturesExtractor):
    """The observation, out of an input that also holds the LSTMs' state."""

    def __init__(self, space: spaces.Box, state_width: int) -> None:
        super().__init__(space, space.shape[0] - state_width)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs[:, : self.features_dim]


def _cell(lstm: Any, features: th.Tensor, hidden: th.Tensor, cell: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """One step of a one-layer LSTM, in operators that every export can take."""
    gates = nn.functional.linear(features, lstm.weight_ih_l0, lstm.bias_ih_l0)
    gates = gates + nn.functional.linear(hidden, lstm.weight_hh_l0, lstm.bias_hh_l0)
    admit, keep, candidate, reveal = _quarters(gates)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return reveal.sigmoid() * cell.tanh(), cell


def _quarters(rows: th.Tensor) -> list[th.Tensor]:
    width = rows.shape[-1] // 4
    return [rows[..., i * width : (i + 1) * width] for i in range(4)]


class StatefulPolicy(RecurrentActorCriticPolicy):
    """sb3-contrib's policy, on inputs that hold the observation and then the states of its two LSTMs.

    It so acts and values as a policy without memory does. Only `evaluate_actions`, for training, takes sequences.
    """

    predict = BasePolicy.predict

    def __init__(self, *args: Any, lstm_hidden_size: int = _HIDDEN, **kwargs: Any) -> None:
        for name in kwargs.keys() & _FIXED:
            raise s3.ContractError(f"The actor and the critic each have a one-layer LSTM. Leave {name} out.")
        kwargs |= {
            "lstm_hidden_size": lstm_hidden_size,
            "features_extractor_class": WithoutState,
            "features_extractor_kwargs": {"state_width": 4 * lstm_hidden_size},
        }
        super().__init__(*args, **kwargs)

    def states(self, inputs: th.Tensor) -> list[th.Tensor]:
        """The actor's hidden and cell states, and then the critic's."""
        return _quarters(inputs[:, self.features_dim :].float())

    def _advanced(self, inputs: th.Tensor, is_actor: bool) -> tuple[th.Tensor, th.Tensor]:
        features, states = self.pi_features_extractor(inputs.float()), self.states(inputs)
        return (
            _cell(self.lstm_actor, features, *states[:2])
            if is_actor
            else _cell(self.lstm_critic, features, *states[2:])
        )

    def next_state(self, inputs: th.Tensor) -> th.Tensor:
        """`states` for the next step, side by side."""
        return th.cat([*self._advanced(inputs, True), *self._advanced(inputs, False)], dim=1)

    def get_distribution(self, obs: Any) -> Any:  # type: ignore[override]
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(self._advanced(obs, True)[0]))

    def predict_values(self, obs: Any) -> th.Tensor:  # type: ignore[override]
        return self.value_net(self.mlp_extractor.forward_critic(self._advanced(obs, False)[0]))

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:  # type: ignore[override]
        return self.get_distribution(observation).get_actions(deterministic=deterministic)

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[th.Tensor, ...]:  # type: ignore[override]
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic=deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)


class AbstractRecurrentPPO(s3.OnePlayer, s3.OnPolicyLearner, RecurrentPPO):
    """RecurrentPPO in the mode given as `mode=`, with the parameters of sb3-contrib's and those of every learner.

    The policy is `"MlpLstmPolicy"`, or `"MlpPolicy"` for the same, and the observation is a flat Box. `predict`,
    `value`, filters and exported files carry the LSTMs' state as they carry that of `history`.
    """

    algorithm = "RecurrentPPO"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(
        ("MlpLstmPolicy", "MlpPolicy"), StatefulPolicy
    )
    policy: Any

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super().margin_defaults(env, given)
        defaults["policy_kwargs"]["net_arch"] = [64, 64]
        return defaults

    def recurrent_width(self) -> int:
        return 4 * self.policy_kwargs.get("lstm_hidden_size", _HIDDEN)

    def minibatches(self, buffer: Any, batch_size: int | None = None) -> Iterator[Any]:
        """Runs of consecutive steps of one env, each with the state that it began with, as sb3-contrib takes them."""
        units, n_steps = buffer.calibration, buffer.buffer_size
        length = min(_SEQUENCE, n_steps)
        n_runs = -(-n_steps // length)
        times = th.arange(n_runs * length, device=self.device)

        def runs(column: Any) -> th.Tensor:
            # The last run is filled up with repeats, which the mask leaves out.
            steps = th.as_tensor(column, device=self.device)[times.clamp(max=n_steps - 1)]
            return steps.transpose(0, 1).reshape(-1, length, *steps.shape[2:]).float()

        columns = {
            "observations": runs(buffer.observations),
            "actions": runs(buffer.actions),
            "old_values": units.to_network(runs(buffer.values)),
            "old_log_prob": runs(buffer.log_probs),
            "advantages": runs(buffer.advantages) / units.scale,
            "returns": units.to_network(runs(buffer.returns)),
            "episode_starts": runs(buffer.episode_starts),
            "mask": runs(buffer.usable) * (times < n_steps).reshape(-1, length).repeat(buffer.n_envs, 1),
            "policy_mask": runs(buffer.usable & buffer.policy_mask),
        }
        order = th.randperm(len(columns["mask"]), device=self.device)
        for chosen in order.split(max(1, batch_size // length) if batch_size else len(order)):
            batch = SimpleNamespace(**{name: column[chosen].flatten(0, 1) for name, column in columns.items()})
            states = [state[None].contiguous() for state in self.policy.states(batch.observations[::length])]
            batch.lstm_states = RNNStates(tuple(states[:2]), tuple(states[2:]))
            batch.policy_mask = batch.policy_mask / batch.policy_mask.mean().clamp(min=1e-8)
            # One step alone has no spread to normalise its advantage by.
            if batch.mask.sum() > 1:
                yield batch
