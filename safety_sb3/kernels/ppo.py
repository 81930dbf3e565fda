"""PPO's step in kernels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, flat
from safety_sb3.kernels.elementary import HALF, ONE, ZERO, clamp, exp, f32
from safety_sb3.kernels.jit import floats, inner, kernel, record
from safety_sb3.kernels.network import (
    PIECE,
    Network,
    as_rows,
    backward,
    critic_slopes,
    forward,
    load,
    row_reader,
    sheets,
)
from safety_sb3.kernels.optimizers import CompiledStepper
from safety_sb3.networks.actors import Player
from safety_sb3.storage.rollout import ModeRolloutBuffer
from safety_sb3.updates.plain import feature_reader, mlps_of
from safety_sb3.updates.ppo import FIGURES, Heads, PPOUpdate

_PLAYER = record("first_layer end_layer first_column width log_std log_std_grad learns", "sign entropy_weight")
_MASK, _LIVE, _ADVANTAGE = -3, -2, -1
"""A sample is a row: its features, action, old log-densities, old values and returns, and then these three."""


class Networks:
    """Each player's actor and, last, the value. Their input is the first rows of `samples`."""

    def __init__(self, policy: Any, players: list[Player]) -> None:
        actors = [player.actor for player in players]
        widths, self.n_values = [actor.action_net.out_features for actor in actors], policy.value_net.out_features
        self.n_features, self.width = policy.features_dim, sum(widths)
        self.samples = sheets(self.n_features + self.width + len(players) + 2 * self.n_values + 3)
        self.all = Network(self.samples, [*(mlps_of(actor)[0] for actor in actors), mlps_of(policy)[1]])
        self.scratch, rows, ends, starts = sheets(self.n_values), [], self.all.ends, np.cumsum([0, *widths])
        self.grads = [self.all.grads_of(i) for i in range(len(ends) - 1)]
        for i, (player, actor) in enumerate(zip(players, actors, strict=True)):
            as_rows(actor.log_std.detach()[None], 1, widths[i])
            self.grads[i][actor.log_std] = grad = th.zeros_like(actor.log_std)
            spread = actor.log_std.data_ptr(), grad.data_ptr()
            rows.append((ends[i], ends[i + 1], starts[i], widths[i], *spread, 0, player.sign, 0))
        self.players = np.array(rows, _PLAYER)

    def update(self, *arguments: Any, **keywords: Any) -> PPOUpdate:
        """For the arguments of `PPOUpdate`."""
        return CompiledPPOUpdate(self, *arguments, **keywords)

    def heads(self, players: list[Player]) -> Heads:
        """As `plain_heads`."""
        read, (centre, half_width) = row_reader(players[0].actor, players[0].actor, self.n_features), self.box(players)

        def heads(obs: Obs) -> tuple[th.Tensor, th.Tensor]:
            outputs, width = self.all(read(obs)), self.width
            return th.from_numpy(centre + half_width * outputs[:, :width]), th.from_numpy(outputs[:, width:])

        return heads

    def box(self, players: list[Player]) -> np.ndarray:
        """The centre and the half width of the box that each entry of the means is stretched to."""
        box = np.array([[0], [1]], np.float32).repeat(self.width, 1)
        for player in players:
            if (own := getattr(player.actor, "action_box", None)) is not None:
                box[:, player.columns] = own.centre.numpy(), own.half_width.numpy()
        return box


class CompiledPPOUpdate(PPOUpdate):
    """The same step, for plain networks. Its minibatches are tables with a row for each sample."""

    def __init__(self, nets: Networks, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._nets, players = nets, self.players
        grads, self._box = dict(nets.grads[-1]), nets.box(players)
        for row, player, own in zip(nets.players, players, nets.grads, strict=False):
            row["learns"], row["entropy_weight"] = player in self.entropy_weights, self.entropy_weights.get(player, 0)
            grads |= own if player in self.entropy_weights else {}
        self._steppers = [CompiledStepper(player.optimizer, grads) for player in players]
        self._table: np.ndarray | None = None

    def minibatches(self, buffer: ModeRolloutBuffer, size: int | None, standardizes: bool) -> Iterator[Any]:
        if self._table is None:
            (whole, self._draw), policy = buffer.unshuffled(), self.players[0].actor
            n, features = len(whole.actions), feature_reader(policy, policy)(whole.observations)
            masks = (th.ones(n) if mask is None else mask for mask in (whole.policy_mask, whole.live))
            fields = whole.actions, whole.old_log_prob, whole.old_values, whole.returns, *masks, whole.advantages
            self._table = as_rows(th.cat([features, *map(flat, fields)], 1), n, self._nets.samples.shape[1])
        table, size = self._table.take(self._draw().numpy(), 0), size or len(self._table)
        return ((table[start : start + size], bool(standardizes)) for start in range(0, len(table), size))

    def differentiate(self, batch: Any) -> th.Tensor:
        nets, figures = self._nets, np.zeros(len(FIGURES))
        value_clip = math.inf if self.value_clip is None else self.value_clip
        weights = float(self.clip), float(value_clip), float(self.value_weight), float(self.prior_weight)
        memory = nets.samples, nets.all.outputs, nets.scratch
        _gradients(nets.players, nets.all.layers, *memory, self._box, *batch, weights, figures)
        return th.from_numpy(figures)

    def step(self) -> None:
        for stepper in self._steppers:
            stepper.step(self.max_grad_norm)


@inner
def _scales(table: np.ndarray, standardizes: bool) -> tuple[Any, Any, Any, Any]:
    """What `with_final_advantages` subtracts and multiplies by, and the factors that give the two masks a mean of 1."""
    driven = live = total = squares = 0.0
    for row in table:
        driven += row[_MASK]
        live += row[_LIVE]
        total += row[_MASK] * row[_ADVANTAGE]
    mean, gain = 0.0, 1.0
    if standardizes and driven > 1:
        mean = total / driven
        for row in table:
            squares += row[_MASK] * (row[_ADVANTAGE] - mean) ** 2
        gain = 1 / (math.sqrt(squares / (driven - 1)) + 1e-8)
    return f32(mean), f32(gain), f32(len(table) / driven if driven else 0), f32(len(table) / live if live else 0)


@inner(sums=True)
def _surrogate(log_ratio: np.ndarray, ratio: np.ndarray, gain: np.ndarray, mask: np.ndarray, clip: Any, n: int) -> Any:
    """Sums of the surrogate, the divergence and the clipped rows. `gain` becomes the first's slope at the log-ratio."""
    surrogate = divergence = n_clipped = ZERO
    for j in range(n):
        unclipped, clipped = gain[j] * ratio[j], gain[j] * clamp(ratio[j], ONE - clip, ONE + clip)
        gain[j] = ZERO if clipped < unclipped else unclipped
        surrogate += clipped if clipped < unclipped else unclipped
        divergence += mask[j] * (ratio[j] - ONE - log_ratio[j])
        n_clipped += mask[j] * f32(abs(ratio[j] - ONE) > clip)
    return surrogate, divergence, n_clipped


@inner(sums=True)
def _spread(noise: np.ndarray, slope: np.ndarray, n: int) -> Any:
    """The surrogates' slope at one log-deviation."""
    total = ZERO
    for j in range(n):
        total += slope[j] * (noise[j] * noise[j] - ONE)
    return total


@kernel
def _gradients(
    players: np.ndarray,
    layers: np.ndarray,
    samples: np.ndarray,
    outputs: np.ndarray,
    scratch: np.ndarray,
    box: np.ndarray,
    table: np.ndarray,
    standardizes: bool,
    weights: tuple[float, float, float, float],
    figures: np.ndarray,
) -> None:
    """Set the gradients for a minibatch, and add up `FIGURES`."""
    clip, value_clip, value_weight, prior = weights
    size, width, k, sheet = len(table), box.shape[1], scratch.shape[1], samples[0]
    returns = len(sheet) - 3 - k
    old_values, old_densities = returns - k, returns - k - len(players)
    mask, live, advantage = sheet[_MASK], sheet[_LIVE], sheet[_ADVANTAGE]
    mean, gain, mask_scale, live_scale = _scales(table, standardizes)
    share, n_learning = 1.0 if mask_scale else 0.0, 0
    for player in players:
        n_learning += player.learns
    for start in range(0, size, PIECE):
        n, keep = min(PIECE, size - start), 1.0 if start else 0.0
        load(sheet, table, start, n)
        for j in range(n):
            mask[j] *= mask_scale
            live[j] *= live_scale
            advantage[j] = (advantage[j] - mean) * gain * mask[j]
        for index in range(len(players)):
            player = players[index]
            if not player.learns:
                continue
            own, log_std, log_std_grad = (
                layers[player.first_layer : player.end_layer],
                floats(player.log_std),
                floats(player.log_std_grad),
            )
            forward(own, n)
            # The old log-densities become the log-ratios, and the actions their noise.
            log_ratio, ratio, slope, entropy = sheet[old_densities + index], scratch[1, 0], scratch[0, 0], 0.0
            for i in range(player.width):
                column = player.first_column + i
                noise, unit_mean = sheet[old_densities - width + column], outputs[0, column]
                centre, half_width, precision = box[0, column], box[1, column], exp(-log_std[i])
                constant = log_std[i] + f32(math.log(2 * math.pi) / 2)
                entropy += constant + 0.5
                for j in range(n):
                    noise[j] = (noise[j] - (centre + half_width * unit_mean[j])) * precision
                    log_ratio[j] += constant + HALF * noise[j] * noise[j]
            for j in range(n):
                log_ratio[j], ratio[j] = -log_ratio[j], exp(-log_ratio[j])
            for j in range(n):
                slope[j] = advantage[j] * f32(player.sign) * (live[j] if index else ONE)
            surrogate, divergence, n_clipped = _surrogate(log_ratio, ratio, slope, mask, f32(clip), n)
            figures[0] -= (surrogate + player.entropy_weight * entropy * share * n) / size
            for place, total in enumerate((-1.0 * surrogate, -entropy * share * n, 1.0 * divergence, 1.0 * n_clipped)):
                figures[2 + place] += total / (size * n_learning)
            for i in range(player.width):
                column = player.first_column + i
                noise, unit_mean, grad = sheet[old_densities - width + column], outputs[0, column], outputs[1, column]
                precision = exp(-log_std[i]) * box[1, column]
                if not start:
                    log_std_grad[i] = share * (prior / (precision * precision) - prior - player.entropy_weight)
                log_std_grad[i] -= _spread(noise, slope, n) / size
                pull, push = f32(-precision / size), f32(prior / size)
                for j in range(n):
                    grad[j] = pull * slope[j] * noise[j] + push * unit_mean[j] * mask[j]
            backward(own, n, True, keep)
        own, values, slopes = layers[players[-1].end_layer :], outputs[0, width:], outputs[1, width:]
        forward(own, n)
        for i in range(k if value_clip < math.inf else 0):
            for j in range(n):
                change = values[i, j] - sheet[old_values + i, j]
                values[i, j] = sheet[old_values + i, j] + clamp(change, f32(-value_clip), f32(value_clip))
                scratch[0, i, j] = abs(change) <= f32(value_clip)
        value_loss = 2 * critic_slopes(values, sheet[returns:], live, slopes, n) / size
        for i in range(k):
            for j in range(n):
                slopes[i, j] *= f32(2 * value_weight / size) * (scratch[0, i, j] if value_clip < math.inf else ONE)
        backward(own, n, True, keep)
        figures[0] += value_weight * value_loss
        figures[1] += value_loss
