"""`safety-sb3 export-c`."""

from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3
import safety_sb3_deploy as deploy


def export_c(
    target: Annotated[Path, typer.Argument(metavar="RUN", help="A saved filter, a run folder or a model file.")],
    out: Annotated[Path, typer.Option(help="The folder to write.", file_okay=False)] = Path("shield"),
    prefix: Annotated[str, typer.Option(help="Begins the names of the files and functions.")] = "shield",
    certificate: Annotated[Path | None, typer.Option(help="By default the one that certify left.")] = None,
    trusted: Annotated[bool, typer.Option("--trusted", help="Allow a model that is opened with pickle.")] = False,
) -> None:
    """Write a filter, as it was certified, as C99 with a self-test and a CMakeLists.txt."""
    shield = s3.load_filter(target, certificate, trusted=trusted)
    deploy.export_c(shield, out, prefix=prefix)
    typer.echo(
        f"Wrote {out / prefix}.c and its header. It is certified for this, and nothing else:\n{shield.certificate}"
    )
