"""A quiet connection to Ray: a local one that stays on this machine, or a cluster."""

import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from safety_sb3._swap import swapped
from safety_sb3.errors import ContractError
from safety_sb3.registry import REGISTRY
from safety_sb3.registry.plugin import Plugin

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would finish the sweep early on Ctrl-C, as if it were complete.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}


@contextmanager
def on_this_machine() -> Iterator[None]:
    """A Ray that starts within the block uses the loopback address, and contacts no other host."""
    variables = {**_QUIET, ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    # Without the dashboard, Ray's API server only reports usage. Even with that off, it asks cloud metadata addresses.
    with (
        mock.patch.dict(os.environ, variables),
        swapped(ray_constants, ENABLE_RAY_CLUSTER=False),
        swapped(Node, start_api_server=lambda *_args, **_kwargs: None),
    ):
        yield


@contextmanager
def connected(address: str | None, cpus: int | None) -> Iterator[None]:
    """Ray, for the length of the block. One that the caller has initialised is used, and left running."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _QUIET))
        if ray.is_initialized():
            if address is not None:
                raise ContractError("Ray is initialised already. Leave address out to use it, or call ray.shutdown().")
        else:
            if threading.current_thread() is threading.main_thread():
                # Ray sets a handler of its own.
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
            stack.callback(ray.shutdown)
            quiet: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
            if address is None:
                with on_this_machine():
                    ray.init("local", num_cpus=cpus, include_dashboard=False, **quiet)
            else:
                _require_answer(address)
                ray.init(address, **quiet)
        yield


def gpu_share(n_at_once: int) -> float:
    """What each of so many jobs asks for, so that they spread over the GPUs and none has to wait for one."""
    gpus = ray.cluster_resources().get("GPU", 0)
    # Ray counts in ten-thousandths.
    return 10_000 // math.ceil(n_at_once / gpus) / 10_000 if gpus else 0.0


def is_any_gpu(device: object) -> bool:
    """Whether it names a GPU and not a certain one. A job that asks Ray for a GPU sees only that, as `cuda:0`."""
    return str(device) in ("cuda", "cuda:0")


def own_plugins() -> list[Plugin]:
    """The plugins of this process, to send to workers, which may lack those that were registered by hand."""
    return REGISTRY.accepted[1:]


def adopt_plugins(plugins: list[Plugin]) -> None:
    """In a worker, take those of them that are not there."""
    REGISTRY.catalogue()
    for plugin in plugins:
        if plugin.name not in {known.name for known in REGISTRY.accepted}:
            REGISTRY.accept(plugin)


def _require_answer(address: str) -> None:
    """Ray itself would try for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdigit() and int(port) < 2**16):
        raise ContractError(f"address={address!r} is not usable. Pass the head node's host:port, or 'auto'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise ContractError(
            f"No Ray cluster answers at {address} ({error}). Run `ray start --head`, or leave the address out."
        ) from error
