"""A filter's ONNX graph, with the one more output that the node's status needs. This needs the whole library."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3


def export(shield: "s3.SafetyFilter", path: str | os.PathLike[str]) -> None:
    """Write what `export_onnx` does, with the last output `start.value`: the state's value, which `covers` judges by.

    Args:
        shield: Any filter that exports.
        path: The file to write, whose name ends in `.onnx`.
    """
    if Path(path).suffix.lower() != ".onnx":
        raise s3.ContractError(f"{path} is no name for a graph. End it in .onnx.")
    with tempfile.TemporaryDirectory() as folder:
        s3.export_onnx(shield, Path(folder, "step"))
        s3.export_onnx(shield.controller, Path(folder, "start"))
        # Only now, since `export_onnx` says how to install it.
        import onnx

        step, start = (onnx.load_from_string(Path(folder, name).read_bytes()) for name in ("step", "start"))
    added = onnx.compose.add_prefix_graph(start.graph, "start.")
    for one in added.input:
        step.graph.node.append(onnx.helper.make_node("Identity", [one.name.removeprefix("start.")], [one.name]))
    step.graph.node.extend(added.node)
    step.graph.initializer.extend(added.initializer)
    step.graph.output.extend(one for one in added.output if one.name == "start.value")
    onnx.checker.check_model(step)
    with s3.write_atomically(path) as file:
        file.write(step.SerializeToString())


def command(
    target: Annotated[Path, typer.Argument(metavar="RUN", help="A saved filter, or a run that has a certified one.")],
    out: Annotated[Path, typer.Option(help="The file to write.", dir_okay=False)] = Path("shield.onnx"),
) -> None:
    """Write a filter as one file, which the ROS 2 node runs without torch."""
    export(shield := s3.load_filter(target), out)
    claim = (
        f"is certified for this, and nothing else:\n{shield.certificate}" if shield.is_certified else "is uncertified."
    )
    typer.echo(f"Wrote {out}. It {claim}")
