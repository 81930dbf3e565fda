"""A SAC player: a squashed Gaussian actor, and the temperature that weighs its entropy."""

import math
from dataclasses import dataclass
from typing import Any

import torch as th

from safety_sb3._observations import Obs
from safety_sb3.networks.actors import Player

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


def squashed_draw(mean: th.Tensor, log_std: th.Tensor, with_density: bool = True) -> tuple[th.Tensor, Any]:
    """SB3's actions and log-densities, without torch's distributions, whose checks wait for the device."""
    noise = th.randn_like(mean)
    action = th.addcmul(mean, log_std.exp(), noise).tanh()
    if not with_density:
        return action, None
    terms = th.addcmul(log_std, noise, noise, value=0.5) + (1 + 1e-6 - action.square()).log()
    return action, -terms.sum(dim=1) - _LOG_ROOT_TAU * noise.shape[1]


@dataclass(eq=False)
class SoftPlayer(Player):
    """With a `temperature_optimizer`, its temperature is learned, and `ent_coef` is the logarithm, as in SB3."""

    ent_coef: th.Tensor
    temperature_optimizer: th.optim.Optimizer | None
    target_entropy: float
    bounds: tuple[float | None, float | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.bounds
        self.log_bounds = math.log(low) if low else -math.inf, math.log(high) if high else math.inf
        self._first = self.ent_coef.item()
        if self.temperature_optimizer is not None:
            self.temperature_optimizer.param_groups[0]["fused"] = True
        self.reset_temperature()

    def act(self, obs: Obs, deterministic: bool, **inputs: Any) -> th.Tensor:
        return self.actor.get_action_dist_params(obs)[0].tanh() if deterministic else self.draw(obs, False)[0]

    def draw(self, obs: Obs, with_density: bool = True) -> tuple[th.Tensor, Any]:
        """As `actor.action_log_prob`."""
        if self.actor.use_sde:
            return self.actor.action_log_prob(obs)
        mean, log_std, _ = self.actor.get_action_dist_params(obs)
        return squashed_draw(mean, log_std, with_density)

    @property
    def temperature(self) -> th.Tensor:
        """The present weight of its entropy."""
        return self.ent_coef if self.temperature_optimizer is None else self.ent_coef.detach().exp()

    def learn_temperature(self, log_prob: th.Tensor) -> th.Tensor:
        """Raise it if the entropy is below its target, and lower it if above. Returns the temperature before."""
        before = self.temperature
        if self.temperature_optimizer is not None:
            self.ent_coef.grad = -self.target_entropy - log_prob.detach().mean(0, keepdim=True)
            self.temperature_optimizer.step()
            self._bound()
        return before

    def reset_temperature(self) -> None:
        """Go back to the first value."""
        if self.temperature_optimizer is not None:
            self.ent_coef.data.fill_(self._first)
            self.temperature_optimizer.state.clear()
            self._bound()

    def _bound(self) -> None:
        if any(self.bounds):
            self.ent_coef.data.clamp_(*self.log_bounds)
