"""A model or a filter as one ONNX graph."""

import json
import os
from copy import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3._observations import from_parts, parts, storage_dtype
from safety_sb3._version import __version__
from safety_sb3.controller import Controller, as_controller, name_of, observed_space
from safety_sb3.errors import ContractError, require_counts, require_extra
from safety_sb3.files.atomic import write_atomically
from safety_sb3.questions import controls, known_values
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.decision import FilterState, readable
from safety_sb3.shield.exported import ExportedFilter
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.shield.probes import probes
from safety_sb3.shield.rollout import RolloutFilter
from safety_sb3.shield.tracing import free_batch, frozen_trial, session_for, tracing
from safety_sb3.stepping.actions import as_actions
from safety_sb3.stepping.memory import newest

_TOLERANCE = 1e-3
"""Of an output's range. The two runtimes round differently, by far less."""


class _Graph(nn.Module):
    """What is traced. Its arguments are the observation's parts, a filter's proposal and latch, and any state."""

    def __init__(self, model: Controller, shield: SafetyFilter | None) -> None:
        super().__init__()
        self.model, self.shield, self.space = model, shield, observed_space(model)
        self.keys = list(parts(self.space))
        self.inputs = [f"obs.{key}" if key else "obs" for key in self.keys]
        self.outputs = ["action", "value"]
        if shield is not None:
            self.inputs += ["action", "latched"] if shield.latch else ["action"]
            self.outputs = ["safe_action", "value", "intervened"]
        if model.traits.memory is not None:
            self.inputs.append("state")
            self.outputs.append("next_state")

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        model, n, memory = self.model, len(self.keys), self.model.traits.memory
        obs = from_parts(dict(zip(self.keys, tensors, strict=False)), self.space)
        state = tensors[-1] if memory is not None else None
        if self.shield is not None:
            latched = tensors[n + 1] if self.shield.latch else None
            decision, after = self.shield.step(FilterState(latched, state), obs, tensors[n])
            return decision.action, decision.value, decision.intervened, *[after.memory] * (memory is not None)
        obs = obs if memory is None else memory.window(obs, state)
        clean, rows = readable(model.observation_space, obs)
        actions, value = controls(model, clean), th.where(rows, known_values(model, clean), th.nan)
        return as_actions(model.action_space, actions), value, *([] if memory is None else [memory.after(obs, actions)])


def export_onnx(
    source: Any,
    path: str | os.PathLike[str],
    *,
    certificate: Certificate | None = None,
    batch_size: int | None = None,
    examples: str | os.PathLike[str] | None = None,
) -> None:
    """Write a model or a filter as a graph that onnxruntime runs alone, after checking it against torch.

    Normalisation, action scaling, the threshold and the fallback are inside. Every input and output has a batch
    dimension first, and is in the env's units: float32, but int64 for discrete spaces and uint8 for images, whose
    channels come first. The observation is the input `obs`, or for a Dict one input `obs.KEY` for each key.

    A model gives `action` and `value`. A filter also takes `action`, and gives `safe_action`, `value` (what the
    proposal was judged by) and `intervened`. A latching filter also takes `latched`: feed it the last step's
    `intervened`, and false when an episode begins. `value` is NaN for an input that is unusable, or far outside the
    training range. With `history`, the graph also takes `state` and gives `next_state`: feed it zeros when an episode
    begins, and then the last step's `next_state`.

    Args:
        source: A learner, a `Controller`, a `TwoStageController`, or any filter but a `RolloutFilter`.
        path: The file to write. Nothing is written if the check fails.
        certificate: Stored as JSON in the metadata, under `certificate`; by default the filter's own. It is refused
            for another model or other settings.
        batch_size: Fixes the batch dimension, as many embedded runtimes require. By default it is free.
        examples: An `.npz` file to write too, for checking another runtime. It holds the inputs of the check, under
            `in.NAME`, and torch's answers, under `out.NAME`. The last rows are the unusable ones.
    """
    require_extra("Export", "onnx", "onnx", "onnxscript", "onnxruntime")
    require_counts(batch_size=batch_size)
    graph, metadata = _prepare(source, certificate)
    inputs = _examples(graph)
    with tracing():
        expected = [output.numpy() for output in graph(*inputs)]
        program: Any = th.onnx.export(
            graph.eval(),
            tuple(one[th.arange(batch_size or 3) % len(one)] for one in inputs),
            input_names=graph.inputs,
            output_names=graph.outputs,
            dynamic_shapes=None if batch_size else free_batch(len(inputs)),
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    for item in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        # The exporter notes stack traces, with the paths of this machine.
        del item.metadata_props[:]
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    _compare(content := proto.SerializeToString(), graph, inputs, expected, batch_size)
    if examples is not None:
        names = [*(f"in.{name}" for name in graph.inputs), *(f"out.{name}" for name in graph.outputs)]
        with write_atomically(examples) as file:
            np.savez(file, allow_pickle=False, **dict(zip(names, [*inputs, *expected], strict=True)))
    with write_atomically(path) as file:
        file.write(content)


def _prepare(source: Any, certificate: Certificate | None) -> tuple[_Graph, dict[str, str]]:
    shield = copy(source) if isinstance(source, SafetyFilter) else None
    if isinstance(shield, RolloutFilter | ExportedFilter):
        raise ContractError(f"A {type(source).__name__} runs code that no graph can hold. Use a BarrierFilter.")
    model = as_controller(source if shield is None else shield.controller, "export_onnx", alone=True, observed=True)
    metadata = {"safety_sb3": __version__, "learner": name_of(model), "weights_sha256": model.fingerprint()}
    if shield is not None:
        shield.certificate = certificate = certificate or shield.certificate
        if shield.threshold is None and certificate is not None:
            shield.threshold = certificate.threshold
        shield.require_ready()
        metadata["threshold"] = json.dumps(shield.threshold)
        metadata["filter"] = json.dumps({"kind": shield.kind, "latch": shield.latch, **shield.settings()})
        shield = frozen_trial(shield)
    elif certificate is not None:
        certificate.check(model)
        if certificate.filter is not None:
            raise ContractError(
                "The certificate covers a filter, and not the model alone. Export that, or leave it out."
            )
    if certificate is not None:
        metadata["certificate"] = certificate.to_json()
    return _Graph(model.snapshot() if shield is None else shield.controller, shield), metadata


def _examples(graph: _Graph) -> list[th.Tensor]:
    obs, actions = probes(graph.model, unusable=graph.shield is not None)
    extras = [actions.to(storage_dtype(graph.model.action_space)), th.arange(len(actions)) % 4 == 3]
    if (memory := graph.model.traits.memory) is None:
        return [*parts(obs).values(), *extras][: len(graph.inputs)]
    state = th.cat([(th.arange(len(actions)) % 5 > 0)[:, None], memory.past(obs).nan_to_num(0, 0, 0)], 1)
    return [*[*parts(newest(memory.space, obs)).values(), *extras][: len(graph.inputs) - 1], state]


def _compare(
    content: bytes, graph: _Graph, examples: list[th.Tensor], expected: list[np.ndarray], batch_size: int | None
) -> None:
    session = session_for(content)
    space, value = graph.model.action_space, expected[1]
    slack = _TOLERANCE * np.abs(value[np.isfinite(value)]).max(initial=1e-30)
    # Rounding may decide a close call either way.
    is_clear = ~(np.abs(value - (np.inf if graph.shield is None else graph.shield.threshold)) <= slack)
    has_ties = isinstance(graph.shield, BarrierFilter) or not isinstance(space, spaces.Box)
    limits = [_TOLERANCE * (space.high - space.low) if isinstance(space, spaces.Box) else 0, slack]
    limits += [0] * (graph.shield is not None)
    if graph.model.traits.memory is not None:
        # Of a history, only the newest action is computed, and the rest is copied. A network's state is of size 1.
        limits.append(np.max(limits[0]) + 1e-6 if graph.model.traits.memory.length else _TOLERANCE)
    feed, n = {name: example.numpy() for name, example in zip(graph.inputs, examples, strict=True)}, len(value)
    for size, count in [(batch_size, n)] if batch_size else [(n, n), (1, 1)]:
        batches, rows = np.resize(np.arange(count), (-(-count // size), size)), slice(count)
        answers = [session.run(None, {name: one[batch] for name, one in feed.items()}) for batch in batches]
        outputs = [np.concatenate(output)[rows] for output in zip(*answers, strict=True)]
        for name, got, wanted, limit in zip(graph.outputs, outputs, expected, limits, strict=True):
            close = np.isclose(got.astype(float), wanted[rows].astype(float), rtol=0, atol=limit, equal_nan=True)
            differs = ~close.reshape(len(got), -1).all(1) & (is_clear[rows] | (name == "value"))
            # So may it a tie between discrete actions, or among those that a search tries.
            ties = len(value) // 50 if has_ties and name != "value" else 0
            if differs.sum() > ties:
                i = int(differs.argmax())
                raise ContractError(
                    f"The graph's {name} is {got[i]} where torch gives {wanted[i]}, so nothing was written. "
                    "Look for layers in the policy that are random, keep state, or branch on values."
                )
