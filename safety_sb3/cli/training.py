"""`safety-sb3 train`, `protect`, `resume` and `sweep`, and what they say while they work."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import safety_sb3 as s3
from safety_sb3.cli import options
from safety_sb3.experiments.stopping import handling, resume_command

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a name that `safety-sb3 plugins` lists.")
]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as seed=1 or hyperparameters.gamma=0.95."),
]
TimeBudget = Annotated[float | None, typer.Option(metavar="SECONDS", help="Save and stop after this long.")]
Workers = Annotated[int | None, typer.Option(help="The most trials at once; by default one for each CPU.", min=1)]
_SHOWN = {"eval/success_rate": "success", "eval/safe_rate": "safe", "eval/false_safe_rate": "false safe"}


def train(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to create.")],
    settings: Settings = None,
    time_budget: TimeBudget = None,
    as_json: options.AsJson = False,
) -> None:
    """Train as a recipe says, in a new run folder. Ctrl-C and SIGTERM save and exit."""
    with resumable(out):
        run = s3.train(recipe, out, settings or (), time_budget=time_budget, watch=_print_row)
    _print_run(run, as_json)


def protect(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML file with the keys env and driver.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to create, or to go on in.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as epsilon=0.005.")
    ] = None,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Make a certified filter that lets a driver do its job. Run it again on the same folder to go on."""
    from safety_sb3.cli import protecting

    with resumable(out):
        protecting.run(recipe, settings or [], out.expanduser(), trusted, as_json)


def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of train, sweep or protect.")],
    time_budget: TimeBudget = None,
    address: options.Address = None,
    workers: Workers = None,
    trusted: Annotated[bool, typer.Option("--trusted", help="For protect: allow a driver with code in it.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Go on with a run up to its recipe's steps, or with a sweep or protect, from the newest checkpoints."""
    is_sweep, is_protect = (folder / "sweep.json").exists(), (folder / "protect.yaml").exists()
    if (time_budget is not None and (is_sweep or is_protect)) or ((address or workers) and not is_sweep):
        raise s3.ContractError("Pass --time-budget only for training, and --address or --workers only for a sweep.")
    if trusted and not is_protect:
        raise s3.ContractError(f"--trusted is only for a folder of protect, and {folder} is none. Leave it out.")
    with resumable(folder):
        if is_sweep:
            _print_sweep(s3.resume_sweep(folder, address=address, workers=workers, watch=_print_trial), folder, as_json)
        elif is_protect:
            from safety_sb3.cli import protecting

            protecting.run(folder / "protect.yaml", (), folder, trusted, as_json)
        else:
            _print_run(s3.resume(folder, time_budget=time_budget, watch=_print_row), as_json)


def sweep(
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's folder to create.")],
    settings: Settings = None,
    seeds: Annotated[str | None, typer.Option(metavar="0,1,2", help="Train each setting with each of these.")] = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. May be repeated.")] = None,
    search: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=RANGE", help="Let Optuna draw from uniform(A,B), log(A,B), int(A,B) or choice(A,B)."),
    ] = None,
    trials: Annotated[int, typer.Option(help="How many settings a search tries.", min=1)] = 20,
    metric: Annotated[str, typer.Option(help="Choose by success, or by certified coverage.")] = "success",
    early_stop: Annotated[bool, typer.Option("--early-stop", help="End the trials that fall behind.")] = False,
    epsilon: Annotated[float, typer.Option(help="For coverage: the share of certified starts that may fail.")] = 0.01,
    confidence: Annotated[float, typer.Option(help="For coverage: the certificate's confidence.")] = 0.999,
    address: options.Address = None,
    workers: Workers = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a recipe over seeds, a grid or a search on Ray Tune, and write the best setting as a recipe."""
    with resumable(out):
        result = s3.sweep(
            recipe,
            out,
            settings or (),
            seeds=None if seeds is None else _values(seeds),
            grid={key: _values(text) for key, text in _pairs(grid).items()},
            search=_pairs(search),
            trials=trials,
            metric=metric,
            early_stop=early_stop,
            epsilon=epsilon,
            confidence=confidence,
            address=address,
            workers=workers,
            watch=_print_trial,
        )
    _print_sweep(result, out, as_json)


def _pairs(texts: list[str] | None) -> dict[str, str]:
    pairs = {key.strip(): value for key, _, value in (text.partition("=") for text in texts or ())}
    if len(pairs) < len(texts or ()) or not all(pairs.values()):
        raise s3.ContractError(f"{' '.join(texts or ())} is not usable. Write KEY=VALUES, and give each key once.")
    return pairs


def _values(text: str) -> list[Any]:
    from safety_sb3.experiments import yaml_file

    return yaml_file.parse(f"[{text}]", text, has_lines=False).data


def _print_row(row: dict[str, float]) -> None:
    """A line on standard error for each evaluation."""
    if "eval/success_rate" in row:
        stage = f"stage {row['stage']:.0f}  " if "stage" in row else ""
        rates = "  ".join(f"{name} {row[key]:6.1%}" for key, name in _SHOWN.items())
        typer.echo(
            f"{row['time/total_timesteps']:>12,.0f} steps {row['time/training_seconds']:6.0f} s  {stage}{rates}",
            err=True,
        )


def _print_trial(trial: Any) -> None:
    """A line on standard error for each trial that ends."""
    scores = "".join(f" {score:.3f}" for score in trial.scores)
    typer.echo(f"{trial.status:<8}  {trial.name}  seeds {','.join(map(str, trial.seeds))} {scores}", err=True)


@contextmanager
def resumable(folder: Path) -> Iterator[None]:
    """After Ctrl-C or SIGTERM, say how to go on, and exit with the shell's status for that signal."""
    try:
        with handling({signal.SIGTERM: lambda number, _: sys.exit(128 + number)}):
            yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code not in (signal.SIGTERM, 128 + signal.SIGTERM):
            raise
        has_begun = any((folder / name).exists() for name in ("recipe.yaml", "sweep.json", "protect.yaml"))
        typer.echo(f"Stopped. Go on with: {resume_command(folder)}" if has_begun else "Stopped.", err=True)
        raise typer.Exit(128 + (signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT)) from stop


def _print_run(run: Any, as_json: bool) -> None:
    """Where a run stands."""
    from safety_sb3.experiments.run import model_file

    if run.finished:
        text = f"Finished {run.steps:,} steps with seed {run.recipe.seed}. The model is {model_file(run)}"
        text += "".join(f"\n\n{finding.text}\n  {finding.remedy}" for finding in run.findings)
    else:
        text = f"Stopped after {run.steps:,} steps. Go on with: {resume_command(run.path)}"
    data = {"run": run.path, "finished": run.finished, "steps": run.steps, "seed": run.recipe.seed}
    options.show(text, data | {"findings": run.findings}, as_json)


def _print_sweep(result: Any, folder: Path, as_json: bool) -> None:
    """A sweep's table. It is an error if no trial finished."""
    best = None if result.best_recipe is None else folder / "best_recipe.yaml"
    text = f"{result}\n\nThe best recipe is {best}" if best else result
    options.show(text, {"metric": result.metric, "trials": result.trials, "best_recipe": best}, as_json)
    if best is None:
        raise s3.ContractError("No setting finished on all its seeds, so there is no best recipe. The table says why.")
