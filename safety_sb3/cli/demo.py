"""`safety-sb3 demo`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import safety_sb3 as s3
from safety_sb3.cli import options
from safety_sb3.envs.craft import Craft, pd_pilot

_FULL_EFFORT, _FOR_PROOF = 300_000, 160_000
"""The steps below which it also takes fewer gradient steps, and those that `protect` sets aside for the certificate."""
_PAD = 1.7, 1.6
_SHOWN = np.array([[x, y, 0, 0, *_PAD] for x, y in [(-1.6, 0.9), (-1.5, -1.4), (-0.2, -1.6), (1.1, -1.5), (0, 0.9)]])
"""The starts of the episodes in the picture."""


def crafts(num_envs: int = 128) -> Any:
    """The demo's env. An episode lasts ten seconds."""
    return Craft().as_tensor_env(num_envs, "cpu", 100)


def demo(
    out: Annotated[Path, options.PICTURE] = Path("safe_set.png"),
    steps: Annotated[int | None, typer.Option(help="The most env steps, besides the certificate's.", min=1)] = None,
    seed: options.Seed = 0,
) -> None:
    """Make a certified filter for a pilot that overshoots, with one call of protect. Draw it, and export it."""
    typer.echo(
        "A PD pilot flies a hovercraft to a pad near a corner, and now and then overshoots into a wall.\n\n"
        "    shield = s3.protect(env, pd_pilot)\n"
    )
    limited: Any = {} if steps is None else {"budget": steps + _FOR_PROOF, "effort": min(steps / _FULL_EFFORT, 1)}
    try:
        shield = s3.protect(crafts(), pd_pilot, seed=seed, **limited)
    except s3.CertificationError as error:
        if error.shield is None or isinstance(error, KeyboardInterrupt):
            raise
        typer.echo(f"{error}\nWhat follows is of the best filter so far, which nothing vouches for.")
        shield = error.shield
    fresh: Any = s3.evaluate(shield, crafts(1000), 1000, seed + 1, nominal=pd_pilot)
    options.save_picture(draw(shield), out)
    typer.echo(f"\nWrote {out}")
    if shield.is_certified:
        _export(shield, out.with_suffix(".onnx"))
    typer.echo(
        "\nOn 1,000 new starts:\n"
        f"  failures    {1 - fresh.safe_rate:.1%}; the pilot alone {1 - fresh.safe_rate_alone:.1%}\n"
        f"  score kept  {1 - fresh.task_shortfall:.1%} of what the pilot scores alone until it crashes; "
        f"in all {fresh.task_return:.2f} against {fresh.task_return_alone:.2f}\n"
        f"  steps used  {shield.report.steps:,} to make the filter"
    )


def _export(shield: Any, path: Path) -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        typer.echo("To have the filter exported too, install the extra: pip install '.[onnx]'")
        return
    # A file of this name may be a filter that the user relies on.
    s3.export_onnx(shield, path := options.numbered(path) if path.exists() else path)
    typer.echo(f"Wrote {path}, the filter with its certificate, which runs with onnxruntime alone")


def draw(shield: Any) -> Any:
    """Flights alone and behind the filter, and the same filtered flights in a slice of the safe set."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle, Rectangle

    figure, wall = Figure(figsize=(13, 4.6), layout="constrained"), Craft().wall
    alone, filtered, learned = figure.subplots(1, 3, width_ratios=[1, 1, 1.1])
    env, edges = s3.with_starts(crafts(len(_SHOWN)), lambda _rng, _n: _SHOWN), (-1.1 * wall, 1.1 * wall)
    for ax, guard, title in ((alone, None, "The pilot alone"), (filtered, shield, "Behind the filter")):
        ax.add_patch(Rectangle((-wall, -wall), 2 * wall, 2 * wall, color="white", zorder=0))
        ax.add_patch(Circle(_PAD, 0.2, color="#1a9850", alpha=0.3, linewidth=0, label="pad"))
        s3.plot_trajectories(flights := s3.record_trajectories(pd_pilot, env, len(_SHOWN), shield=guard), ax=ax)
        ax.set(title=title, xlabel="x (m)", ylabel="y (m)", xlim=edges, ylim=edges, aspect="equal", facecolor="0.6")
    low, high = [edges[0], 0, -1, 0, *_PAD], [edges[1], 0, 3, 0, *_PAD]
    s3.plot_value(shield.controller, low, high, g=Craft().g, ax=learned)
    s3.plot_trajectories(flights, (0, 2), learned)
    learned.set(title="The learned safe set, along x", xlabel="x (m)", ylabel="speed along x (m/s)")
    return figure
