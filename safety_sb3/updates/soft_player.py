"""A SAC player: a squashed Gaussian actor, and the temperature that weighs its entropy."""

import math
from dataclasses import dataclass
from typing import Any

import torch as th

from safety_sb3._observations import Obs
from safety_sb3.networks.actors import Player
from safety_sb3.updates.stepper import Stepper

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


def log_density(noise: th.Tensor, log_std: th.Tensor, action: th.Tensor) -> th.Tensor:
    """Of the squashed Gaussian's `action` that standard normal `noise` gave, as in SB3."""
    squashing = (1 + 1e-6 - action.square()).log()
    return -(th.addcmul(log_std, noise, noise, value=0.5) + squashing).sum(dim=1) - _LOG_ROOT_TAU * noise.shape[1]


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
        """`actor.action_log_prob`, without torch's distribution objects, whose argument checks wait for the device."""
        if self.actor.use_sde:
            return self.actor.action_log_prob(obs)
        mean, log_std, _ = self.actor.get_action_dist_params(obs)
        noise = th.randn_like(mean)
        action = th.addcmul(mean, log_std.exp(), noise).tanh()
        return action, log_density(noise, log_std, action) if with_density else None

    @property
    def temperature(self) -> th.Tensor:
        """The present weight of its entropy."""
        return self.ent_coef if self.temperature_optimizer is None else self.ent_coef.detach().exp()

    def prepare(self) -> None:
        """A round of updates begins. The optimisers' states may have been replaced since the last."""
        self.stepper = Stepper(self.optimizer)
        self._temperature_stepper = self.temperature_optimizer and Stepper(self.temperature_optimizer)

    def learn_temperature(self, log_prob: th.Tensor) -> th.Tensor:
        """Raise it if the entropy is below its target, and lower it if above. Returns the temperature before."""
        before = self.temperature
        if self._temperature_stepper is not None:
            self.ent_coef.grad = -self.target_entropy - log_prob.detach().mean(0, keepdim=True)
            self._temperature_stepper.step()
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
