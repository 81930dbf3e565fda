"""`safety-sb3 logs convert` and `safety-sb3 replay`."""

import json
import pkgutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3_logs import options
from safety_sb3_logs.files import LogFile


def _field(what: str) -> Any:
    return typer.Option(metavar="/TOPIC:FIELD", help=f"In a bag, {what}. May be repeated.")


Rate = Annotated[float | None, typer.Option(help="In a bag, the rows to take for each second.")]
Obs = Annotated[list[str] | None, _field("a part of the observation")]
Action = Annotated[list[str] | None, _field("a part of the action")]
G = Annotated[list[str] | None, _field("a safety margin; or module:function of the observations")]
MaxAge = Annotated[float | None, typer.Option(help="In a bag, the seconds after which a message is too old.")]


def _margin(names: list[str] | None) -> Any:
    if names is None or len(names) > 1 or names[0].startswith("/"):
        return names
    sys.path.append(str(Path.cwd()))
    return pkgutil.resolve_name(names[0])


def _bag(path: Path, rate: Any, obs: Any, action: Any, g: Any, max_age: Any, l: Any = None) -> Any:
    if absent := [
        f"--{name}" for name, one in {"rate": rate, "obs": obs, "action": action, "g": g}.items() if one is None
    ]:
        raise s3.ContractError(f"{path} is read as a bag, which needs {', '.join(absent)}. See --help.")
    return logs.read_bag(path, rate, obs=obs, action=action, g=_margin(g), l=_margin(l), max_age=max_age)


def convert(
    bag: Annotated[Path, typer.Argument(help="A ROS 1 or ROS 2 bag, or an MCAP file.")],
    out: Annotated[Path, typer.Option(help="The log, as .csv or .npz. If it exists, it is added to.", dir_okay=False)],
    rate: Rate = None,
    obs: Obs = None,
    action: Action = None,
    g: G = None,
    l: Annotated[list[str] | None, _field("a target margin, given likewise")] = None,
    max_age: MaxAge = None,
) -> None:
    """Resample a robot's recording into a log."""
    whole = logs.add_to_log(out, _bag(bag, rate, obs, action, g, max_age, l))
    typer.echo(f"{out} now holds:\n{whole}")


def replay(
    target: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or a model file.")],
    file: Annotated[Path, typer.Argument(metavar="LOG", help="A log as CSV or NPZ, a bag, or an MCAP file.")],
    out: Annotated[Path, typer.Option(help="The picture.", dir_okay=False)] = Path("replay.png"),
    certificate: Annotated[Path | None, typer.Option(help="By default the one that certify left.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Try a value filter at this level, uncertified.")] = None,
    rate: Rate = None,
    obs: Obs = None,
    action: Action = None,
    g: G = None,
    max_age: MaxAge = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Report and plot where a run's certified filter would have intervened in a recorded log."""
    options.one_thread()
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise s3.ContractError(f"{out} is no name for a picture. End --out in .png, .pdf or .svg.")
    if threshold is None:
        shield = s3.load_filter(target, certificate, trusted=trusted)
    elif certificate is None:
        shield = s3.ValueFilter(options.model(target, trusted), threshold)
    else:
        raise s3.ContractError("--threshold is for a filter without a certificate. Leave --certificate out.")
    is_bag = file.is_dir() or file.suffix.lower() in (".bag", ".db3", ".mcap") or any((rate, obs, action, g, max_age))
    log = _bag(file, rate, obs, action, g, max_age) if is_bag else options.read(LogFile(file, decimal, encoding))
    result = logs.replay(shield, log)
    result.plot().savefig(out, dpi=110)
    typer.echo(json.dumps(result.summary(), indent=1) if as_json else f"{result}\n\nWrote {out}")
