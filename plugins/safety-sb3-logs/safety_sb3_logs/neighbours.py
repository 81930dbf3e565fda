"""Gaussian-process regression on each query's nearest neighbours."""

from itertools import product
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOURS, _CHUNK, _TUNED_ON = 16, 2048, 1000
_LENGTHS, _NOISES = (1, 2, 4, 8), (1e-4, 1e-2, 0.3, 3.0)
"""Candidates: as multiples of the usual distance to the last neighbour, and as shares of the prior variance."""


class NeighbourProcess:
    """A squared-exponential kernel and a zero mean, on standardised inputs. Its hyperparameters are cross-validated."""

    def __init__(self, inputs: np.ndarray, outputs: np.ndarray, length: Any, noise: Any) -> None:
        self._inputs, self._outputs, self._length, self._noise = inputs, outputs, float(length), float(noise)
        self._tree = KDTree(inputs)

    @classmethod
    def fitted(cls, inputs: np.ndarray, outputs: np.ndarray, rng: np.random.Generator) -> Self:
        """The candidate that best predicts some rows from the others."""
        tested, rest = np.split(rng.permutation(len(inputs)), [min(_TUNED_ON, len(inputs) // 5)])
        self = cls(inputs[rest], outputs[rest], 1, 1)
        # Rows that repeat each other, as a plant at rest logs them, say nothing of the spacing.
        distances = self._tree.query(inputs[tested], [min(_NEIGHBOURS, len(rest))])[0]
        spacing = np.median(distances[distances > 0]) if distances.any() else 1.0

        def error(candidate: tuple[float, float]) -> float:
            self._length, self._noise = candidate
            return float(np.square(self.predict(inputs[tested])[0] - outputs[tested]).mean())

        return cls(inputs, outputs, *min(product(spacing * np.array(_LENGTHS), _NOISES), key=error))

    def with_more(self, inputs: np.ndarray, outputs: np.ndarray) -> Self:
        """The same process, given further rows."""
        return type(self)(
            np.vstack([self._inputs, inputs]), np.vstack([self._outputs, outputs]), self._length, self._noise
        )

    def arrays(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {"inputs": self._inputs, "outputs": self._outputs, "length": self._length, "noise": self._noise}

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean, and a doubt: the posterior deviation near the data, and unbounded away from it."""
        if len(inputs) > _CHUNK:
            means, doubts = zip(*map(self.predict, np.array_split(inputs, -(-len(inputs) // _CHUNK))), strict=True)
            return np.concatenate(means), np.concatenate(doubts)
        k = min(_NEIGHBOURS, len(self._inputs))
        rows = self._tree.query(inputs, list(range(1, k + 1)))[1]
        offsets = (self._inputs[rows] - inputs[:, None]) / self._length
        products = offsets @ offsets.transpose(0, 2, 1)
        halves = np.diagonal(products, axis1=1, axis2=2) / 2
        among, towards = np.exp(np.minimum(products - halves[:, :, None] - halves[:, None], 0)), np.exp(-halves)
        weights = np.linalg.solve(among + self._noise * np.eye(k), towards[..., None])[..., 0]
        explained = (weights * towards).sum(1).clip(1e-12, 1)
        return (weights[:, None] @ self._outputs[rows])[:, 0], np.sqrt(1 / explained - 1)
