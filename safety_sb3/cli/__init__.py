"""The `safety-sb3` command. A subcommand is imported only when it runs, so that `--help` answers at once."""

import typer

from safety_sb3.errors import ContractError
from safety_sb3.registry import REGISTRY, CommandSpec
from safety_sb3.registry.catalogue import Offer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Learn safe sets with Hamilton-Jacobi reinforcement learning."""


def _add(offer: Offer) -> None:
    hands_on = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command(offer.spec.name, help=offer.spec.help, context_settings=hands_on, add_help_option=False)
    def run(context: typer.Context) -> None:
        try:
            command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
            command.command()(offer.resolve())
            command(context.args, prog_name=context.command_path)
        except ContractError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from error


for _offer in REGISTRY.catalogue().offers[CommandSpec].values():
    _add(_offer)
