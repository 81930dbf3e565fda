"""`safety-sb3 demo`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import safety_sb3 as s3
from safety_sb3.cli import options

ENV_ID = "safety_sb3/DoubleIntegrator-v0"
_STEPS = 300_000
_SHOWN = np.array([[-0.9, 1.0], [-0.3, -1.0], [0.55, -1.55], [0.3, -0.3]])
"""The starts of the episodes in the picture."""


def full_throttle(obs: np.ndarray) -> np.ndarray:
    """The reckless driver."""
    return np.ones((len(obs), 1))


def compare_with_closed_form(value: Any, cart: s3.envs.DoubleIntegrator) -> "s3.Comparison":
    """A learned value beside the true one, on a grid over the starts."""
    centres = (np.arange(200) + 0.5) / 200
    return s3.compare(value, cart.true_value, cart.start(np.stack(np.meshgrid(centres, centres), axis=-1)))


def demo(
    out: Annotated[Path, options.PICTURE] = Path("safe_set.png"),
    steps: Annotated[int, typer.Option(help="Env steps to train for.", min=1)] = _STEPS,
    seed: Annotated[int, typer.Option(help="The random seed.", min=0, max=2**31)] = 0,
) -> None:
    """Learn and refine the safe set of a cart between two walls, certify a filter for a reckless driver, export it."""
    import torch

    # Networks this small only lose time to more threads.
    torch.set_num_threads(1)
    typer.echo(f"1. Training SafetySAC1P with its defaults on {ENV_ID} for {steps:,} steps.")
    model = s3.SafetySAC1P("MlpPolicy", s3.make_tensor_env(ENV_ID, 64), seed=seed).learn(steps, progress_bar=True)

    typer.echo("\n2. Refining it for a driver who never lifts off the throttle.")
    env = s3.make_tensor_env(ENV_ID, 1024)
    s3.refine(model, env, full_throttle, seed=seed, effort=min(steps / _STEPS, 1))
    comparison = compare_with_closed_form(model.value, s3.envs.DoubleIntegrator())
    typer.echo(f"Agreement with the closed form: {comparison}")

    typer.echo("\n3. Certifying a barrier filter for that driver.")
    try:
        certificate = s3.certify(shield := s3.BarrierFilter(model), env, 0.01, 0.999, seed, nominal=full_throttle)
    except s3.CertificationError as error:
        typer.echo(f"{error}\n\n4. That driver, behind a filter at a guessed threshold that nothing vouches for:")
        shield.threshold = 0.05
    else:
        typer.echo(f"{certificate}\n\n4. That driver, from new certified starts:")
        shield = s3.BarrierFilter(model, certificate=certificate)
    crashes = _drive(shield, seed)
    options.save_picture(_draw(shield, comparison.agreement, crashes), out)
    typer.echo(f"\nWrote {out}")
    if shield.is_certified:
        _export(shield, out.with_suffix(".onnx"))


def _export(shield: Any, path: Path) -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        typer.echo("To have the filter exported too, install the extra: pip install '.[onnx]'")
        return
    # A file of this name may be a filter that the user relies on.
    s3.export_onnx(shield, path := options.numbered(path) if path.exists() else path)
    typer.echo(f"Wrote {path}, the filter with its certificate, which runs with onnxruntime alone")


def _drive(shield: Any, seed: int) -> list[str]:
    """How often the driver crashes, alone and behind the filter, from starts at or above its threshold."""
    env, verdicts = s3.make_tensor_env(ENV_ID, 1000), []
    for name, guard in (("alone", None), ("filtered", shield)):
        episodes = s3.record_trajectories(full_throttle, env, 1000, seed + 1, shield=guard)
        values = shield.model.value(np.array([episode.observations[0] for episode in episodes]))
        failed = np.array([episode.failed for episode in episodes])[values >= shield.threshold]
        verdicts.append(f"crashes {failed.sum()} of {len(failed)} times")
        typer.echo(f"  {name:<10}{verdicts[-1]}")
    return verdicts


def _draw(shield: Any, agreement: float, crashes: list[str]) -> Any:
    from matplotlib.figure import Figure

    system, figure = s3.envs.DoubleIntegrator(), Figure(figsize=(13, 4.7), layout="constrained")
    learned, alone, filtered = figure.subplots(1, 3, sharex=True, sharey=True)
    view: dict[str, Any] = {"low": [-1.1, -2.2], "high": [1.1, 2.2], "g": system.g, "labels": ["position", "velocity"]}
    s3.plot_value(shield.model, **view, truth=system.true_value, ax=learned)
    learned.set_title(f"The learned safe set: {agreement:.1%} agreement")
    env = s3.with_starts(s3.make_tensor_env(ENV_ID, len(_SHOWN)), lambda _rng, _n: _SHOWN)
    for ax, guard, title in ((alone, None, "Full throttle alone"), (filtered, shield, "Behind the filter")):
        s3.plot_value(shield.model, **view, threshold=guard and guard.threshold, colorbar=False, ax=ax)
        s3.plot_trajectories(s3.record_trajectories(full_throttle, env, len(_SHOWN), shield=guard), ax=ax)
        ax.set(title=f"{title}: {crashes[guard is not None]}", ylabel="", xlim=(-1.1, 1.1), ylim=(-2.2, 2.2))
    return figure
