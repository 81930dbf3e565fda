"""Standardises observations inside a policy, so that the statistics are saved and moved with it."""

import math
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from safety_sb3._moments import RunningMoments, never_varied
from safety_sb3._observations import Obs, from_parts, parts
from safety_sb3.networks.ranges import Range, around

_PASSES_THROUGH = -math.inf
_CLIP = 10.0


class _Standardizer(RunningMoments):
    is_held = False
    passes_through = False
    """Whether it leaves observations as they are. It is then held too."""
    centre: th.Tensor
    gain: th.Tensor
    lowest: th.Tensor
    highest: th.Tensor

    def __init__(self, shape: tuple[int, ...], device: th.device) -> None:
        super().__init__(shape, device)
        self.register_buffer("centre", th.zeros(shape))
        self.register_buffer("gain", th.ones(shape))
        # These follow from the others, so they are in no checkpoint and in no certificate's hash.
        self.register_buffer("lowest", th.full(shape, -_CLIP), persistent=False)
        self.register_buffer("highest", -self.lowest, persistent=False)
        self._waiting: list[th.Tensor] = []

    def update(self, batch: th.Tensor) -> None:
        if self.is_held:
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
        self._set_limits()

    def _set_limits(self) -> None:
        """Clip at 10, or at 20 measured deviations where the floor makes that less.

        An entry that never varied has a huge gain and untrained weights. This holds it at 0, whatever it reads later.
        """
        self.highest.copy_(self.var.sqrt() * self.gain).mul_(2 * _CLIP).clamp_(max=_CLIP)
        th.neg(self.highest, out=self.lowest)

    def forward(self, obs: th.Tensor) -> th.Tensor:
        buffers: Any = self._buffers
        if self.passes_through:
            return obs
        return ((obs - buffers["centre"]) * buffers["gain"]).clamp(buffers["lowest"], buffers["highest"])

    # Checkpoints have one number for the count and both flags.
    def get_extra_state(self) -> th.Tensor:
        stored = _PASSES_THROUGH if self.passes_through else -(self.count or 1.0) if self.is_held else self.count
        return th.tensor(stored, dtype=th.float64)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.is_held, self.passes_through = float(state) < 0, float(state) == _PASSES_THROUGH
        self.count = 0.0 if self.passes_through else abs(float(state))
        self._set_limits()


class ObsNormalizer(nn.Module):
    """Standardises every Box that is not an image, on its way into each of a policy's feature extractors."""

    def __init__(self, policy: BasePolicy, device: th.device) -> None:
        super().__init__()
        boxes = {
            key: space
            for key, space in parts(policy.observation_space).items()
            if isinstance(space, spaces.Box) and not is_image_space(space, normalized_image=not policy.normalize_images)
        }
        self._keys = list(boxes)
        self.standardizers = nn.ModuleList(_Standardizer(space.shape, device) for space in boxes.values())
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
            one.is_held, one.passes_through = is_held, is_held and one.passes_through

    def state_for(self, statistics: dict[str, Any] | None, count: float) -> dict[str, th.Tensor]:
        """The state that does what a wrapper with these statistics does, and leaves the parts that it lacks alone."""
        state = self.state_dict()
        for i, key in enumerate(self._keys):
            if statistics is None or key not in statistics["moments"]:
                entries = {"_extra_state": th.tensor(_PASSES_THROUGH)}
            else:
                mean, var = (th.tensor(statistics["moments"][key][name], dtype=th.float64) for name in ("mean", "var"))
                entries = {"mean": mean, "var": var, "centre": mean, "gain": (var + statistics["epsilon"]).rsqrt()}
                entries["var"] = var * th.as_tensor(~never_varied(statistics["moments"][key]))
                entries["_extra_state"] = th.tensor(count)
            state |= {f"standardizers.{i}.{name}": tensor for name, tensor in entries.items()}
        return state

    def moments(self) -> dict[str, dict[str, Any]]:
        """The mean and the variance of each standardised part."""
        pairs: Any = zip(self._keys, self.standardizers, strict=True)
        return {key: {"mean": one.mean.tolist(), "var": one.var.tolist()} for key, one in pairs}

    def range(self) -> Range:
        """Of each part whose statistics were measured."""
        pairs: Any = zip(self._keys, self.standardizers, strict=True)
        return {key: around(one.mean, one.var) for key, one in pairs if one.count > 1}

    def _standardize(self, _extractor: nn.Module, inputs: tuple[Obs, ...]) -> tuple[Obs, ...]:
        obs = dict(parts(inputs[0]))
        for key, standardizer in zip(self._keys, self.standardizers, strict=True):
            obs[key] = standardizer.forward(obs[key])
        return from_parts(obs, inputs[0]), *inputs[1:]
