"""ROS 1 and ROS 2 bags and MCAP files, as logs at a constant rate."""

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import safety_sb3 as s3
from safety_sb3_logs.log import Log

Fields = str | Sequence[str]
Margin = Fields | Callable[[np.ndarray], Any]

_STEP = re.compile(r"([A-Za-z]\w*)(?:\[(\d+)\]|\[(\d*):(\d*)\])?")
_MOST_ROWS = 5_000_000
_PATIENCE = 3
"""By default a topic has a gap once it has been silent for this many of its usual periods, or of the log's."""


@dataclass
class _Topic:
    """Its messages in the order of their arrival. Times are whole nanoseconds."""

    arrivals: list[int] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)
    values: dict[str, list[np.ndarray]] = field(default_factory=dict)


def read_bag(
    path: str | os.PathLike[str],
    rate: float,
    *,
    obs: Fields,
    action: Fields,
    g: Margin,
    l: Margin | None = None,
    max_age: float | None = None,
) -> Log:
    """Resample a recording. Each row holds the last message of each topic that the recorder had by then.

    A gap, a number that is not finite, and a header's stamp that runs backwards each end an episode, with a warning.

    Args:
        path: A ROS 1 `.bag`, a ROS 2 bag's folder or `.db3` file, or an `.mcap` file with ROS 2 messages.
        rate: The rows for each second, which should be the simulator's. A log may have five million rows.
        obs: The observation's fields in order, such as `"/odom:pose.pose.position.x"`, `"/joints:position[0:3]"`, or
            `"/joints:velocity"` for a whole array.
        action: Those of the action.
        g: Fields whose minimum is the safety margin, or a function from rows of observations to margins.
        l: The same for the target margin.
        max_age: The seconds for which a message is held; by default three periods of its topic, or of the log if those
            are longer. Pass more for a topic that is sent only when it changes.
    """
    if not (0 < rate <= 1e6 and (max_age is None or max_age > 0)):
        raise s3.ContractError(f"rate={rate} and max_age={max_age} must be positive. Pass hertz and seconds.")
    given = {"obs": obs, "action": action, "g": g} | ({} if l is None else {"l": l})
    groups = {key: [one] if isinstance(one, str) else list(one) for key, one in given.items() if not callable(one)}
    if not all(groups.values()):
        raise s3.ContractError(f"Each of {', '.join(given)} needs at least one field, such as '/odom:pose.x'.")
    topics = _read(path := Path(path), [name for names in groups.values() for name in names])
    ticks, held, restarts = _resampled(topics, 1e9 / rate, max_age, path)

    def column(name: str) -> np.ndarray:
        topic, steps = _parsed(name)
        if len({len(row) for row in topics[topic].values[steps]}) > 1:
            raise s3.ContractError(f"{name} changes its length within {path}. Name the entries, as in {name}[0:2].")
        return np.array(topics[topic].values[steps])[held[topic]]

    columns = {name: column(name) for names in groups.values() for name in names}
    is_finite = np.isfinite(np.hstack(list(columns.values()))).all(1)
    _report(path, "a number is not finite", ticks[~is_finite] / rate, "rows are left out")
    if not is_finite.any():
        raise s3.ContractError(f"In {path} these fields never have a recent, finite value together. Raise max_age.")
    arrays = {key: np.hstack([columns[name] for name in names])[is_finite] for key, names in groups.items()}
    for key in given.keys() & {"g", "l"}:
        margin = given[key]
        arrays[key] = np.asarray(margin(arrays["obs"])) if callable(margin) else arrays[key].min(1)
    begins = (np.diff(ticks[is_finite]) > 1) | (np.diff(restarts[is_finite]) > 0)
    labels = [
        f"{name}[{i}]" if width > 1 else name
        for name, width in ((name, columns[name].shape[1]) for name in groups["obs"] + groups["action"])
        for i in range(width)
    ]
    return Log(np.append(0, begins.cumsum()), **arrays, names=tuple(labels))


def _parsed(name: str) -> tuple[str, str]:
    topic, _, steps = (part.strip() for part in name.partition(":"))
    if not (topic and all(map(_STEP.fullmatch, steps.split(".")))):
        raise s3.ContractError(f"{name!r} names no field. Write TOPIC:FIELD, as in '/joints:position[0]'.")
    return "/" + topic.lstrip("/"), steps


def _numbers(message: Any, topic: str, steps: str) -> np.ndarray:
    for name, index, start, stop in (_STEP.findall(step)[0] for step in steps.split(".")):
        known = [key for key in getattr(message, "__dataclass_fields__", ()) if key[0] != "_"]
        if name not in known:
            raise s3.ContractError(f"{topic}:{steps} has no {name!r}. There it has: {', '.join(known) or 'nothing'}.")
        message = getattr(message, name)
        if index or start or stop:
            size = len(message) if isinstance(message, list | np.ndarray) else 0
            if (int(index) + 1 if index else int(stop or size)) > size or not size:
                raise s3.ContractError(f"{topic}:{steps} asks for more than the {size} entries of {name}. Name fewer.")
            message = message[int(index)] if index else message[int(start or 0) : int(stop or size)]
    if (array := np.ravel(message)).dtype.kind not in "biuf" or not array.size:
        raise s3.ContractError(f"{topic}:{steps} holds no numbers, but {message!r:.100}. Name a field that does.")
    return array.astype(float)


def _read(path: Path, names: list[str]) -> dict[str, _Topic]:
    if find_spec("rosbags") is None:
        raise s3.ContractError("Reading bags needs rosbags. Run: pip install './plugins/safety-sb3-logs[bags]'")
    from rosbags.highlevel import AnyReader, AnyReaderError
    from rosbags.rosbag1 import ReaderError as Ros1Error
    from rosbags.rosbag2 import ReaderError as Ros2Error
    from rosbags.typesys import Stores, get_typestore

    topics: dict[str, _Topic] = {}
    for name, steps in map(_parsed, names):
        topics.setdefault(name, _Topic()).values[steps] = []
    try:
        # Bags from before ROS 2 Iron do not describe their messages.
        with AnyReader([path], default_typestore=get_typestore(Stores.LATEST)) as bag:
            own = {one.id: "/" + one.topic.lstrip("/") for one in bag.connections if one.msgcount}
            if absent := topics.keys() - set(own.values()):
                raise s3.ContractError(f"{path} has no message on {sorted(absent)}. It has {sorted({*own.values()})}.")
            for link, arrival, data in bag.messages([one for one in bag.connections if own.get(one.id) in topics]):
                if link.msgtype not in bag.typestore.fielddefs:
                    raise s3.ContractError(f"{path} does not describe {link.msgtype}. Convert it with rosbags-convert.")
                message, topic = bag.deserialize(data, link.msgtype), topics[own[link.id]]
                stamp = getattr(getattr(message, "header", None), "stamp", None)
                topic.arrivals.append(arrival)
                topic.stamps.append(arrival if stamp is None else stamp.sec * 10**9 + stamp.nanosec)
                for steps, rows in topic.values.items():
                    rows.append(_numbers(message, own[link.id], steps))
    except (AnyReaderError, Ros1Error, Ros2Error) as error:
        raise s3.ContractError(f"{path} cannot be read as a bag ({error}). Reindex it, or use another copy.") from error
    return topics


def _resampled(
    topics: dict[str, _Topic], period: float, max_age: float | None, path: Path
) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """The ticks at which every topic is fresh, the message that each then holds, and the backward jumps so far."""
    begin = max(topic.arrivals[0] for topic in topics.values())
    times = {name: np.array(topic.arrivals) - begin for name, topic in topics.items()}
    end, ages = max(own[-1] for own in times.values()), {}
    for name, own in times.items():
        usual = np.median(np.diff(own)) if len(own) > 1 else 0
        ages[name] = _PATIENCE * max(usual, period) if max_age is None else max_age * 1e9
        silent = np.diff(own, append=end) > ages[name]
        _report(path, f"{name} is silent for over {ages[name] / 1e9:.3g} s", own[silent] / 1e9, "gaps are left out")
    # Only ticks near messages are made, since a clock that was set during the recording may have jumped by years.
    own, age = min(zip(times.values(), ages.values(), strict=True), key=lambda pair: pair[1])
    spans = [
        range(max(math.ceil(run[0] / period), 0), math.floor(min(run[-1] + age, end) / period) + 1)
        for run in np.split(own, np.flatnonzero(np.diff(own) > age) + 1)
    ]
    if (n := sum(map(len, spans))) > _MOST_ROWS:
        raise s3.ContractError(f"{path} would give {n:,} rows, past the limit of {_MOST_ROWS:,}. Lower the rate.")
    ticks = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    held = {name: np.searchsorted(own, ticks * period, "right") - 1 for name, own in times.items()}
    is_fresh = np.all([ticks * period - times[name][held[name]] <= ages[name] for name in topics], 0)
    restarts = np.zeros(len(ticks), int)
    for name, topic in topics.items():
        jumps = np.diff(topic.stamps, prepend=topic.stamps[0]) < 0
        _report(path, f"the stamps of {name} run backwards", times[name][jumps] / 1e9, "jumps each end an episode")
        restarts += jumps.cumsum()[held[name]]
    return ticks[is_fresh], {name: rows[is_fresh] for name, rows in held.items()}, restarts[is_fresh]


def _report(path: Path, cause: str, seconds: np.ndarray, effect: str) -> None:
    if len(seconds):
        warnings.warn(
            f"{path.name}: {cause}, first at {seconds[0]:.3f} s. Such {effect}: {len(seconds):,}.", stacklevel=4
        )
