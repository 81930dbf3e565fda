"""The messages in a ROS 1 or ROS 2 bag, or an MCAP file."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.interfaces import MessageDefinitionFormat
from rosbags.rosbag1 import ReaderError as Ros1Error
from rosbags.rosbag2 import ReaderError as Ros2Error
from rosbags.rosbag2.storage_mcap import McapReader
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore

import safety_sb3 as s3

_store = cache(get_typestore)


class Message(NamedTuple):
    """`arrival` is in nanoseconds, and `digest` tells a copy from another message."""

    topic: str
    arrival: int
    digest: int
    content: Any


def messages(path: Path, needed: Collection[str], optional: Collection[str]) -> Iterator[Message]:
    """Those of some topics: file by file, and within a file by their arrival."""
    try:
        with _reader(path) as bag:
            own, heard = {one.id: "/" + one.topic.lstrip("/") for one in bag.connections}, set()
            if absent := set(needed) - set(own.values()):
                raise s3.ContractError(f"{path} has no message on {sorted(absent)}. It has {sorted({*own.values()})}.")
            stores: dict[str, Any] = {}
            for link, arrival, data in bag.messages([c for c in bag.connections if own[c.id] in {*needed, *optional}]):
                if link.msgdef.format != MessageDefinitionFormat.NONE:
                    content = bag.deserialize(data, link.msgtype)
                else:
                    if link.msgtype not in stores:
                        stores[link.msgtype] = _store_for(bag, link.msgtype, data, path)
                    content = stores[link.msgtype].deserialize_cdr(data, link.msgtype)
                heard.add(own[link.id])
                yield Message(own[link.id], arrival, hash(bytes(data)), content)
    except (AnyReaderError, Ros1Error, Ros2Error, SerdeError) as error:
        raise s3.ContractError(f"{path} cannot be read as a bag ({error}). Reindex it, or use another copy.") from error
    if silent := set(needed) - heard:
        raise s3.ContractError(f"{path} has no message on {sorted(silent)}, though it lists them. Name other topics.")


class _Mcap(McapReader):
    """Each part of an MCAP file's summary is optional, but rosbags takes what is not in it to be absent."""

    def read_index(self) -> None:
        super().read_index()
        if not (self.channels and self.schemas):
            self.connections.clear()
            self.meta_scan()
        for chunk in self.chunks:
            if not chunk.message_index_offsets:
                chunk.channel_count.update(dict.fromkeys(self.channels, 1))


def _reader(path: Path) -> AnyReader:
    bag = AnyReader([path], default_typestore=_store(Stores.EMPTY))
    reader: Any = bag.readers[0]
    if bag.is2 and path.is_dir():
        reader.storage.STORAGE_PLUGINS = {**reader.storage.STORAGE_PLUGINS, "mcap": _Mcap}
    elif path.suffix == ".mcap":
        reader.storage = _Mcap(path)
    return bag


def _store_for(bag: Any, kind: str, data: bytes, path: Path) -> Any:
    """Bags up to Humble do not describe their messages, and some have changed since. This is the release that fits."""
    named = [one for one in Stores if one.value == f"ros2_{bag.readers[0].ros_distro}"]
    misfits = []
    for store in map(_store, [*named, Stores.ROS2_HUMBLE, Stores.LATEST, Stores.ROS2_FOXY, Stores.ROS2_DASHING]):
        if kind in store.fielddefs:
            try:
                store.deserialize_cdr(data, kind)
            except SerdeError as error:
                misfits.append(error)
            else:
                return store
    raise s3.ContractError(
        f"{path} does not describe {kind}, and {'no standard form of it fits' if misfits else 'it is not standard'}. "
        "Store the description with `ros2 bag convert` to MCAP, in the workspace that defines the message."
    )
