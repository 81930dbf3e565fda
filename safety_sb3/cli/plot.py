"""`safety-sb3 plot` and `compare`."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import safety_sb3 as s3
from safety_sb3.cli import options


class Kind(StrEnum):
    """What to draw."""

    auto = "auto"
    value = "value"
    reliability = "reliability"
    trajectories = "trajectories"
    curves = "curves"


def plot(
    target: options.Target,
    kind: Annotated[
        Kind, typer.Option(help="auto is a slice of the value if there are two axes, else reliability.")
    ] = Kind.auto,
    out: options.Picture = None,
    axes: Annotated[tuple[int, int], typer.Option(help="The two entries of the observation to draw.")] = (0, 1),
    episodes: Annotated[int | None, typer.Option(help="The episodes to play.", min=1)] = None,
    env: options.EnvName = None,
    env_kwargs: options.EnvKwargs = None,
    best: options.Best = False,
    early_end: options.EarlyEnd = None,
    max_steps: options.MaxSteps = None,
    seed: options.Seed = 0,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Draw a slice of the value, how reliable it is, episodes, or a run's learning curve."""
    from safety_sb3.cli.subject import Subject

    chosen = Subject(target, env, env_kwargs, best, trusted)
    if kind is Kind.curves:
        figure = s3.plot_runs([chosen.run or target])
    else:
        model, limit = chosen.model, max_steps or chosen.recipe.evaluation.max_ep_steps
        width = shape[0] if len(shape := list(model.observation_space.shape or ())) == 1 else 0
        kind = kind if kind is not Kind.auto else Kind.value if width > 1 else Kind.reliability
        count = episodes or {Kind.reliability: 1000, Kind.value: 32, Kind.trajectories: 10}[kind]
        if kind is Kind.reliability:
            ends = early_end or chosen.recipe.evaluation.early_end
            figure = s3.plot_reliability(model, chosen.envs(count), count, seed, max_ep_steps=limit, early_end=ends)
        elif not (axes[0] != axes[1] and 0 <= min(axes) <= max(axes) < width):
            raise s3.ContractError(
                f"{model.observation_space} has no two axes {axes}. Pass other --axes, or --kind reliability."
            )
        else:
            played = s3.record_trajectories(model, batch := chosen.envs(count), count, seed, max_ep_steps=limit)
            figure = _slice(model, batch, played, axes) if kind is Kind.value else s3.plot_trajectories(played, axes)
    options.save_picture(figure, path := out or chosen.beside(f"{kind}.png"))
    options.show(f"Wrote {path}", {"file": path, "kind": kind}, as_json)


def _slice(model: Any, batch: Any, played: list[Any], axes: tuple[int, int]) -> Any:
    """Through the first start, over the range that the episodes saw. A system adds what it knows."""
    from safety_sb3.stepping.batching import attribute

    seen, columns = np.concatenate([episode.observations for episode in played]), sorted(axes)
    low, high, known = seen[0].copy(), seen[0].copy(), dict[str, Any]()
    reserve = 0.05 * np.ptp(seen, axis=0)[columns] + 1e-6
    low[columns], high[columns] = seen.min(0)[columns] - reserve, seen.max(0)[columns] + reserve
    system = attribute(batch, "system")
    if (
        isinstance(system, s3.envs.System)
        and type(system).observe is s3.envs.System.observe
        and len(low) == system.state_dim
    ):
        known = {
            "g": system.g,
            "l": None if system.l(low) is None else system.l,
            "truth": getattr(system, "true_value", None),
        }

    figure = s3.plot_value(model, low, high, labels=[f"observation[{i}]" for i in columns], **known)
    if len(low) > 2:
        others = ", ".join("*" if i in columns else f"{entry:.2g}" for i, entry in enumerate(low))
        figure.axes[0].set_title(f"at ({others})", fontsize="small", wrap=True)
    return figure


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders that hold some.")],
    metric: Annotated[str | None, typer.Option(help="A column of metrics.csv; by default the success rate.")] = None,
    out: Annotated[Path, options.PICTURE] = Path("compare.png"),
    as_json: options.AsJson = False,
) -> None:
    """Plot runs over their seeds, with 95% intervals, against steps and against training time."""
    from safety_sb3.experiments.curves import draw_groups

    groups = s3.compare_runs(runs, metric, 0.95)
    options.save_picture(draw_groups(groups, 0.95), out)
    lines = [
        f"{groups[0]['metric']}, at the last step that all seeds have",
        "    mean  95% interval        runs         steps  seconds  settings",
    ]
    for group in groups:
        steps, mean, low, high = (group["steps"][key][-1] for key in ("x", "mean", "low", "high"))
        interval = "-" if math.isnan(low) else f"{low:.3g} to {high:.3g}"
        seconds = group["seconds"]["x"][-1]
        lines.append(
            f"{mean:8.3g}  {interval:<18}  {len(group['runs']):4}  {steps:12,.0f}  {seconds:7.0f}  {group['label']}"
        )
    options.show("\n".join([*lines, f"\nWrote {out}"]), {"file": out, "groups": groups}, as_json)
