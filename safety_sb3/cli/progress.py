"""What `train`, `resume` and `sweep` say while they work, and when they end."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from safety_sb3.cli.options import show
from safety_sb3.errors import ContractError
from safety_sb3.experiments.hints import resume_command

_SHOWN = {"eval/success_rate": "success", "eval/safe_rate": "safe", "eval/false_safe_rate": "false safe"}


def print_row(row: dict[str, float]) -> None:
    """A line on standard error for each evaluation."""
    if "eval/success_rate" in row:
        stage = f"stage {row['stage']:.0f}  " if "stage" in row else ""
        rates = "  ".join(f"{name} {row[key]:6.1%}" for key, name in _SHOWN.items())
        typer.echo(
            f"{row['time/total_timesteps']:>12,.0f} steps {row['time/training_seconds']:6.0f} s  {stage}{rates}",
            err=True,
        )


def print_trial(trial: Any) -> None:
    """A line on standard error for each trial that ends."""
    scores = "".join(f" {score:.3f}" for score in trial.scores)
    typer.echo(f"{trial.status:<8}  {trial.name}  seeds {','.join(map(str, trial.seeds))} {scores}", err=True)


@contextmanager
def resumable(folder: Path) -> Iterator[None]:
    """After Ctrl-C or SIGTERM, say how to go on, and exit with the shell's status for that signal."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number)) if is_main else None
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code not in (signal.SIGTERM, 128 + signal.SIGTERM):
            raise
        has_begun = (folder / "recipe.yaml").exists() or (folder / "sweep.json").exists()
        typer.echo(f"Stopped. Go on with: {resume_command(folder)}" if has_begun else "Stopped.", err=True)
        raise typer.Exit(128 + (signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT)) from stop
    finally:
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


def print_run(run: Any, as_json: bool) -> None:
    """Where a run stands."""
    from safety_sb3.experiments.run import MODEL, REFINED

    if run.finished:
        name = REFINED if (run.path / REFINED).exists() else MODEL
        text = f"Finished {run.steps:,} steps with seed {run.recipe.seed}. The model is {run.path / name}"
        text += "".join(f"\n\n{finding.text}\n  {finding.remedy}" for finding in run.findings)
    else:
        text = f"Stopped after {run.steps:,} steps. Go on with: {resume_command(run.path)}"
    data = {"run": run.path, "finished": run.finished, "steps": run.steps, "seed": run.recipe.seed}
    show(text, data | {"findings": run.findings}, as_json)


def print_sweep(result: Any, folder: Path, as_json: bool) -> None:
    """A sweep's table. It is an error if no trial finished."""
    best = None if result.best_recipe is None else folder / "best_recipe.yaml"
    text = f"{result}\n\nThe best recipe is {best}" if best else result
    show(text, {"metric": result.metric, "trials": result.trials, "best_recipe": best}, as_json)
    if best is None:
        raise ContractError("No setting finished on all its seeds, so there is no best recipe. The table says why.")
