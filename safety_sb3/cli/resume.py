"""`safety-sb3 resume`."""

from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3
from safety_sb3.cli import options, progress


def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a sweep's.")],
    time_budget: options.TimeBudget = None,
    address: options.Address = None,
    workers: options.Workers = None,
    as_json: options.AsJson = False,
) -> None:
    """Go on with a run up to its recipe's steps, or with a sweep, from the newest checkpoints."""
    is_sweep = (folder / "sweep.json").exists()
    if time_budget is not None if is_sweep else address or workers:
        raise s3.ContractError("Pass --time-budget only for a run, and --address or --workers only for a sweep.")
    with progress.resumable(folder):
        if is_sweep:
            progress.print_sweep(
                s3.resume_sweep(folder, address=address, workers=workers, watch=progress.print_trial), folder, as_json
            )
        else:
            progress.print_run(s3.resume(folder, time_budget=time_budget, watch=progress.print_row), as_json)
