"""The `safety-sb3` command. Commands import torch only when they run, so that `--help` answers at once."""

import typer

from safety_sb3.cli.demo import demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def main() -> None:
    """Learn safe sets with Hamilton-Jacobi reinforcement learning."""
