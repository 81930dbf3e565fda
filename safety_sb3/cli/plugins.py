"""`safety-sb3 plugins`."""

import typer

from safety_sb3.registry import REGISTRY
from safety_sb3.registry.hookspecs import API_VERSION, HOOKS, LearnerSpec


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
