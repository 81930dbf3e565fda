"""`safety-sb3 sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import safety_sb3 as s3
from safety_sb3.cli import options, progress


def sweep(
    recipe: options.RecipeName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's folder to create.")],
    settings: options.Settings = None,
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
    workers: options.Workers = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a recipe over seeds, a grid or a search on Ray Tune, and write the best setting as a recipe."""
    with progress.resumable(out):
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
            watch=progress.print_trial,
        )
    progress.print_sweep(result, out, as_json)


def _pairs(texts: list[str] | None) -> dict[str, str]:
    pairs = {key.strip(): value for key, _, value in (text.partition("=") for text in texts or ())}
    if len(pairs) < len(texts or ()) or not all(pairs.values()):
        raise s3.ContractError(f"{' '.join(texts or ())} is not usable. Write KEY=VALUES, and give each key once.")
    return pairs


def _values(text: str) -> list[Any]:
    from safety_sb3.experiments import yaml_file

    return yaml_file.parse(f"[{text}]", text, has_lines=False).data
