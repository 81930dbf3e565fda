"""Whatever goes wrong in a command becomes a line or two, and an exit status."""

import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from safety_sb3.errors import ContractError, one_line

VARIABLE = "SAFETY_SB3_TRACEBACK"


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    typer.echo(f"Warning: {' '.join(str(message).split())}", err=True)


@contextmanager
def reported(command: str) -> Iterator[None]:
    """Within the block, warnings take one line, and an exception ends the command without a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        if os.environ.get(VARIABLE):
            raise
        # Typer's usage errors have no public base class.
        if (usage := getattr(error, "format_message", None)) is not None:
            text = f"{' '.join(usage().split())}\nTry '{command} --help'."
        elif isinstance(error, ContractError | OSError):
            text = one_line(error)
        else:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{one_line(error)}\nIn {frame.filename}, line {frame.lineno}. Set {VARIABLE}=1 for the traceback."
        typer.echo(f"Error: {text}", err=True)
        raise typer.Exit(getattr(error, "exit_code", 1)) from error
