"""A fit to real steps that knows where they end. `protect` and the simulator of the logs plugin both rest on it."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from safety_sb3.networks.ensemble import Ensemble

_HELD_OUT, _MOST_TESTED = 0.1, 20_000
_USUAL, _TOLERANCE = 0.95, 2.0
"""The doubt is 1 at this multiple of what this share of the held-out rows stay under."""


class Regression:
    """A linear fit, a regressor for what that leaves, and a doubt that grows away from the data. See `fitted`.

    Args:
        arrays: Its numbers, as its attribute of that name gives them.
        regressor: The fitted regressor; or for the default, five networks, what its `arrays()` gave.

    Attributes:
        tested: After `fitted`, the indices of the rows that were held out and tested.
        errors: The root-mean-square error of each output on them.
        doubted: The share of them whose doubt is above 1.
    """

    tested: np.ndarray
    errors: np.ndarray
    doubted: float

    def __init__(self, arrays: Mapping[str, Any], regressor: Any) -> None:
        names = "centre", "spread", "slopes", "offsets", "residual_scale", "doubt_scale"
        self.arrays = {name: np.asarray(arrays[name]) for name in names}
        self.regressor = Ensemble(**regressor) if isinstance(regressor, Mapping) else regressor

    @classmethod
    def fitted(
        cls,
        inputs: np.ndarray,
        outputs: np.ndarray,
        episode: np.ndarray,
        rng: np.random.Generator,
        method: Callable[..., Any] = Ensemble.fitted,
    ) -> Self:
        """Fit it. A tenth of the episodes is held out, to measure its error and its usual doubt.

        Args:
            inputs: A row for each step.
            outputs: What is to be predicted for each.
            episode: Each row's episode, in rising order.
            rng: Chooses the held-out episodes, and seeds the method.
            method: `method(inputs, outputs, rng)` fits a regressor to standardised rows. That has `predict(inputs)`,
                which gives outputs and doubts, and `with_more(inputs, outputs)`, which is offered the held-out rows.
        """
        is_held, centre, spread = _held_out(episode, rng), inputs.mean(0), _spread(inputs)
        inputs = (inputs - centre) / spread
        design = np.column_stack([inputs, np.ones(len(inputs))])
        linear = np.linalg.lstsq(design[~is_held], outputs[~is_held], rcond=1e-6)[0]
        residuals = outputs - design @ linear
        # The floor keeps the rounding errors of a linear plant from being learned as if they were its dynamics.
        scale = np.maximum(residuals.std(0), 0.01 * _spread(outputs))
        regressor = method(inputs[~is_held], residuals[~is_held] / scale, rng)
        tested = rng.permutation(np.flatnonzero(is_held))[:_MOST_TESTED]
        predicted, doubts = regressor.predict(inputs[tested])
        highest = _TOLERANCE * max(np.quantile(doubts, _USUAL), 1e-9)
        arrays = {"centre": centre, "spread": spread, "slopes": linear[:-1], "offsets": linear[-1]}
        arrays |= {"residual_scale": scale, "doubt_scale": 1 / highest}
        self = cls(arrays, regressor.with_more(inputs[is_held], residuals[is_held] / scale))
        self.tested, self.doubted = tested, float(np.mean(doubts > highest))
        self.errors = np.sqrt(np.square(predicted * scale - residuals[tested]).mean(0))
        return self

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and for each row the doubt. Above 1, the row is unlike the data.

        Args:
            inputs: Rows. One that is not finite, as after a rollout has diverged, gets NaN and spoils no other.
        """
        own = self.arrays
        inputs = (inputs - own["centre"]) / own["spread"]
        is_finite = np.isfinite(inputs).all(1, keepdims=True)
        residuals, doubts = self.regressor.predict(np.where(is_finite, inputs, 0))
        inputs, doubts = np.where(is_finite, inputs, np.nan), np.where(is_finite[:, 0], doubts, np.nan)
        return inputs @ own["slopes"] + own["offsets"] + residuals * own["residual_scale"], doubts * own["doubt_scale"]


def _held_out(episode: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole episodes, or stretches of long ones: a step's neighbours in time would give it away."""
    longest = -(-len(episode) // 50)
    within = np.arange(len(episode)) - episode.searchsorted(episode)
    groups = (within % longest == 0).cumsum() - 1
    return np.isin(groups, rng.permutation(groups[-1] + 1)[: max(round(_HELD_OUT * (groups[-1] + 1)), 1)])


def _spread(columns: np.ndarray) -> np.ndarray:
    """A constant column gets a tiny one, so that any other value counts as far from the data."""
    return np.maximum(columns.std(0), 1e-5 * np.abs(columns).max(0) + 1e-12)
