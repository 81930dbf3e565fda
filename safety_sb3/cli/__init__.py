"""The `safety-sb3` command. A subcommand is imported only when it runs, so that `--help` answers at once."""

import typer

from safety_sb3.cli.errors import reported
from safety_sb3.registry import REGISTRY, CommandSpec
from safety_sb3.registry.catalogue import Offer

# Plain help: importing rich's formatter would double the time to answer.
_PLAIN = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}

app = typer.Typer(no_args_is_help=True, **_PLAIN)  # type: ignore[arg-type]


@app.callback()
def main() -> None:
    """Learn safe sets with Hamilton-Jacobi reinforcement learning."""


def _add(offer: Offer) -> None:
    hands_on = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command(offer.spec.name, short_help=offer.spec.help, context_settings=hands_on, add_help_option=False)
    def run(context: typer.Context) -> None:
        with reported(context.command_path):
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
