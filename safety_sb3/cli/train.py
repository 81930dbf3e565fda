"""`safety-sb3 train`."""

from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3
from safety_sb3.cli import options, progress


def train(
    recipe: options.RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to create.")],
    settings: options.Settings = None,
    time_budget: options.TimeBudget = None,
    as_json: options.AsJson = False,
) -> None:
    """Train as a recipe says, in a new run folder. Ctrl-C and SIGTERM save and exit."""
    with progress.resumable(out):
        run = s3.train(recipe, out, settings or (), time_budget=time_budget, watch=progress.print_row)
    progress.print_run(run, as_json)
