"""Learning curves of several runs, over their seeds."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from safety_sb3._percent import exact_percent
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.experiments.edits import flattened
from safety_sb3.experiments.history import SECONDS, STEPS
from safety_sb3.experiments.recipe import parts_of
from safety_sb3.experiments.run import STATE, Run

Runs = Iterable[Run | str | os.PathLike[str]]
_POINTS = 100
_BESIDE_THE_POINT = ("seed", "versions", "checkpoint_every", "python_path", "threads", "file_hashes")
_AXES = {"steps": (STEPS, "env steps"), "seconds": (SECONDS, "training time (s)")}


def compare_runs(runs: Runs, metric: str | None = None, confidence: float = 0.95) -> list[dict[str, Any]]:
    """Group runs whose recipes differ only in the seed, and average a metric over each group.

    Args:
        runs: `Run`s, run folders, or folders that hold some, such as a sweep's.
        metric: A column of `metrics.csv`. By default `eval/success_rate`, or without evaluations the rollouts'.
        confidence: That of Student's t interval for the mean over the seeds. Runs that share a seed count as one, and
            one seed alone has no interval, which is given as NaN.

    Returns:
        For each group a dict of its `label`, the `metric`, its `runs` and their `seeds`, and a curve under each of
            `steps` and `seconds`: a dict of arrays `x`, `mean`, `low` and `high`, over the span that all its runs
            have. `seconds` is training time, without the pauses between resumes.
    """
    if not 0 < confidence < 1:
        raise ContractError(f"confidence={confidence} is out of range. Pass a number between 0 and 1.")
    found = {run.path.resolve(): run for run in _found([runs] if isinstance(runs, Run | str | os.PathLike) else runs)}
    if not found:
        raise ContractError("There are no runs to compare. Pass some run folders.")
    tables = {path: run.metrics() for path, run in found.items()}
    is_evaluated = all("eval/success_rate" in table for table in tables.values())
    metric = metric or ("eval/success_rate" if is_evaluated else "rollout/success_rate")
    groups: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    for path, run in found.items():
        if metric not in tables[path]:
            raise ContractError(
                f"{run.path} has no metric {metric!r}.{did_you_mean(metric, tables[path])} Its metrics.csv lists them."
            )
        groups.setdefault(tuple(sorted(_settings(run.recipe.to_dict()))), []).append(path)
    shared = set.intersection(*map(set, groups))
    return [
        {
            "label": _label(settings, shared, found[paths[0]]),
            "metric": metric,
            "runs": [str(found[path].path) for path in paths],
            "seeds": seeds,
            **{axis: _curve(own, seeds, x, metric, confidence) for axis, (x, _) in _AXES.items()},
        }
        for settings, paths in groups.items()
        for own, seeds in [([tables[path] for path in paths], [found[path].recipe.seed for path in paths])]
    ]


def _found(runs: Runs) -> Iterator[Run]:
    for run in runs:
        if isinstance(run, Run):
            yield run
        else:
            inside = sorted(file.parent for file in Path(run).expanduser().rglob(STATE))
            yield from map(Run, inside or [Path(run)])


def _settings(data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in flattened(data).items():
        if key.partition(".")[0] not in _BESIDE_THE_POINT:
            yield key, f"{value:.6g}" if isinstance(value, float) else str(value)


def _label(settings: tuple[tuple[str, str], ...], shared: set[tuple[str, str]], run: Run) -> str:
    own = [
        value if key == "learner" else f"{key.removeprefix('hyperparameters.')}={value}"
        for key, value in settings
        if (key, value) not in shared
    ]
    return ", ".join(own) or " then ".join(str(part.learner) for part in parts_of(run.recipe))


def _curve(
    tables: list[dict[str, np.ndarray]], seeds: list[Any], axis: str, metric: str, confidence: float
) -> dict[str, np.ndarray]:
    series = [(table[axis][known], table[metric][known]) for table in tables for known in [~np.isnan(table[metric])]]
    end = min(x[-1] for x, _ in series)
    grid = np.unique(np.concatenate([x for x, _ in series]).clip(min(max(x[0] for x, _ in series), end), end))
    grid = grid if len(grid) <= _POINTS else np.linspace(grid[0], end, _POINTS)
    of_runs = np.array([np.interp(grid, x, y) for x, y in series])
    values = np.array([of_runs[np.equal(seeds, seed)].mean(0) for seed in np.unique(seeds)])
    mean, n = values.mean(0), len(values)
    half = stats.t.ppf((1 + confidence) / 2, n - 1) * values.std(0, ddof=1) / n**0.5 if n > 1 else np.nan
    lowest, highest = (0, 1) if metric.endswith(("success_rate", "safe_rate")) else (-np.inf, np.inf)
    return {"x": grid, "mean": mean, "low": np.maximum(mean - half, lowest), "high": np.minimum(mean + half, highest)}


def plot_runs(runs: Runs, metric: str | None = None, confidence: float = 0.95) -> Figure:
    """Draw the curves of `compare_runs`, against steps and against training time.

    Args:
        runs: As in `compare_runs`.
        metric: Likewise.
        confidence: Likewise.
    """
    return draw_groups(compare_runs(runs, metric, confidence), confidence)


def draw_groups(groups: list[dict[str, Any]], confidence: float) -> Figure:
    """The picture of what `compare_runs` returned for this confidence."""
    figure = Figure(figsize=(10, 4 + 0.22 * len(groups)), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for ax, (axis, (_, name)) in zip(axes, _AXES.items(), strict=True):
        for group in groups:
            curve, n = group[axis], len(group["runs"])
            (line,) = ax.plot(curve["x"], curve["mean"], marker=".", label=f"{group['label']} ({n} run{'s' * (n > 1)})")
            ax.fill_between(curve["x"], curve["low"], curve["high"], color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set_xlabel(name)
        ax.grid(alpha=0.3)
    axes[0].set_ylabel(groups[0]["metric"], parse_math=False)
    title = (
        f"Means, with {exact_percent(confidence)} intervals over seeds" if any(g["runs"][1:] for g in groups) else None
    )
    legend = figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", frameon=False, title=title)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
