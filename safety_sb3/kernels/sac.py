"""SAC's step in kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

from safety_sb3._observations import Obs
from safety_sb3.kernels.elementary import HALF, ONE, TWO, ZERO, clamp, exp, f32, tanh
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
from safety_sb3.networks.named_margins import SOFTNESS
from safety_sb3.updates.plain import mlps_of
from safety_sb3.updates.sac import SACUpdate
from safety_sb3.updates.soft_player import SoftPlayer

_PLAYER = record("first_layer end_layer first_column width is_due", "sign temperature log_density")
_PAIR = record("target online size")
_TINY = f32(1e-6)


class Networks:
    """The actors, the critics and the target critics, on one input: the features, and then the joint action."""

    def __init__(self, policy: Any, players: list[SoftPlayer]) -> None:
        self.n_twins, actors = len(policy.critic.q_networks), [player.actor for player in players]
        widths = [actor.mu.out_features for actor in actors]
        self.inputs = sheets(policy.critic.q_networks[0][0].in_features)
        self.actors = Network(self.inputs, [mlp for actor in actors for mlp in mlps_of(actor)])
        self.critics, self.targets = (
            Network(self.inputs, mlps_of(one)) for one in (policy.critic, policy.critic_target)
        )
        self.width, self.n_values = sum(widths), self.critics.outputs.shape[1] // self.n_twins
        self.scratch = sheets(max(self.width, self.n_values) + 1)
        ends, starts = self.actors.ends, np.cumsum([0, *widths])
        rows = [(ends[i], ends[i + 1], starts[i], widths[i], 0, one.sign, 0, 0) for i, one in enumerate(players)]
        self.players = np.array(rows, _PLAYER)
        pairs = zip(self.targets.grads, self.critics.grads, strict=True)
        sizes = [(target.data_ptr(), own.data_ptr(), min(target.numel(), own.numel())) for target, own in pairs]
        self.pairs = np.array(sizes, _PAIR)
        self.temperature_grads = [th.zeros_like(player.ent_coef) for player in players]
        self.n_features = self.inputs.shape[1] - self.width
        self._widths, self._means = widths, np.arange(self.width) + np.repeat(starts[:-1], widths)
        self._log_stds = self._means + np.repeat(widths, widths)

    def update(self, *arguments: Any) -> SACUpdate:
        """For the arguments of `SACUpdate`."""
        return CompiledSACUpdate(self, *arguments)

    def noise(self, n: int) -> np.ndarray:
        """Player by player, so that a seed gives the noise that it gives by autograd."""
        draws = [th.randn(n, width, dtype=th.float32) for width in self._widths]
        return as_rows(th.cat(draws, 1) if draws[1:] else draws[0], n, self.width)

    def explorer(self, policy: Any) -> Callable[[Obs], th.Tensor]:
        """For one rollout: from observations to joint actions with the actors' noise."""
        read = row_reader(policy.critic, policy, self.n_features)

        def sample(obs: Obs) -> th.Tensor:
            heads = self.actors(read(obs))
            log_std = np.minimum(np.maximum(heads.take(self._log_stds, 1), LOG_STD_MIN), LOG_STD_MAX)
            return th.from_numpy(np.tanh(heads.take(self._means, 1) + np.exp(log_std) * self.noise(len(heads))))

        return sample

    def target_twins(self, rows: np.ndarray) -> list[th.Tensor]:
        """The target critics' values of the actors' mean actions."""
        values = self.targets(np.concatenate([rows, np.tanh(self.actors(rows).take(self._means, 1))], 1))
        starts = range(0, values.shape[1], self.n_values)
        return [th.from_numpy(values[:, i : i + self.n_values].copy()) for i in starts]


class CompiledSACUpdate(SACUpdate):
    """The same step, for plain networks."""

    def __init__(self, nets: Networks, policy: Any, players: list[SoftPlayer], q: Any, averages_twins: bool) -> None:
        super().__init__(policy, players, q, averages_twins, is_plain=True)
        self._nets = nets
        read = row_reader(policy.critic, policy, nets.n_features)
        self.features = lambda obs: th.from_numpy(read(obs))
        self.target_twins = lambda obs: nets.target_twins(read(obs))
        self._critic = CompiledStepper(policy.critic.optimizer, nets.critics.grads)
        self._actors = {player: CompiledStepper(player.optimizer, nets.actors.grads) for player in players}
        self._temperatures = {}
        for player, grad in zip(players, nets.temperature_grads, strict=True):
            optimizer = player.temperature_optimizer
            stepper = optimizer and CompiledStepper(optimizer, {player.ent_coef: grad})
            self._temperatures[player] = player.ent_coef.detach().numpy().reshape(1), grad.numpy(), stepper

    def fit_critics(self, obs: th.Tensor, actions: th.Tensor, targets: th.Tensor) -> float:
        nets, n = self._nets, len(obs)
        batch = as_rows(obs, n, nets.n_features), as_rows(actions, n, nets.width), as_rows(targets, n, nets.n_values)
        loss = _critic_gradients(nets.critics.layers, nets.inputs, nets.critics.outputs, nets.scratch, *batch)
        self._critic.step()
        return loss

    def improve_actors(self, obs: th.Tensor, due: list[SoftPlayer]) -> float:
        nets, n = self._nets, len(obs)
        nets.players["is_due"] = [player in due for player in self.players]
        temperatures = self._temperatures.values()
        nets.players["temperature"] = [math.exp(own[0]) if stepper else own[0] for own, _, stepper in temperatures]
        tables = nets.players, nets.actors.layers, nets.critics.layers
        loss = _actor_gradients(
            *tables,
            *(nets.inputs, nets.actors.outputs, nets.critics.outputs, nets.scratch),
            *(as_rows(obs, n, nets.n_features), nets.noise(n)),
            nets.n_twins,
            self.averages_twins,
            (SOFTNESS, float(LOG_STD_MIN), float(LOG_STD_MAX)),
        )
        for log_density, player in zip(nets.players["log_density"], self.players, strict=True):
            value, grad, stepper = self._temperatures[player]
            if stepper and player in due:
                grad[0] = -player.target_entropy - log_density
                stepper.step()
                value[0] = min(max(value[0], player.log_bounds[0]), player.log_bounds[1])
        for player in due:
            self._actors[player].step()
        return loss

    def move_targets(self, tau: float) -> None:
        _move_targets(self._nets.pairs, float(tau))


@kernel
def _critic_gradients(
    layers: np.ndarray,
    inputs: np.ndarray,
    q: np.ndarray,
    scratch: np.ndarray,
    features: np.ndarray,
    actions: np.ndarray,
    targets: np.ndarray,
) -> float:
    """Returns the loss."""
    size, k, weights, loss = len(features), targets.shape[1], scratch[1, 0], 0.0
    for j in range(PIECE):
        weights[j] = 1 / size
    for start in range(0, size, PIECE):
        n = min(PIECE, size - start)
        load(inputs[0], features, start, n)
        load(inputs[0, features.shape[1] :], actions, start, n)
        load(scratch[0], targets, start, n)
        forward(layers, n)
        for i in range(0, q.shape[1], k):
            loss += critic_slopes(q[0, i : i + k], scratch[0], weights, q[1, i : i + k], n)
        backward(layers, n, True, 1.0 if start else 0.0)
    return loss


@inner
def _climb(q: np.ndarray, n_twins: int, averages: bool, softness: Any, weight: Any, n: int) -> Any:
    """The sum of what the actors climb. The gradient of `-weight` times that is written to `q[1]`."""
    k, share, result = q.shape[1] // n_twins, ONE / f32(n_twins), ZERO
    for j in range(n):
        if k == 1:
            lowest, mean = 0, ZERO
            for i in range(n_twins):
                lowest, mean = i if q[0, i, j] < q[0, lowest, j] else lowest, mean + share * q[0, i, j]
            for i in range(n_twins):
                q[1, i, j] = -weight * (share if averages else f32(i == lowest))
            result += mean if averages else q[0, lowest, j]
            continue
        # The soft minimum of the twins' means, which wait in the first twin's rows.
        least, total = f32(np.inf), ZERO
        for i in range(k):
            for other in range(i + k, k * n_twins, k):
                q[0, i, j] += q[0, other, j]
            least = min(least, share * q[0, i, j])
        for i in range(k):
            q[0, i, j] = exp(max((least - share * q[0, i, j]) / softness, f32(-30)))
            total += q[0, i, j]
        for i in range(k):
            for twin in range(i, k * n_twins, k):
                q[1, twin, j] = -weight * share * q[0, i, j] / total
        result += least - softness * np.log(total)
    return result


@kernel
def _actor_gradients(
    players: np.ndarray,
    actors: np.ndarray,
    critics: np.ndarray,
    inputs: np.ndarray,
    heads: np.ndarray,
    q: np.ndarray,
    scratch: np.ndarray,
    features: np.ndarray,
    noise: np.ndarray,
    n_twins: int,
    averages: bool,
    constants: tuple[float, float, float],
) -> float:
    """Returns the loss, and notes each player's mean log-density."""
    size, n_features = features.shape
    loss, softness, low, high = 0.0, f32(constants[0]), f32(constants[1]), f32(constants[2])
    for player in players:
        player.log_density = -player.width * math.log(2 * math.pi) / 2
    for start in range(0, size, PIECE):
        n = min(PIECE, size - start)
        load(inputs[0], features, start, n)
        load(scratch[0], noise, start, n)
        forward(actors, n)
        for player in players:
            for i in range(player.first_column, player.first_column + player.width):
                mean, raw = heads[0, player.first_column + i], heads[0, player.first_column + player.width + i]
                action, deviation, terms = inputs[0, n_features + i], scratch[0, i], scratch[1, 0]
                for j in range(n):
                    log_std = clamp(raw[j], low, high)
                    terms[j] = log_std + HALF * deviation[j] * deviation[j]
                    deviation[j] *= exp(log_std)
                for j in range(n):
                    action[j] = tanh(mean[j] + deviation[j])
                total = 0.0
                for j in range(n):
                    total += terms[j] + np.log(ONE - action[j] * action[j] + _TINY)
                player.log_density -= total / size
        forward(critics, n)
        loss -= _climb(q, n_twins, averages, softness, f32(1 / size), n) / size
        backward(critics, n, False, 0.0)
        for player in players:
            if not player.is_due:
                continue
            pull, sign = f32(player.temperature / size), f32(player.sign)
            for i in range(player.first_column, player.first_column + player.width):
                first, second = player.first_column + i, player.first_column + player.width + i
                action, action_grad, deviation = inputs[0, n_features + i], inputs[1, n_features + i], scratch[0, i]
                raw, mean_grad, raw_grad = heads[0, second], heads[1, first], heads[1, second]
                for j in range(n):
                    slope = ONE - action[j] * action[j]
                    mean_grad[j] = (sign * action_grad[j] + TWO * pull * action[j] / (slope + _TINY)) * slope
                for j in range(n):
                    raw_grad[j] = (deviation[j] * mean_grad[j] - pull) * f32((raw[j] >= low) & (raw[j] <= high))
            backward(actors[player.first_layer : player.end_layer], n, True, 1.0 if start else 0.0)
    for player in players:
        loss += player.is_due * player.temperature * player.log_density
    return loss


@kernel
def _move_targets(pairs: np.ndarray, tau: float) -> None:
    for pair in pairs:
        target, online = floats(pair.target), floats(pair.online)
        for i in range(pair.size):
            target[i] += f32(tau) * (online[i] - target[i])
