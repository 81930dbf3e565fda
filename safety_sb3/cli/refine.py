"""`safety-sb3 refine`."""

from typing import Annotated

import typer

import safety_sb3 as s3
from safety_sb3.cli import options
from safety_sb3.experiments.stopping import resume_command


def refine(
    target: options.Target,
    nominal: options.Nominal = None,
    risk: Annotated[
        float | None, typer.Option(help="In a random env, the chance of losing where the value is 0.")
    ] = None,
    effort: Annotated[float, typer.Option(help="A factor on the default budget.")] = 1.0,
    steps: Annotated[int | None, typer.Option(help="The most env steps; by default from the problem.", min=1)] = None,
    improve: Annotated[bool, typer.Option(help="Whether to look for a better controller.")] = True,
    width: Annotated[int | None, typer.Option(help="The widest hidden layer, for a small processor.", min=1)] = None,
    early_end: options.EarlyEnd = None,
    out: options.Beside = None,
    env: options.EnvName = None,
    env_kwargs: options.EnvKwargs = None,
    best: options.Best = False,
    seed: options.Seed = 0,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Improve a model's controller, fit its value to rollouts, and save the result as a new file."""
    from safety_sb3.cli import subject
    from safety_sb3.experiments.recipe import REFINING_ENVS
    from safety_sb3.experiments.run import REFINED

    chosen = subject.Subject(target, env, env_kwargs, best, trusted, refined=False)
    if target.is_dir() and chosen.run is not None and not chosen.run.finished:
        raise s3.ContractError(f"{target} has not finished. Pass a model file, or go on with: {resume_command(target)}")
    path = out or (target / REFINED if target.is_dir() else chosen.beside("refined.zip"))
    path = path if path.suffix else path.with_suffix(".zip")
    options.require_replaceable(path, ".zip")
    if not path.parent.is_dir():
        raise s3.ContractError(f"There is no folder {path.parent}. Choose another --out.")
    model = s3.refine(
        chosen.model,
        chosen.envs(REFINING_ENVS),
        subject.driver(nominal, trusted),
        risk,
        seed,
        effort=effort,
        steps=steps,
        improve=improve,
        width=width,
        max_ep_steps=chosen.recipe.evaluation.max_ep_steps,
        early_end=early_end or chosen.recipe.evaluation.early_end,
    )
    report, wrote = model.refinement, "Nothing was written."
    if report.is_kept:
        wrote = f"Wrote {path}"
        with s3.write_atomically(path) as file:
            model.save(file)
            if path.exists():
                # A certificate may name the earlier weights.
                wrote += f". The earlier file is kept as {options.keep_copy(path)}"
    options.show(f"{report}\n\n{wrote}", vars(report) | {"file": path if report.is_kept else None}, as_json)
