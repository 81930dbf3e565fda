"""A certificate's rounds on Ray."""

import io
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch as th
from ray import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from safety_sb3 import cluster
from safety_sb3.errors import ContractError, one_line
from safety_sb3.networks.copies import without_training
from safety_sb3.verify.rounds import Outcome, Rounds, Setup

Job = tuple[int, int, float]
"""The arguments of `Rounds.play`."""

_OPEN: dict[str, tuple[ExitStack, Rounds]] = {}
"""In a worker, the setup that it last played, so that the env is built once."""


class _Pickler(cloudpickle.CloudPickler):
    """Leaves a model's buffers, log files and training env behind."""

    def __init__(self, file: io.BytesIO, env: Any) -> None:
        super().__init__(file)
        self._wrappers = []
        while env is not None:
            self._wrappers.append(env)
            env = getattr(env, "__dict__", {}).get("venv")

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, BaseAlgorithm):
            state = vars(without_training(thing))
        elif isinstance(thing, VecNormalize) and any(thing is one for one in self._wrappers):
            # SB3 would pickle it without the env that it wraps.
            state = vars(thing)
        else:
            return super().reducer_override(thing)
        return object.__new__, (type(thing),), state, None, None, _restore


def _restore(thing: Any, state: dict[str, Any]) -> None:
    vars(thing).update(state)


def _packed(setup: Setup) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), setup.env).dump(setup)
    except (TypeError, RuntimeError, ValueError, cloudpickle.pickle.PicklingError) as error:
        raise ContractError(
            f"The env, the driver or the model cannot be sent to a worker ({one_line(error)}). Pass the env's id, or a "
            "function without arguments that builds it."
        ) from error
    return file.getvalue()


def _in_worker(name: str, parcel: list[Any], job: Job) -> Outcome:
    if name not in _OPEN:
        while _OPEN:
            _OPEN.popitem()[1][0].close()
        th.set_num_threads(1)
        content, plugins = ray.get(parcel[0])
        cluster.adopt_plugins(plugins)
        stack = ExitStack()
        _OPEN[name] = stack, stack.enter_context(cloudpickle.loads(content).opened())
    return _OPEN[name][1].play(*job)


@contextmanager
def on_ray(
    setup: Setup, workers: int | None, address: str | None, devices: list[th.device]
) -> Iterator[Callable[[Iterable[Job]], Iterator[Outcome]]]:
    """What plays jobs on the workers, and yields their outcomes in order. Ray repeats those of a node that dies."""
    content, name = _packed(setup), uuid.uuid4().hex
    with cluster.connected(address, workers):
        parcel = [ray.put((content, cluster.own_plugins()))]
        # A local Ray has just as many CPUs as workers, so there a queue keeps each of them busy.
        cpus = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        window = workers if workers is not None and workers < cpus else 3 * cpus
        gpus = [device for device in devices if device.type == "cuda"]
        share = cluster.gpu_share(min(window, cpus)) if gpus and all(map(cluster.is_any_gpu, gpus)) else 0
        # With a GPU, Ray would by default start a process for each job.
        task = ray.remote(max_retries=8, num_gpus=share, max_calls=0)(_in_worker)

        def play(jobs: Iterable[Job]) -> Iterator[Outcome]:
            running: deque[Any] = deque()
            for job in jobs:
                if len(running) >= window:
                    yield ray.get(running.popleft())
                running.append(task.remote(name, parcel, job))
            yield from map(ray.get, running)

        yield play
