"""What the commands share."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

import safety_sb3 as s3
from safety_sb3_logs.files import LogFile

Decimal = Annotated[str | None, typer.Option(help="The CSV's decimal mark, if its numbers leave that open.")]
Encoding = Annotated[str, typer.Option(help="The CSV's encoding, such as cp1252 or utf-16.")]
Seed = Annotated[int, typer.Option(help="The random seed.", min=0)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Trusted = Annotated[bool, typer.Option("--trusted", help="Allow a model that is opened with pickle.")]


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(f"Note: {record.getMessage()}", err=True)


def read(file: LogFile) -> Any:
    """The log, with notes on standard error."""
    notes = logging.getLogger("safety_sb3_logs")
    notes.setLevel(logging.INFO)
    notes.addHandler(handler := _ToStandardError())
    try:
        return file.read()
    finally:
        notes.removeHandler(handler)


def one_thread() -> None:
    """For torch."""
    import torch

    # Networks this small only lose time to more.
    torch.set_num_threads(1)


def model(path: Path, trusted: bool) -> Any:
    """That of a run folder or a file."""
    return s3.Run(path).model(trusted=trusted) if path.is_dir() else s3.load(path, trusted=trusted)
