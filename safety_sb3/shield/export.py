"""A model or a filter as one ONNX graph."""

import json
import os
from copy import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3._observations import flat, from_parts, parts, storage_dtype
from safety_sb3._parameters import masked, parameters_of, split
from safety_sb3._version import __version__
from safety_sb3.controller import Controller, as_controller, name_of, observed_space
from safety_sb3.errors import ContractError, one_line, require_counts, require_extra
from safety_sb3.files.atomic import write_atomically
from safety_sb3.questions import controls, known_values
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
_STATE = "latched", "state", "last_action", "n_blind"
"""The graph's names for the fields of a `FilterState`."""


def _only_where(sees: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Elsewhere a number that is no action, since any action might be taken for a safe one."""
    return th.where(
        sees.reshape(-1, *[1] * (actions.ndim - 1)), actions, th.nan if actions.is_floating_point() else -(2**31)
    )


class _Graph(nn.Module):
    """What is traced. Its arguments are the observation's parts, a filter's proposal, and what is carried along."""

    def __init__(self, model: Controller, shield: SafetyFilter | None, hold: bool) -> None:
        super().__init__()
        self.model, self.shield, self.space = model, shield, observed_space(model)
        self.observed = {key: f"obs.{key}" if key else "obs" for key in parts(self.space)}
        self.carried = ["last_action", "n_blind"] * hold + ["state"] * (model.traits.memory is not None)
        own = [] if shield is None else ["action", "latched"] if shield.latch else ["action"]
        self.set_by_name = [f"parameter.{name}" for name in parameters_of(self.space)]
        self.inputs = [*self.observed.values(), *self.set_by_name, *own, *self.carried]
        self.outputs = ["action", "value"] if shield is None else ["safe_action", "value", "intervened"]
        self.outputs += [f"next_{name}" for name in self.carried]

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        model, memory, given = self.model, self.model.traits.memory, dict(zip(self.inputs, tensors, strict=True))
        obs = from_parts({key: given[name] for key, name in self.observed.items()}, self.space)
        if self.set_by_name:
            obs = th.cat([obs, *(given[name][:, None] for name in self.set_by_name)], 1)
        if self.shield is not None:
            decision, after = self.shield.step(FilterState(*map(given.get, _STATE)), obs, given["action"])
            carried = [after[_STATE.index(name)] for name in self.carried]
            can_act = "last_action" in given or self.shield.emergency_action is not None
            action = decision.action if can_act else _only_where(after.n_blind == 0, decision.action)
            return action, decision.value, decision.intervened, *carried
        obs = masked(self.space, obs)
        obs = obs if memory is None else memory.window(obs, given.get("state"))
        clean, rows = readable(model.observation_space, obs)
        actions, value = controls(model, clean), th.where(rows, known_values(model, clean), th.nan)
        carried = [] if memory is None else [memory.after(obs, actions)]
        return _only_where(rows, as_actions(model.action_space, actions)), value, *carried


def export_onnx(
    source: Any,
    path: str | os.PathLike[str],
    *,
    certificate: Certificate | None = None,
    hold: bool = False,
    batch_size: int | None = None,
    examples: str | os.PathLike[str] | None = None,
) -> None:
    """Write a model or a filter as a graph that onnxruntime runs alone, after checking it against torch.

    Normalisation, action scaling, the threshold and the fallback are inside. Every input and output has a batch
    dimension first, and is in the env's units: float32, but int64 for discrete spaces and uint8 for images, whose
    channels come first. The observation is the input `obs`, or for a Dict one input `obs.KEY` for each key.
    Each parameter is an input `parameter.NAME`. A value outside its range counts as an observation that is not finite.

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
        hold: Whether a filter holds its last action while the observation is not finite, as it does in Python. It then
            also takes `last_action` and `n_blind`, from `initial_state` as an episode begins, and gives
            `next_last_action` and `next_n_blind`, which is above 0 on such a row. Otherwise that row gets the
            `emergency_action` at once. Without one it gets no action, as from a model: NaN, or -2**31 if the space is
            discrete.
        batch_size: Fixes the batch dimension, as many embedded runtimes require. By default it is free.
        examples: An `.npz` file to write too, for checking another runtime. It holds the inputs of the check, under
            `in.NAME`, and torch's answers, under `out.NAME`. The last rows are the unusable ones.
    """
    require_extra("Export", "onnx", "onnx", "onnxscript", "onnxruntime")
    require_counts(batch_size=batch_size)
    graph, metadata = _prepare(source, certificate, hold)
    inputs = _examples(graph)
    try:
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
    except (AttributeError, RuntimeError, TypeError) as error:
        raise ContractError(
            f"This {type(source).__name__} cannot be exported: {one_line(error.__cause__ or error):.200}. Write its "
            "rule and its networks with torch operations alone, and with torch.where in place of `if`."
        ) from error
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


def _prepare(source: Any, certificate: Certificate | None, hold: bool) -> tuple[_Graph, dict[str, str]]:
    shield = copy(source) if isinstance(source, SafetyFilter) else None
    if isinstance(shield, RolloutFilter | ExportedFilter):
        raise ContractError(f"A {type(source).__name__} runs code that no graph can hold. Use a BarrierFilter.")
    model = as_controller(source if shield is None else shield.controller, "export_onnx", alone=True, observed=True)
    if getattr(model, "functions", None):
        raise ContractError("A view that is a function runs code that no graph can hold. Give combine indices.")
    metadata = {"safety_sb3": __version__, "learner": name_of(model), "weights_sha256": model.fingerprint()}
    if parameters := parameters_of(observed_space(model)):
        metadata["parameters"] = json.dumps(parameters)
    if shield is not None:
        shield.certificate = certificate = certificate or shield.certificate
        if shield.threshold is None and certificate is not None:
            shield.threshold = certificate.threshold
        shield.require_ready()
        metadata["threshold"] = json.dumps(shield.threshold)
        metadata["filter"] = json.dumps({"kind": shield.kind, "latch": shield.latch, **shield.settings()})
        shield = frozen_trial(shield)
    elif hold:
        raise ContractError("hold=True is for a filter. Export one, such as BarrierFilter(model, ...).")
    elif certificate is not None:
        certificate.check(model)
        if certificate.filter is not None:
            raise ContractError(
                "The certificate covers a filter, and not the model alone. Export that, or leave it out."
            )
    if certificate is not None:
        metadata["certificate"] = certificate.to_json()
    return _Graph(model.snapshot() if shield is None else shield.controller, shield, hold), metadata


def _examples(graph: _Graph) -> list[th.Tensor]:
    obs, actions = probes(graph.model, unusable=graph.shield is not None)
    rows, memory = th.arange(len(actions)), graph.model.traits.memory
    given = {"action": actions.to(storage_dtype(graph.model.action_space)), "latched": rows % 4 == 3}
    if graph.shield is not None:
        # Of two blind rows in turn, one is still held and one no longer.
        given["n_blind"] = (graph.shield.hold_steps - rows % 2).clamp(min=0)
        given["last_action"] = flat(actions)[rows // 2]
    if memory is not None:
        given["state"] = th.cat([(rows % 5 > 0)[:, None], memory.past(obs).nan_to_num(0, 0, 0)], 1)
        obs = newest(memory.space, obs)
    obs, drawn = split(graph.space, obs)
    for name, (low, high) in parameters_of(graph.space).items():
        # Nearly all within the range, so that the rule is tested too.
        given[f"parameter.{name}"] = th.where(rows == len(rows) - 6, 2 * abs(high) + 1, drawn[name].clamp(low, high))
    given |= {name: parts(obs)[key] for key, name in graph.observed.items()}
    return [given[name] for name in graph.inputs]


def _compare(
    content: bytes, graph: _Graph, examples: list[th.Tensor], expected: list[np.ndarray], batch_size: int | None
) -> None:
    session = session_for(content)
    space, value = graph.model.action_space, expected[1]
    slack = _TOLERANCE * np.abs(value[np.isfinite(value)]).max(initial=1e-30)
    # Rounding may decide a close call either way.
    is_clear = ~(np.abs(value - (np.inf if graph.shield is None else graph.shield.threshold)) <= slack)
    has_ties = (graph.shield is not None and graph.shield.kind != "ValueFilter") or not isinstance(space, spaces.Box)
    span = _TOLERANCE * (space.high - space.low) if isinstance(space, spaces.Box) else np.zeros(1)
    limits = {graph.outputs[0]: span, "value": slack, "next_last_action": span.ravel()}
    if (memory := graph.model.traits.memory) is not None:
        # Of a history, only the newest action is computed, and the rest is copied. A network's state is of size 1.
        limits["next_state"] = span.max() + 1e-6 if memory.length else _TOLERANCE
    feed, n = {name: example.numpy() for name, example in zip(graph.inputs, examples, strict=True)}, len(value)
    for size, count in [(batch_size, n)] if batch_size else [(n, n), (1, 1)]:
        batches, rows = np.resize(np.arange(count), (-(-count // size), size)), slice(count)
        answers = [session.run(None, {name: one[batch] for name, one in feed.items()}) for batch in batches]
        outputs = [np.concatenate(output)[rows] for output in zip(*answers, strict=True)]
        for name, got, wanted in zip(graph.outputs, outputs, expected, strict=True):
            close = np.isclose(got.astype(float), wanted[rows].astype(float), 0, limits.get(name, 0), equal_nan=True)
            differs = ~close.reshape(len(got), -1).all(1) & (is_clear[rows] | (name == "value"))
            # So may it a tie between discrete actions, or among those that a search tries.
            ties = len(value) // 50 if has_ties and name not in ("value", "next_n_blind") else 0
            if differs.sum() > ties:
                i = int(differs.argmax())
                raise ContractError(
                    f"The graph's {name} is {got[i]} where torch gives {wanted[i]}, so nothing was written. "
                    "Look for layers in the policy that are random, keep state, or branch on values."
                )
