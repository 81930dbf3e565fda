"""`safety-sb3 list`."""

import typer
from rich.console import Console
from rich.table import Column, Table

from safety_sb3.registry import REGISTRY, plugins_behind


def learners(names: bool = typer.Option(False, "--names", help="Print only the names, one on each line.")) -> None:
    """Show every learner by mode, algorithm and players, and where it comes from."""
    entries = REGISTRY.catalogue().learners
    if names:
        typer.echo("\n".join(sorted(entries)))
        return
    headers = ("Mode", "Algorithm", "Players", "Source")
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for name, entry in entries.items():
        sources = plugins_behind(name, entry.mode.spec.name)
        table.add_row(entry.mode.spec.prefix, entry.suffix[:-2], entry.suffix[-2:], " + ".join(sources) or "built in")
    console = Console(markup=False, highlight=False)
    # Rows stay whole in a pipe, for grep.
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    typer.echo(f"\n{len(entries)} learners. A name joins the first three columns, as in safety_sb3.SafetyPPO1P.")
