"""The `safety-sb3` command. A subcommand is imported only when it runs, so that `--help` answers at once."""

import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from safety_sb3.errors import ContractError, one_line
from safety_sb3.registry import REGISTRY, CommandSpec
from safety_sb3.registry.catalogue import Offer

_VARIABLE = "SAFETY_SB3_TRACEBACK"
# Plain help: importing rich's formatter would double the time to answer.
_PLAIN = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}

app = typer.Typer(no_args_is_help=True, **_PLAIN)  # type: ignore[arg-type]


@app.callback()
def main() -> None:
    """Learn safe sets with Hamilton-Jacobi reinforcement learning."""


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    typer.echo(f"Warning: {' '.join(str(message).split())}", err=True)


@contextmanager
def _reported(command: str) -> Iterator[None]:
    """Within the block, warnings take one line, and an exception ends the command without a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        if os.environ.get(_VARIABLE):
            raise
        # Typer's usage errors have no public base class.
        if (usage := getattr(error, "format_message", None)) is not None:
            text = f"{' '.join(usage().split())}\nTry '{command} --help'."
        elif isinstance(error, ContractError | OSError):
            text = one_line(error)
        else:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{one_line(error)}\nIn {frame.filename}, line {frame.lineno}. Set {_VARIABLE}=1 for the traceback."
        typer.echo(f"Error: {text}", err=True)
        raise typer.Exit(getattr(error, "exit_code", 1)) from error


def _add(offer: Offer) -> None:
    hands_on = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command(offer.spec.name, short_help=offer.spec.help, context_settings=hands_on, add_help_option=False)
    def run(context: typer.Context) -> None:
        with _reported(context.command_path):
            command, target = typer.Typer(**_PLAIN), offer.resolve()  # type: ignore[arg-type]
            if isinstance(target, typer.Typer):
                command.add_typer(target)
                command.info.help = offer.spec.help
            else:
                command.command()(target)
            arguments = context.args or ["--help"] * isinstance(target, typer.Typer)
            status = command(arguments, prog_name=context.command_path, standalone_mode=False)
        raise typer.Exit(status if isinstance(status, int) else 0)


for _offer in REGISTRY.catalogue().offers[CommandSpec].values():
    _add(_offer)
