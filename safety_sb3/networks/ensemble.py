"""Networks that agree where there is data."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch as th

_MEMBERS, _WIDTH, _BATCH, _CHUNK = 5, 64, 256, 1024


class Ensemble:
    """Five networks. Each adds its output to a fixed random function of its own (Osband et al., NeurIPS 2018).

    Without those, all would carry a simple trend on in the same way, and agree far from the data.
    """

    def __init__(self, **arrays: Any) -> None:
        self._tensors = {name: th.as_tensor(array, dtype=th.float32) for name, array in arrays.items()}

    @classmethod
    def fitted(cls, inputs: np.ndarray, outputs: np.ndarray, rng: np.random.Generator, n_updates: int = 3000) -> Self:
        """Trained for a fixed number of updates, so that a larger log costs no more."""
        sizes = [inputs.shape[1], _WIDTH, _WIDTH, outputs.shape[1]]
        arrays = {}
        for i, (before, after) in enumerate(pairwise(sizes)):
            arrays[f"weight_{i}"] = rng.normal(0, before**-0.5, (_MEMBERS, before, after))
            arrays[f"bias_{i}"] = rng.normal(0, 0.3, (_MEMBERS, 1, after))
        waves = rng.normal(0, 1.5 * sizes[0] ** -0.5, (_MEMBERS, sizes[0], 16))
        phases, amplitudes = rng.uniform(0, 2 * np.pi, (_MEMBERS, 1, 16)), rng.normal(0, 0.1, (_MEMBERS, 16, sizes[-1]))
        self = cls(**arrays, waves=waves, phases=phases, amplitudes=amplitudes)
        trained = [self._tensors[name].requires_grad_() for name in arrays]
        x, y = (th.as_tensor(array, dtype=th.float32) for array in (inputs, outputs))
        optimizer = th.optim.Adam(trained, fused=True)
        for update in range(n_updates):
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - update / n_updates)
            rows = th.from_numpy(rng.integers(len(x), size=(_MEMBERS, _BATCH)))
            optimizer.zero_grad()
            (self._members(x[rows]) - y[rows]).square().mean().backward()
            optimizer.step()
        return self

    def with_more(self, inputs: np.ndarray, outputs: np.ndarray) -> Self:
        """Itself: training again would change the doubts that the held-out rows have measured."""
        return self

    def arrays(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: tensor.detach().numpy() for name, tensor in self._tensors.items()}

    def _members(self, x: th.Tensor) -> th.Tensor:
        own = self._tensors
        prior = th.baddbmm(own["phases"], x, own["waves"]).sin() @ own["amplitudes"]
        for i in range(3):
            x = th.baddbmm(own[f"bias_{i}"], th.nn.functional.silu(x) if i else x, own[f"weight_{i}"])
        return x + prior

    @th.no_grad()
    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The members' mean, and their disagreement."""
        chunks = th.as_tensor(inputs, dtype=th.float32).split(_CHUNK)
        variance, mean = th.var_mean(th.cat([self._members(x.expand(_MEMBERS, -1, -1)) for x in chunks], 1), dim=0)
        return mean.numpy(), variance.mean(1).sqrt().numpy()
