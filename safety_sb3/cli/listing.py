"""`safety-sb3 list` and `plugins`."""

import typer
from rich.console import Console
from rich.table import Column, Table

from safety_sb3.registry import REGISTRY, plugins_behind
from safety_sb3.registry.hookspecs import API_VERSION, HOOKS, LearnerSpec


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


def plugins() -> None:
    """Show each plugin with its version and what it offers, or why it was left out."""
    REGISTRY.catalogue()
    typer.echo(f"Plugin API {API_VERSION}")
    for plugin in (*REGISTRY.accepted, *REGISTRY.left_out):
        typer.echo(f"\n{plugin.source} {plugin.version} ({plugin.name})")
        if plugin.problem:
            typer.echo(f"  LEFT OUT: {plugin.problem}")
        for hook, kind in HOOKS.items():
            if names := list(dict.fromkeys(spec.name for spec in plugin.specs if isinstance(spec, kind))):
                shown = (
                    ", ".join(names)
                    if kind is not LearnerSpec or len(names) <= 4
                    else f"{len(names)}; see safety-sb3 list"
                )
                typer.echo(f"  {hook.removeprefix('safety_sb3_')}: {shown}")
