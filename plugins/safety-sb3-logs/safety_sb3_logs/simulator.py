"""A simulator that is fitted to a log, and knows where the log ends."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3_logs.archives import MAX_BYTES, read_arrays
from safety_sb3_logs.files import read_log
from safety_sb3_logs.log import Log
from safety_sb3_logs.neighbours import NeighbourProcess

_METHODS: dict[str, Any] = {"gp": {"method": NeighbourProcess.fitted}, "ensemble": {}}
_FEWEST = 50


class Prediction(NamedTuple):
    """For a batch of steps: where they arrive, the margins there, and the uncertainty in the units of `g`."""

    obs: np.ndarray
    g: np.ndarray
    l: np.ndarray | None
    uncertainty: np.ndarray


class Simulator(s3.Dynamics):
    """What `fit` returns. Print it for its held-out errors. As an env it is `safety_sb3/Learned-v0`.

    It is a `safety_sb3.Dynamics`, and so a `RolloutFilter` takes it as it is.

    Attributes:
        method: `"gp"` or `"ensemble"`.
        limit: The uncertainty at which a step fails by default.
        errors: For each observation and margin, the root-mean-square error of one step on held-out episodes.
        action_space: The actions that it takes.
        starts: The logged observations that it was fitted to.
    """

    def __init__(self, arrays: dict[str, Any], regressor: Any) -> None:
        # As its file gives them back, so that a certificate that names it still fits once it is loaded.
        self._arrays: dict[str, Any] = {name: np.asarray(one) for name, one in arrays.items()}
        self._regression = s3.Regression(arrays, regressor)
        self.method, self.limit = str(arrays["method"]), float(arrays["limit"])
        self.errors = dict(zip(map(str, arrays["names"]), np.ravel(arrays["errors"]).tolist(), strict=True))
        low, high = (np.asarray(arrays[f"action_{side}"], np.float32) for side in ("low", "high"))
        self.action_space: Any = spaces.Discrete(int(high[0]) + 1) if arrays["is_discrete"] else spaces.Box(low, high)
        self.starts: np.ndarray = arrays["starts"]

    def __call__(self, obs: Any, action: Any) -> tuple[Any, ...]:
        """`(next_obs, g)`, and `l` if the log had it. As in the env, `g` is negative where a step leaves the data.

        Args:
            obs: Observations, of shape `(n, d)`.
            action: A row for each.
        """
        step = self.cautious(obs, action, self.limit)
        return (step.obs, step.g) if step.l is None else (step.obs, step.g, step.l)

    def cautious(self, obs: Any, action: Any, limit: float) -> Prediction:
        """As `predict`, with the actions clipped to their box, and with `min(g, limit - uncertainty)` as `g`.

        Args:
            obs: Observations, of shape `(n, d)`.
            action: A row for each.
            limit: The uncertainty at which a step fails.
        """
        obs, action = self._checked(obs, action)
        space = self.action_space
        step = self.predict(obs, action.clip(space.low, space.high) if space.shape else action)
        # Far outside, the depth of a failure would only upset the learner's scale.
        return step._replace(g=np.minimum(step.g, np.maximum(limit - step.uncertainty, -self.limit)))

    def predict(self, obs: Any, action: Any) -> Prediction:
        """One step of a batch, as a tuple of `obs`, `g`, `l` and `uncertainty`. This `g` leaves the uncertainty out.

        Args:
            obs: Observations, of shape `(n, d)`.
            action: A row for each.
        """
        d, (obs, action) = self.starts.shape[1], self._checked(obs, action)
        outputs, uncertainty = self._regression.predict(np.hstack([obs, action]))
        l = outputs[:, d + 1] if outputs.shape[1] > d + 1 else None
        return Prediction(obs + outputs[:, :d], outputs[:, d], l, uncertainty)

    def _checked(self, obs: Any, action: Any) -> tuple[np.ndarray, np.ndarray]:
        obs, d, m = np.asarray(obs, float), self.starts.shape[1], len(self._arrays["action_low"])
        if obs.ndim != 2 or obs.shape[1] != d or np.size(action) != len(obs) * m:
            raise s3.ContractError(
                f"Got observations of shape {obs.shape} and actions of shape {np.shape(action)}. Pass rows of "
                f"{d} and of {m} numbers."
            )
        return obs, np.reshape(action, (len(obs), m))

    def __str__(self) -> str:
        own, width = self._arrays, max(map(len, ["column", *self.errors]))
        lines = [
            f"{self.method}, from {own['n_transitions']:,} transitions. One step, on {own['n_tested']:,} held out:",
            f"{'column':<{width}}  {'rms error':>10}  {'rms change':>10}",
        ]
        for (name, error), change in zip(self.errors.items(), own["changes"], strict=True):
            lines.append(f"{name:<{width}}  {error:10.3g}  {change:10.3g}")
        return "\n".join(
            [*lines, f"The uncertainty limit is {self.limit:.3g}, which {own['beyond_limit']:.1%} of them exceed."]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a NumPy archive without pickle.

        Args:
            path: The file to write, under exactly this name.
        """
        fitted = {f"regressor/{name}": array for name, array in self._regression.regressor.arrays().items()}
        with s3.write_atomically(Path(path)) as file:
            np.savez(file, simulator_format=1, **self._arrays, **fitted)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved simulator.

        Args:
            path: A file written by `save`.
        """
        arrays = read_arrays(Path(path), 20 * MAX_BYTES)
        if (version := arrays.pop("simulator_format", None)) != 1:
            cause = (
                "is no simulator. Make one with safety-sb3 logs fit"
                if version is None
                else "is in a later format. Upgrade"
            )
            raise s3.ContractError(f"{path} {cause}.")
        fitted = {name.partition("/")[2]: arrays.pop(name) for name in list(arrays) if name.startswith("regressor/")}
        return cls(arrays, NeighbourProcess(**fitted) if arrays["method"] == "gp" else fitted)


def fit(log: Log | str | os.PathLike[str], method: str = "gp", *, action_space: Any = None, seed: int = 0) -> Simulator:
    """Fit the next observation and its margins to the observation and the action.

    A linear fit comes first, and the method learns what that leaves. A tenth of the episodes is held out, to measure
    the error and the usual uncertainty. The simulator is deterministic: it predicts a noisy plant's mean.

    Args:
        log: A log, or its file.
        method: `"gp"` for nearest-neighbour Gaussian-process regression, or `"ensemble"` for five networks.
        action_space: The plant's `Box` or `Discrete`; by default the box around the logged actions.
        seed: Chooses the held-out episodes, and seeds the method.
    """
    if method not in _METHODS:
        raise s3.ContractError(f"method={method!r} is unknown. Pass 'gp' or 'ensemble'.")
    log, rng = log if isinstance(log, Log) else read_log(log), np.random.default_rng(seed)
    if log.n_transitions < _FEWEST:
        raise s3.ContractError(f"The log has {log.n_transitions} transitions, and a fit needs {_FEWEST}. Collect more.")
    steps = log.transitions().batch()
    obs, action, next_obs = (column.numpy() for column in (steps.obs, steps.action, steps.next_obs))
    inputs, outputs = np.hstack([obs, action]), np.hstack([next_obs - obs, steps.margins, steps.signals])
    arrays, limit = _action_arrays(action, action_space), np.quantile(np.abs(log.g), 0.95) or 1.0
    fitted = s3.Regression.fitted(inputs, outputs, steps.episode.numpy(), rng, **_METHODS[method])
    margins = [log.g] if log.l is None else [log.g, log.l]
    changes = np.diff(np.column_stack([log.obs, *margins]), axis=0)[~log.is_last[:-1]]
    arrays |= {
        "method": method,
        "names": [name for i, name in enumerate(log.columns()) if not log.obs.shape[1] <= i < len(log.names)],
        **fitted.arrays,
        "limit": limit,
        # In the units of g.
        "doubt_scale": limit * fitted.arrays["doubt_scale"],
        "starts": obs,
        "errors": fitted.errors,
        "changes": np.sqrt(np.square(changes[fitted.tested]).mean(0)),
        "beyond_limit": fitted.doubted,
        "n_transitions": len(obs),
        "n_tested": len(fitted.tested),
    }
    return Simulator(arrays, fitted.regressor)


def _action_arrays(actions: np.ndarray, space: Any) -> dict[str, Any]:
    low, high = actions.min(0), actions.max(0)
    if space is None and (low == high).any():
        raise s3.ContractError("An action never varies in the log, so its effect is unknown. Log other actions too.")
    if space is not None:
        if not isinstance(space, spaces.Box | spaces.Discrete) or np.prod(space.shape or ()) != len(low):
            raise s3.ContractError(
                f"The log has {len(low)} action columns. Pass a Box or a Discrete to match, not {space}."
            )
        low, high = (space.low.ravel(), space.high.ravel()) if isinstance(space, spaces.Box) else ([0], [space.n - 1])
        slack = 1e-3 * np.subtract(high, low)
        is_inside = (actions >= low - slack) & (actions <= high + slack) & (bool(space.shape) | (actions % 1 == 0))
        if not is_inside.all():
            raise s3.ContractError(
                f"The log has the action {actions[~is_inside.all(1)][0]}, which is outside {space}. Check its units; "
                "discrete actions count from 0."
            )
    return {"action_low": low, "action_high": high, "is_discrete": isinstance(space, spaces.Discrete)}
