"""`safety-sb3 demo`."""

import os
from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3

ENV_ID = "safety_sb3/DoubleIntegrator-v0"


def demo(
    out: Annotated[Path, typer.Option(help="The picture to write.", dir_okay=False)] = Path("safe_set.png"),
    steps: Annotated[int, typer.Option(help="Env steps to train for.", min=1)] = 1_500_000,
    seed: Annotated[int, typer.Option(help="The random seed.", min=0, max=2**31)] = 0,
) -> None:
    """Learn the safe set of a cart between two walls, and draw it beside the true one."""
    import torch

    from safety_sb3.verify.closed_form import compare_with_closed_form
    from safety_sb3.verify.plots import PICTURE_SUFFIXES, draw_comparison

    # Checked first, so that no training is lost to a mistyped path.
    if out.suffix.lower() not in PICTURE_SUFFIXES:
        raise typer.BadParameter(f"{out} must end in one of {', '.join(PICTURE_SUFFIXES)}.", param_hint="--out")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise typer.BadParameter(f"{out.parent} is not a folder that can be written to.", param_hint="--out")

    # Networks this small only lose time to more threads.
    torch.set_num_threads(1)
    typer.echo(f"Training SafetyPPO1P with its defaults on {ENV_ID} for {steps:,} steps.")
    model = s3.SafetyPPO1P("MlpPolicy", s3.make_tensor_env(ENV_ID, 256), seed=seed).learn(steps, progress_bar=True)

    comparison = compare_with_closed_form(model.value, s3.envs.DoubleIntegrator())
    typer.echo(f"\nAgreement with the closed form: {comparison.agreement:.1%} of {comparison.truth.size:,} states")
    typer.echo(f"  unsafe, but called safe: {comparison.falsely_safe.mean():.1%}")
    typer.echo(f"  safe, but called unsafe: {comparison.falsely_unsafe.mean():.1%}")
    typer.echo("\nThe learned controller, from random starts, of which about 4 in 10 are doomed:")
    typer.echo(s3.evaluate(model, s3.make_tensor_env(ENV_ID, 1000), seed=seed + 1))
    draw_comparison(comparison).savefig(out, dpi=150)
    typer.echo(f"\nWrote {out}")
