"""ROS 1 and ROS 2 bags and MCAP files, as logs at a constant rate."""

import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs import clocks
from safety_sb3_logs.clocks import CLOCK, Track
from safety_sb3_logs.log import Log
from safety_sb3_logs.resampling import Plan, Series, resample

if TYPE_CHECKING:
    from safety_sb3_ros import Field, Reading, Topics

Fields = str | Sequence[str]
Margin = Fields | Callable[[np.ndarray], Any]


def read_bag(
    path: str | os.PathLike[str],
    rate: float | None = None,
    *,
    obs: Fields | None = None,
    action: Fields | None = None,
    g: Margin | None = None,
    l: Margin | None = None,
    max_age: float | Mapping[str, float] | None = None,
    clock: str | None = None,
    topics: str | os.PathLike[str] | None = None,
) -> Log:
    """Resample a recording, by its messages' own stamps. A failure between two rows is kept, in the later one.

    A gap, a NaN, and time that runs backwards each end an episode, with a warning.

    Args:
        path: A ROS 1 `.bag`, a ROS 2 bag's folder or `.db3` file, or an `.mcap` file with ROS 2 messages.
        rate: The rows for each second, which should be the simulator's. A log may have five million rows.
        obs: The observation's fields in order, such as `"/odom:pose.pose.position.x"` or `"/joints:position[elbow]"`.
        action: Those of the action.
        g: Fields whose minimum is the safety margin, or a function from rows of observations to margins.
        l: The same for the target margin.
        max_age: The seconds for which a message is held, as one number or by topic. Pass it for a topic that is sent
            only when it changes.
        clock: `"arrival"` ignores stamps that are wrong, and uses the recorder's time.
        topics: A YAML file with these keywords, which the ROS 2 node reads too. Keywords that you pass replace its own.
    """
    if not (find_spec("rosbags") and find_spec("safety_sb3_ros")):
        raise s3.ContractError(
            "Reading bags needs more. Run: pip install ./plugins/safety-sb3-ros './plugins/safety-sb3-logs[bags]'"
        )
    from safety_sb3_ros import SetupError, Topics

    passed = {"rate": rate, "obs": obs, "action": action, "g": g, "l": l, "max_age": max_age, "clock": clock}
    given: dict[str, Any] = {key: value for key, value in passed.items() if value is not None}
    try:
        required: dict[str, Any] = dict.fromkeys(("rate", "obs", "action"))
        named = Topics(**required | given) if topics is None else Topics.load(topics, **given)
        if named.g is None:
            raise SetupError("g is missing. Give it a field that holds the safety margin, or a function.")
        margins = {key: one for key, one in {"g": named.g, "l": named.l}.items() if one is not None}
        if topics is not None:
            margins |= {key: _function(one) or one for key, one in margins.items() if key not in given}
        return _log(Path(path), named, margins, by_name=topics is not None)
    except SetupError as error:
        raise s3.ContractError(str(error)) from error


def _function(fields: "list[Field]") -> Any:
    return function_named(str(fields[0])) if len(fields) == 1 else None


def function_named(text: str) -> Any:
    """What `module:function` names, or None for any other text."""
    if not re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", text):
        return None
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError) as error:
        raise s3.ContractError(
            f"{text} is taken as module:function, and cannot be imported ({error}). Begin a topic with a slash."
        ) from error


def _log(path: Path, named: "Topics", margins: dict[str, Any], by_name: bool) -> Log:
    listed = [one for margin in margins.values() if not callable(margin) for one in margin]
    fields = {str(one): one for one in (*named.obs, *named.action, *listed)}
    plan = Plan(
        path.name,
        named.rate,
        obs=list(map(str, named.obs)),
        action=list(map(str, named.action)),
        margins={key: one if callable(one) else list(map(str, one)) for key, one in margins.items()},
        max_age={name: named.max_age[one.topic] for name, one in fields.items() if one.topic in named.max_age},
    )
    takes, firsts = _read(path, fields, by_name, named.clock == "stamps")
    labels = [label for name in (*plan.obs, *plan.action) for label in _labels(name, firsts[name])]
    return resample(_stretches(takes, plan), plan, labels)


def _labels(name: str, reading: "Reading") -> list[str]:
    """By joint where possible, so that logs of bags that list them in another order are merged rightly."""
    if len(reading.labels) == len(reading.values):
        return [f"{name.rpartition('[')[0] if name.endswith(']') else name}[{one}]" for one in reading.labels]
    return [name] if len(reading.values) == 1 else [f"{name}[{i}]" for i in range(len(reading.values))]


def _read(
    path: Path, fields: "dict[str, Field]", by_name: bool, uses_stamps: bool
) -> "tuple[list[dict[str, Track]], dict[str, Reading]]":
    """The fields in each stretch of the recorder's clock, and a reading of each."""
    from safety_sb3_logs.bag_file import messages

    found: dict[str, list[tuple[int, int, Any]]] = {name: [] for name in (*fields, CLOCK)}
    firsts: dict[str, Reading] = {}
    heads = []
    for i, one in enumerate(messages(path, {field.topic for field in fields.values()}, [CLOCK] * uses_stamps)):
        heads.append(one[:3])
        if one.topic == CLOCK and hasattr(one.content, "clock"):
            found[CLOCK].append((i, one.content.clock.sec * 10**9 + one.content.clock.nanosec, [0.0]))
        for name, field in fields.items():
            if field.topic == one.topic and (reading := field.read(one.content)) is not None:
                field.require_same(first := firsts.setdefault(name, reading), reading, by_name)
                firsts[name] = first if first.frame else reading
                found[name].append((i, reading.stamp * uses_stamps, reading.values))
    if absent := [name for name in fields if name not in firsts]:
        raise s3.ContractError(
            f"No message in {path} has all that {absent[0]} names. Check the spelling, and give joints that have "
            "different publishers a field each."
        )
    topics, arrived, digests = zip(*heads, strict=True)
    arrivals = np.array(arrived)
    columns = {name: [np.array(one) for one in zip(*rows, strict=True)] for name, rows in found.items() if rows}
    for _, stamps, _ in columns.values():
        # Among stamps, 0 is the start of a simulation, and not a header that was left empty.
        stamps[stamps == 0] = np.mean(stamps > 0) > 0.5
    takes = [
        {name: Track(arrivals[at], *rest).only(np.isin(at, take)) for name, (at, *rest) in columns.items()}
        for take in clocks.takes(topics, arrivals, digests)
    ]
    return takes, firsts


def _stretches(takes: list[dict[str, Track]], plan: Plan) -> Iterator[dict[str, Series]]:
    cuts = [np.concatenate([clocks.restarts(track) for track in tracks.values()]) for tracks in takes]
    if len(takes) > 1 or any(map(len, cuts)):
        warnings.warn(f"{plan.source}: time runs backwards, and an episode ends wherever it does.", stacklevel=5)
    for tracks, times in zip(takes, cuts, strict=True):
        lasting = {name for name, age in plan.max_age.items() if age == np.inf or not tracks[name].is_stamped}
        for part in clocks.stretches(tracks, times, lasting):
            if any(len(track.arrivals) for track in part.values()):
                yield clocks.timed(part, plan.obs, [name for name in plan.action if name not in plan.obs])
