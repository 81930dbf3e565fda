"""The arguments that several commands share, and how results are printed."""

import itertools
import json
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import to_json

from safety_sb3.errors import ContractError
from safety_sb3.files.atomic import write_atomically

_PICTURES = (".png", ".pdf", ".svg", ".jpg")


class _Kind(StrEnum):
    BARRIER = "barrier"
    VALUE = "value"


Target = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a model file.")]
EnvName = Annotated[
    str | None,
    typer.Option("--env", help="A Gymnasium id, module:factory, or a recipe whose env to use; by default the run's."),
]
EnvKwargs = Annotated[
    list[str] | None, typer.Option("--env-kwarg", metavar="KEY=VALUE", help="A keyword of the env. May be repeated.")
]
Beside = Annotated[Path | None, typer.Option(help="The file to write; by default beside the model.", dir_okay=False)]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best model, not its latest.")]
Trusted = Annotated[bool, typer.Option("--trusted", help="Allow a model with code in it, which is opened with pickle.")]
Seed = Annotated[int, typer.Option(help="The random seed.", min=0, max=2**30)]
Adversary = Annotated[str, typer.Option(help="On a game: auto, none, random, learned, worst, or a model or run.")]
Nominal = Annotated[
    str | None,
    typer.Option(help="The controller behind the filter: random, hostile, module:function, a run or a model."),
]
FilterKind = Annotated[
    _Kind | None,
    typer.Option("--filter", help="The kind of filter; by default the certificate's, or value.", case_sensitive=False),
]
Kappa = Annotated[float | None, typer.Option(help="For a barrier filter: nearer to 1, it acts earlier.", min=0, max=1)]
MaxSteps = Annotated[int | None, typer.Option(help="End episodes after this many steps.", min=1)]
EarlyEnd = Annotated[str | None, typer.Option(help="What an end with g >= 0 means: safe or failure.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster to join; by default a local Ray.")
]


def writable_picture(path: Path | None) -> Path | None:
    """Checked first, so that no work is lost to a mistyped path."""
    if path is not None and path.suffix.lower() not in _PICTURES:
        raise typer.BadParameter(f"{path} must end in one of {', '.join(_PICTURES)}.")
    if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise typer.BadParameter(f"{path.parent} is not a folder that can be written to.")
    return path


PICTURE = typer.Option(help="The picture to write.", dir_okay=False, callback=writable_picture)
Picture = Annotated[Path | None, PICTURE]


def save_picture(figure: Any, path: Path, dpi: int = 130) -> None:
    """Write a matplotlib figure. If that fails, an earlier picture stays whole."""
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=dpi)


def require_replaceable(path: Path, suffix: str) -> None:
    """Refuse to write over a file of another kind."""
    if path.exists() and path.suffix.lower() != suffix:
        raise ContractError(f"{path} exists and is not a {suffix} file. Choose another --out.")


def numbered(path: Path) -> Path:
    """The first free name of the form `STEM.N.SUFFIX`."""
    return next(file for i in itertools.count(1) if not (file := path.with_stem(f"{path.stem}.{i}")).exists())


def keep_copy(path: Path) -> Path:
    """Copy a file that is about to be replaced to a numbered name. Moving it would leave none if the rest fails."""
    with write_atomically(backup := numbered(path)) as copy:
        copy.write(path.read_bytes())
    return backup


def show(text: Any, data: Any, as_json: bool) -> None:
    """Print the text, or the data as strict JSON, in which NaN is null."""
    if as_json:
        plain = json.loads(to_json(data, inf_nan_mode="null", fallback=lambda array: array.tolist()))
        text = json.dumps(plain, indent=1, allow_nan=False)
    typer.echo(str(text))
