"""The maps between the env's units and the networks'. They live in the policy, so they are saved and moved with it."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from safety_sb3._moments import RunningMoments
from safety_sb3._observations import Obs, from_parts, parts
from safety_sb3.engine.actions import ActionUnits
from safety_sb3.engine.returns import Calibration
from safety_sb3.modes import PESSIMISTIC


class _Standardizer(RunningMoments):
    """A negative count holds the statistics as they are. Of minus infinity, it passes observations through."""

    centre: th.Tensor
    gain: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("centre", th.zeros(shape))
        self.register_buffer("gain", th.ones(shape))
        self._waiting: list[th.Tensor] = []

    def update(self, batch: th.Tensor) -> None:
        if self.count < 0:
            return
        # A few rows hardly move settled statistics, so they wait until a merge is worth its cost.
        self._waiting.append(batch)
        if len(self._waiting) * len(batch) < min(self.count / 16, 1024):
            return
        super().update(th.cat(self._waiting))
        self._waiting.clear()
        self.centre.copy_(self.mean)
        # The floor is relative, so that any unit works and float32 rounding of a constant entry is not magnified.
        self.gain.copy_(th.addcmul(self.var + 1e-24, self.mean, self.mean, value=1e-10).rsqrt())

    def forward(self, obs: th.Tensor) -> th.Tensor:
        buffers: Any = self._buffers
        return obs if self.count == -math.inf else ((obs - buffers["centre"]) * buffers["gain"]).clamp(-10, 10)


class ObsNormalizer(nn.Module):
    """Standardises every Box that is not an image, on its way into each of a policy's feature extractors."""

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__()
        boxes = {
            key: space
            for key, space in parts(policy.observation_space).items()
            if isinstance(space, spaces.Box) and not is_image_space(space, normalized_image=not policy.normalize_images)
        }
        self._keys = list(boxes)
        self.standardizers = nn.ModuleList(_Standardizer(space.shape) for space in boxes.values())
        names = ("features_extractor", "pi_features_extractor", "vf_features_extractor")
        networks = [module for module in policy.modules() if isinstance(module, BaseModel)]
        for extractor in {getattr(network, name, None) for network in networks for name in names}:
            if extractor is not None:
                extractor.register_forward_pre_hook(self._standardize)

    def update(self, obs: Obs) -> None:
        """Add a batch of observations to the statistics."""
        standardizer: Any
        for key, standardizer in zip(self._keys, self.standardizers, strict=True):
            standardizer.update(parts(obs)[key])

    def hold(self, is_held: bool) -> None:
        """Stop updating the statistics, or go on."""
        one: Any
        for one in self.standardizers:
            if is_held:
                one.count = -abs(one.count) or -1.0
            else:
                one.count = 0.0 if one.count == -math.inf else abs(one.count)

    def state_for(self, statistics: dict[str, Any] | None, count: float) -> dict[str, th.Tensor]:
        """The state that does what a wrapper with these statistics does, and leaves the parts that it lacks alone."""
        state = self.state_dict()
        for i, key in enumerate(self._keys):
            if statistics is None or key not in statistics["moments"]:
                entries = {"_extra_state": th.tensor(-math.inf)}
            else:
                mean, var = (th.tensor(statistics["moments"][key][name], dtype=th.float64) for name in ("mean", "var"))
                entries = {"mean": mean, "var": var, "centre": mean, "gain": (var + statistics["epsilon"]).rsqrt()}
                entries["_extra_state"] = th.tensor(count)
            state |= {f"standardizers.{i}.{name}": tensor for name, tensor in entries.items()}
        return state

    def moments(self) -> dict[str, dict[str, Any]]:
        """The mean and the variance of each standardised part."""
        pairs: Any = zip(self._keys, self.standardizers, strict=True)
        return {key: {"mean": one.mean.tolist(), "var": one.var.tolist()} for key, one in pairs}

    def _standardize(self, _extractor: nn.Module, inputs: tuple[Obs, ...]) -> tuple[Obs, ...]:
        obs = dict(parts(inputs[0]))
        for key, standardizer in zip(self._keys, self.standardizers, strict=True):
            obs[key] = standardizer.forward(obs[key])
        return from_parts(obs, inputs[0]), *inputs[1:]


class MarginScale(nn.Module):
    """Measures the margins, so that the networks see the same problem in metres and in millimetres.

    It is fed what each step would be worth with no future: `g`, or `min(l, g)`. Both margins are divided by the one
    scale and never shifted, which leaves every backup exact.
    """

    SAMPLES = 10_000
    """The scale is fixed after this many steps, so that the networks do not chase it."""

    def __init__(self, edge: float | None = None) -> None:
        super().__init__()
        self.edge = edge
        self.count, self.total, self.lowest, self.highest = 0.0, 0.0, math.inf, -math.inf

    @property
    def is_measuring(self) -> bool:
        """Whether the scale still takes steps."""
        return self.count < self.SAMPLES

    def update(self, worth: np.ndarray) -> None:
        """Add a batch of steps to the scale, each with its terminal value."""
        self.count += len(worth)
        self.total += float(np.abs(worth).sum())
        self.lowest = float(worth.min(initial=self.lowest))

    def raise_ceiling(self, worth: np.ndarray) -> None:
        """Note a batch of steps, each with its backup at γ = 0."""
        self.highest = float(worth.max(initial=self.highest))

    def calibration(self, failure_penalty: float) -> Calibration:
        """The scale, what follows from it, and the ceiling: no state is worth more than the best step ever seen."""
        if self.count == 0:
            return Calibration(edge=self.edge)
        scale = max(2 * self.total / self.count, self.lowest / PESSIMISTIC) or 1.0
        return Calibration(scale, failure_penalty * scale, self.highest, self.edge)

    def get_extra_state(self) -> th.Tensor:
        # The edge says how the networks are read, so it travels with their weights.
        edge = [] if self.edge is None else [self.edge]
        return th.tensor([self.count, self.total, self.lowest, self.highest, *edge], dtype=th.float64)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.count, self.total, self.lowest, self.highest, *edge = state.tolist()
        self.edge = edge[0] if edge else None


class _ActionBox(nn.Module):
    centre: th.Tensor
    half_width: th.Tensor

    def __init__(self, units: ActionUnits) -> None:
        super().__init__()
        self.register_buffer("centre", units.centre)
        self.register_buffer("half_width", units.half_width)

    def stretch(self, _layer: nn.Module, _inputs: Any, mean: th.Tensor) -> th.Tensor:
        return th.addcmul(self.centre, mean, self.half_width)


def fit_to_action_box(policy: ActorCriticPolicy) -> None:
    """Make a Gaussian policy start and learn as it would in [-1, 1], while its actions stay in the env's units."""
    units = ActionUnits(policy.action_space, policy.device)
    if not units.is_box or policy.squash_output or ((units.low == -1) & (units.high == 1)).all():
        return
    policy.action_box = _ActionBox(units)
    policy.action_net.register_forward_hook(policy.action_box.stretch)
    log_width = units.half_width.log()
    # gSDE with full_std=False has one column for all actions.
    policy.log_std.data += log_width if policy.log_std.shape[-1] == len(log_width) else log_width.mean()


def start_at(head: nn.Module, value: float) -> None:
    """Make a critic's last linear layer give about `value` everywhere."""
    layer = [module for module in head.modules() if isinstance(module, nn.Linear)][-1]
    layer.weight.data *= 0.01
    layer.bias.data.fill_(value)
