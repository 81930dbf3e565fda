"""The rollout buffer behind every mode and both kinds of storage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from safety_sb3._arrays import Array, like, upload
from safety_sb3._migration import ReachAvoidAttributes
from safety_sb3._observations import Obs
from safety_sb3._torch import widest_float
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.networks.named_margins import soft_minimum
from safety_sb3.networks.scales import ValueUnits
from safety_sb3.registry import get_mode
from safety_sb3.storage.columns import Storage, write
from safety_sb3.storage.returns import nested_returns


class Minibatch(NamedTuple):
    """The fields of SB3's `RolloutBufferSamples`, and which rows were played against the current disturbance."""

    observations: Obs
    actions: th.Tensor
    old_values: th.Tensor
    old_log_prob: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    live: th.Tensor | None
    """1 or 0 for each row; None if all were."""
    policy_mask: th.Tensor | None = None
    """0 where another controller drove, and otherwise the weight that makes their mean 1. None if none did."""


def with_final_advantages(batch: Any, standardizes: bool) -> Any:
    """A minibatch whose advantages are standardised, if that is asked for, over the rows that the policy drove.

    They are then multiplied by the mask, so that a plain mean over the batch is the mean over those rows.
    """
    advantages, mask = batch.advantages, batch.policy_mask
    if mask is None:
        if standardizes and len(advantages) > 1:
            std, mean = th.std_mean(advantages)
            advantages = (advantages - mean).div_(std.add_(1e-8))
    else:
        n = mask.count_nonzero()
        if standardizes:
            centred = (advantages - (advantages * mask).mean()) * (mask > 0)
            std = (centred.square().sum() / (n - 1).clamp(min=1)).sqrt()
            advantages = th.where(n > 1, centred / (std + 1e-8), advantages)
        advantages = advantages * mask
    if isinstance(batch, Minibatch):
        return batch._replace(advantages=advantages)
    return SimpleNamespace(**vars(batch) | {"advantages": advantages})


class ModeRolloutBuffer(ReachAvoidAttributes, Storage, RolloutBuffer):
    """SB3's rollout buffer with nested returns. Its columns are in the env's units, and keep their shape.

    Args:
        buffer_size: The steps that each env takes in a rollout.
        observation_space: Any space that SB3 takes, Dict included.
        action_space: The space of the joint action.
        device: Where minibatches are delivered, and where a tensor buffer keeps its columns.
        gae_lambda: The weight λ of the later return against the next value.
        gamma: The discount.
        n_envs: The number of envs.
        n_players: With more than one, `log_probs` has a last axis with an entry for each.
        mode: The backup; by default the class's.
        n_margins: The number of named margins, or 0. They are kept as `signals["margins"]`, and `values` and `returns`
            have a last axis with an entry for each. The advantage is that of their soft minimum.
        options: The keywords of the mode's backup, such as `terminal_type`.

    Attributes:
        rewards: The margins `g`, as the env gave them.
        signals: A column for each signal of the mode, such as `signals["l_x"]`.
        policy_mask: False where another controller drove.
        returns: `G[t] = backup(g[t], l[t], (1-λ) V(s[t+1]) + λ G[t+1])`.
    """

    mode: str | Mode
    value_lambda: float | None = None
    """λ for `returns` alone; None for `gae_lambda`."""
    focus_on_boundary = False
    """Whether `get` draws states that are valued near 0 more often than others."""
    _held: Any = None
    """What `_for_training` gave, while several epochs share it."""
    live: np.ndarray | None = None
    """For each env, 1 if it meets the current disturbance in this rollout and 0 if an archived one. None for all."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        n_players: int = 1,
        mode: str | None = None,
        n_margins: int = 0,
        **options: Any,
    ) -> None:
        self.mode, self.options = mode or self.mode, options
        self._mode = get_mode(self.mode).with_options(**options)
        self._n_players, self._n_margins = n_players, n_margins
        self.calibration = ValueUnits()
        super().__init__(buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs)

    def reset(self) -> None:
        """Forget the rollout."""
        self.observations, self.actions = self._observation_column(), self._action_column()
        self.rewards, self.advantages, self.episode_starts = (self._column() for _ in range(3))
        self.values, self.returns, self.timeout_values = (self._value_column() for _ in range(3))
        self.timeouts = self._column(dtype=th.bool)
        self.log_probs = self._column(() if self._n_players == 1 else (self._n_players,))
        self.signals = self._signal_columns(self._mode.signals)
        self._inputs: list[dict[str, th.Tensor | None]] = []
        self.usable, self.policy_mask = np.ones((2, self.buffer_size, self.n_envs), bool)
        self.pos, self.full = 0, False

    def _value_column(self) -> Array:
        return self._column((self._n_margins,) if self._n_margins else ())

    def add(
        self,
        obs: Obs,
        action: Array,
        reward: Array,
        episode_start: Array,
        value: th.Tensor,
        log_prob: th.Tensor,
        *,
        timeouts: Array | None = None,
        timeout_values: Array | None = None,
        usable: np.ndarray | None = None,
        inputs: dict[str, th.Tensor | None] | None = None,
        **signals: Array,
    ) -> None:
        """Store one step of every env.

        Args:
            obs: Where the step started.
            action: What the policy sampled.
            reward: The margin `g` of the state arrived in.
            episode_start: Where this is an episode's first step.
            value: The value of `obs`.
            log_prob: The log-probability of `action`.
            timeouts: Where a time limit cut the episode after this step.
            timeout_values: There, the value of the final observation; by default `value`.
            usable: Where the step may be learned from; by default everywhere.
            inputs: What the actor got besides `obs`, such as action masks. Minibatches get a field for each.
            signals: The mode's signals, such as `l_x=`.
        """
        for name, column in self.signals.items():
            if signals.get(name) is None:
                raise ContractError(f"A {self._mode.name} buffer needs {name} on every step. Pass {name}= to add().")
            write(column, self.pos, signals[name])
        write(self.observations, self.pos, obs)
        write(self.actions, self.pos, action)
        write(self.rewards, self.pos, reward)
        write(self.episode_starts, self.pos, episode_start)
        write(self.values, self.pos, value)
        write(self.log_probs, self.pos, log_prob)
        if timeouts is not None:
            write(self.timeouts, self.pos, timeouts)
            write(self.timeout_values, self.pos, value if timeout_values is None else timeout_values)
        if usable is not None:
            self.usable[self.pos] = usable
        self._inputs.append(inputs or {})
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: Array) -> None:
        """Fill `returns` and `advantages`.

        Args:
            last_values: The values of the observations after the last step.
            dones: Where the last step ended an episode.
        """
        ended, v_next = self._column(dtype=th.bool), self._value_column()
        ended[:-1], v_next[:-1] = self.episode_starts[1:] != 0, self.values[1:]
        write(ended, -1, dones)
        write(v_next, -1, last_values)

        def like_values(column: Array) -> Array:
            return column[..., None] if column.ndim < v_next.ndim else column

        g, ended, timeouts = map(like_values, (self.rewards, ended, self.timeouts))
        signals, units = {name: like_values(column) for name, column in self.signals.items()}, self.calibration
        v_next += timeouts * (self.timeout_values - v_next)

        mode = self._mode.with_options(**self.options)

        def returns(weight: float) -> Array:
            steps = g, signals, ended & ~timeouts, v_next, like(weight, v_next) * ~ended
            # Ending every margin's backup at a failure would raise their soft minimum, and give crashing early an
            # advantage. With a target, an ending is a loss for all of them.
            return nested_returns(mode, *steps, self.gamma, units, looks_past_failures=mode.keeps_pessimism)

        self.returns = returns(self.gae_lambda)
        if units.is_linear:
            self.advantages = self.returns - self.values
        else:
            after, before = units.to_network(self.returns), units.to_network(self.values)
            if self._n_margins:
                after, before = (like(soft_minimum(th.as_tensor(one).float()), one) for one in (after, before))
            self.advantages = units.scale * (after - before)
        if self.value_lambda is not None:
            self.returns = returns(self.value_lambda)

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        """Shuffled minibatches, with values, advantages and returns in the networks' units.

        Args:
            batch_size: The size of a minibatch; by default the whole rollout.
        """
        rows, columns, shares = self._held or self._for_training()
        order = self._order(len(rows), shares)
        size, kind = batch_size or len(order), SimpleNamespace if self._inputs[0] else Minibatch
        pieces = [repeat(None) if c is None else c.index_select(0, order).split(size) for c in columns.values()]
        # Observations can be large, so they alone are gathered a minibatch at a time.
        for index, *fields in zip(rows.index_select(0, order).split(size), *pieces, strict=False):
            named = dict(zip(columns, fields, strict=True))
            if (mask := named["policy_mask"]) is not None:
                named["policy_mask"] = mask / mask.mean().clamp(min=1e-8)
            yield kind(observations=self._gather(self.observations, index), **named)

    def unshuffled(self) -> tuple[Minibatch, Callable[[], th.Tensor]]:
        """All usable rows, with a `policy_mask` of 0s and 1s, and a function that draws an epoch's indices of them."""
        rows, columns, shares = self._held or self._for_training()
        return Minibatch(self._gather(self.observations, rows), **columns), partial(self._order, len(rows), shares)

    def _order(self, n: int, shares: th.Tensor | None) -> th.Tensor:
        """Which of the `n` usable rows an epoch takes, in turn."""
        order = upload(np.random.permutation(n), self.device)
        if shares is not None:
            # Systematic resampling: as many draws as rows, evenly spaced along the running sum of their weights.
            marks = (th.arange(n, dtype=shares.dtype, device=self.device) + np.random.random()) / n
            order = th.searchsorted(shares, marks).clamp_(max=n - 1).index_select(0, order)
        return order

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Within the block nothing is written, so that all epochs share one conversion to the networks' units."""
        self._held = self._for_training()
        try:
            yield
        finally:
            self._held = None

    def _for_training(self) -> tuple[th.Tensor, dict[str, Any], th.Tensor | None]:
        """The usable rows' indices, their fields in the networks' units, and any running shares to draw them by."""
        if not self.full:
            raise RuntimeError(f"The rollout has {self.pos} of its {self.buffer_size} steps. Fill it first.")
        calibration, rows = self.calibration, upload(np.flatnonzero(self.usable), self.device)
        columns = {
            "actions": self._gather(self.actions, rows).float(),
            "old_values": calibration.to_network(self._gather(self.values, rows)),
            "old_log_prob": self._gather(self.log_probs, rows),
            "advantages": self._gather(self.advantages, rows) / calibration.scale,
            "returns": calibration.to_network(self._gather(self.returns, rows)),
            "live": None if self.live is None else upload(self.live, self.device)[rows % self.n_envs],
            "policy_mask": None
            if self.policy_mask[self.usable].all()
            else self._gather(self.policy_mask, rows).float(),
        }
        for name, first in self._inputs[0].items():
            inputs: list[Any] = [row[name] for row in self._inputs]
            columns[name] = None if first is None else th.stack(inputs).flatten(0, 1)[rows]
        if not self.focus_on_boundary:
            return rows, columns, None
        # A weight depends on the state alone, so it biases no fit.
        weights = (columns["old_values"].reshape(len(rows), -1).amin(1).abs() + 0.1).pow(-2)
        sums = weights.cumsum(0, dtype=widest_float(self.device))
        return rows, columns, sums / sums[-1]
