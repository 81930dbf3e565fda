"""`safety-sb3 compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3
from safety_sb3.cli import options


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
