"""`safety-sb3 logs convert` and `safety-sb3 replay`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3_logs import options
from safety_sb3_logs.bags import function_named
from safety_sb3_logs.files import LogFile


def _field(what: str) -> Any:
    return typer.Option(metavar="NAME", help=f"A bag's /topic:field or a CSV's column: {what}. May be repeated.")


Topics = Annotated[Path | None, typer.Option(help="For a bag, a YAML file in place of these options.", dir_okay=False)]
Rate = Annotated[float | None, typer.Option(help="The rows to take for each second.")]
Obs = Annotated[list[str] | None, _field("a part of the observation")]
Action = Annotated[list[str] | None, _field("a part of the action")]
G = Annotated[list[str] | None, _field("a safety margin; or module:function of the observations")]
MaxAge = Annotated[float | None, typer.Option(help="The seconds after which a message is too old.")]
Clock = Annotated[str | None, typer.Option(help="For a bag, arrival ignores the messages' stamps.")]


def _read(path: Path, decimal: str | None, encoding: str, **given: Any) -> Any:
    given = {key: one for key, one in given.items() if one is not None}
    for key in given.keys() & {"g", "l"}:
        given[key] = (len(given[key]) == 1 and function_named(given[key][0])) or given[key]
    is_bag = path.is_dir() or path.suffix.lower() in (".bag", ".db3", ".mcap")
    if foreign := given.keys() & ({"episode", "time", "time_unit"} if is_bag else {"topics", "clock"}):
        kind, option = "a bag" if is_bag else "a log", min(foreign).replace("_", "-")
        raise s3.ContractError(f"{path} is read as {kind}, which takes no --{option}. Leave that out.")
    if not is_bag:
        own = LogFile(path, decimal, encoding)
        return logs.read_log(path, decimal, encoding=encoding, **given) if given else options.read(own)
    if "topics" not in given and (absent := [f"--{key}" for key in ("rate", "obs", "action", "g") if key not in given]):
        raise s3.ContractError(f"{path} is read as a bag, which needs --topics, or {', '.join(absent)}. See --help.")
    return logs.read_bag(path, **given)


def convert(
    file: Annotated[Path, typer.Argument(help="A ROS 1 or ROS 2 bag, an MCAP file, or another program's CSV.")],
    out: Annotated[Path, typer.Option(help="The log, as .csv or .npz. If it exists, it is added to.", dir_okay=False)],
    topics: Topics = None,
    rate: Rate = None,
    obs: Obs = None,
    action: Action = None,
    g: G = None,
    l: Annotated[list[str] | None, _field("a target margin, given likewise")] = None,
    max_age: MaxAge = None,
    clock: Clock = None,
    episode: Annotated[str | None, typer.Option(help="A CSV's column of episodes.")] = None,
    time: Annotated[str | None, typer.Option(help="A CSV's column of times.")] = None,
    time_unit: Annotated[str | None, typer.Option(help="Its unit: s, ms, us or ns.")] = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Make a log of a robot's recording."""
    named = {"topics": topics, "rate": rate, "obs": obs, "action": action, "g": g, "l": l, "max_age": max_age}
    log = _read(file, decimal, encoding, **named, clock=clock, episode=episode, time=time, time_unit=time_unit)
    typer.echo(f"{out} now holds:\n{logs.add_to_log(out, log)}")


def replay(
    target: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or a model file.")],
    file: Annotated[Path, typer.Argument(metavar="LOG", help="A log as CSV or NPZ, a bag, or an MCAP file.")],
    out: Annotated[Path, typer.Option(help="The picture.", dir_okay=False)] = Path("replay.png"),
    certificate: Annotated[Path | None, typer.Option(help="By default the one that certify left.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Try a value filter at this level, uncertified.")] = None,
    topics: Topics = None,
    rate: Rate = None,
    obs: Obs = None,
    action: Action = None,
    g: G = None,
    max_age: MaxAge = None,
    clock: Clock = None,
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
    log = _read(
        file, decimal, encoding, topics=topics, rate=rate, obs=obs, action=action, g=g, max_age=max_age, clock=clock
    )
    result = logs.replay(shield, log)
    result.plot().savefig(out, dpi=110)
    typer.echo(json.dumps(result.summary(), indent=1) if as_json else f"{result}\n\nWrote {out}")
