"""A saved filter: a zip of JSON and arrays, in which the controller is a list of torch's operations."""

import hashlib
import io
import json
import math
import zipfile
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import AnyWidth, Obs, flat, from_parts, parts
from safety_sb3._version import __version__
from safety_sb3.controller import Controller, Learned, Traits, design_fingerprint, name_of, observed_space
from safety_sb3.errors import ContractError, one_line
from safety_sb3.files.atomic import File, write_atomically
from safety_sb3.files.codec import Codec
from safety_sb3.files.operations import Operations, recorded
from safety_sb3.networks.ranges import Range
from safety_sb3.questions import as_inputs, controls, disturbances, familiar, named_values, q_values, values
from safety_sb3.shield.probes import probes
from safety_sb3.shield.tracing import Function, free_batch, frozen_trial, present, tracing, whole_step
from safety_sb3.shield.vouching import is_built_in
from safety_sb3.stepping.memory import Memory, newest
from safety_sb3.stepping.recurrence import RecurrentMemory

MANIFEST, CERTIFICATE, REPORT = "filter.json", "certificate.json", "report.json"
PART, FUNCTION = "part{}.filter", "a function"
FORMAT_VERSION = 1
CODEC = Codec()


def _answers(model: Controller, obs: Obs, actions: th.Tensor) -> dict[str, th.Tensor]:
    """All that a filter, or a tool that is given one, may ask."""
    answers = {"control": controls(model, obs), "is_familiar": familiar(model, obs)}
    if isinstance(model, Learned):
        answers["estimates"] = model.estimates(as_inputs(model, obs))
    else:
        answers["estimates"] = named_values(model, obs) if model.margin_names else values(model, obs)[:, None]
    answers["value"] = values(model, obs)
    if model.has_q:
        answers["q"] = model.estimate_q(obs, actions) if isinstance(model, Learned) else q_values(model, obs, actions)
    if model.disturbance_space is not None:
        answers["disturbance"] = disturbances(model, obs)
    if isinstance(memory := model.traits.memory, RecurrentMemory):
        answers["next_state"] = memory.policy.next_state(obs)
    return answers


def _as_operations(function: Function, inputs: list[th.Tensor], what: str) -> Operations:
    """A function's operations, once they are seen to give what it does."""
    try:
        with tracing():
            operations = Operations(*recorded(function, [one[:3].clone() for one in inputs], free_batch(len(inputs))))
    except (ContractError, RuntimeError, TypeError) as error:
        raise ContractError(
            f"The {what} cannot be saved: {one_line(error):.200}. Write it with torch operations alone, and with "
            "torch.where in place of `if`. Or keep it in code, and save the certificate."
        ) from error
    for rows in (inputs, [one[:1] for one in inputs]):
        with th.no_grad():
            expected = function(*rows)
            pairs = zip(operations(rows, range(len(expected))), expected, strict=True)
        if not all(th.allclose(one.float(), other.float(), 1e-5, 0, equal_nan=True) for one, other in pairs):
            raise ContractError(
                f"The {what} is random or keeps state, so no file can hold it. Make it a pure function."
            )
    return operations


def write_filter(shield: Any, path: File) -> None:
    """`SafetyFilter.save`."""
    if "code_sha256" in shield.settings():
        raise ContractError("This filter stands for exported code, which is its saved form. Save its certificate.")
    original, frozen = shield.controller, frozen_trial(shield)
    model, memory, keys = frozen.controller, frozen.controller.traits.memory, list(parts(original.observation_space))
    obs, actions = probes(model, unusable=False)

    def ask(*tensors: th.Tensor) -> dict[str, th.Tensor]:
        return _answers(model, from_parts(dict(zip(keys, tensors, strict=False)), obs), tensors[-1])

    inputs = [*parts(obs).values(), flat(actions)]
    graphs = {
        "controller": _as_operations(Function(model, lambda *given: [*ask(*given).values()]), inputs, "controller")
    }
    if (not is_built_in(shield) or hasattr(shield, "recorded_step")) and not hasattr(shield, "foresee"):
        now = parts(obs if memory is None else newest(memory.space, obs)).values()
        state = present(frozen.initial_state(len(actions)))
        graphs["step"] = _as_operations(whole_step(frozen), [*now, flat(actions), *state], "rule")
    elif not is_built_in(shield):
        raise ContractError(
            "A subclass of RolloutFilter runs your dynamics, so it cannot be saved. Save its certificate."
        )
    entries: dict[str, str | bytes] = {}
    for name, graph in graphs.items():
        np.savez(content := io.BytesIO(), *map(th.Tensor.numpy, graph.buffers()), allow_pickle=False)
        entries |= {f"{name}.json": json.dumps(graph.data, allow_nan=False), f"{name}.npz": content.getvalue()}
    controller = _described(original) | {"answers": [*ask(*(one[:1] for one in inputs))]}
    _write(shield, path, entries, controller=controller, seals={name: seal(graph) for name, graph in graphs.items()})


def write_combination(shield: Any, members: list[Any], path: File) -> None:
    """Each part goes in as a saved filter of its own. A view that is a function is left out."""
    entries: dict[str, str | bytes] = {}
    for i, part in enumerate(members):
        write_filter(part, content := io.BytesIO())
        entries[PART.format(i)] = content.getvalue()
    views = [FUNCTION if callable(view) else view for view in shield.controller.given_views]
    space = None if isinstance(own := observed_space(shield.controller), AnyWidth) else own
    _write(shield, path, entries, views=CODEC.encode(views), space=CODEC.encode(space))


def _write(shield: Any, path: File, entries: dict[str, str | bytes], **described: Any) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "safety_sb3": __version__,
        "kind": shield.kind,
        "threshold": shield.threshold,
        "latch": shield.latch,
        "settings": CODEC.encode(shield.settings()),
    }
    texts = {MANIFEST: json.dumps(manifest | described, indent=1, allow_nan=False)}
    texts |= {name: one.to_json() for name, one in ((CERTIFICATE, shield.certificate), (REPORT, shield.report)) if one}
    with write_atomically(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (entries | texts).items():
            archive.writestr(name, content)


def _described(model: Controller) -> dict[str, Any]:
    traits, memory = model.traits, model.traits.memory
    spaces = observed_space(model), model.action_space, model.disturbance_space
    return {
        "spaces": CODEC.encode(spaces),
        "mode": model.mode.name,
        "margin_names": list(model.margin_names),
        "history": 0 if memory is None else memory.length,
        "recurrent_width": memory.size - 1 if isinstance(memory, RecurrentMemory) else 0,
        "traits": {"learner": name_of(model), "critic_only": list(traits.critic_only)}
        | {name: getattr(traits, name) for name in ("time_scale", "risk", "runs_on")},
        "range": CODEC.encode({key: both.numpy(force=True) for key, both in model.known_range().items()}),
        "is_plain": isinstance(model, Learned) and model.is_plain(),
        "weights_sha256": model.fingerprint(),
        "design_sha256": design_fingerprint(model),
    }


def seal(graph: Operations) -> str:
    """The SHA-256 of the operations and their tensors."""
    digest = hashlib.sha256(json.dumps(graph.data).encode())
    for tensor in graph.buffers():
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode() + tensor.numpy(force=True).tobytes())
    return digest.hexdigest()


class StoredController(Learned):
    """The controller in a saved filter. While its operations are as saved, it has the fingerprint of the original."""

    def __init__(self, described: dict[str, Any], operations: Operations, saved_seal: str) -> None:
        space, control, disturbance = CODEC.decode(described["spaces"])
        memory: Any = Memory(space, control, described["history"]) if described["history"] else None
        if described["recurrent_width"]:
            (memory := RecurrentMemory(space, described["recurrent_width"])).policy = self
        super().__init__(space if memory is None else memory.window_space, control, described["mode"], disturbance)
        self.operations, self._described, self._seal, self.training = operations, described, saved_seal, False
        self.margin_names, traits = tuple(described["margin_names"]), described["traits"]
        self.traits = Traits(**traits | {"memory": memory, "critic_only": tuple(traits["critic_only"])})

    def _ask(self, name: str, obs: Obs, control: th.Tensor | None = None) -> th.Tensor:
        rows = [parts(obs)[key] for key in parts(self.observation_space)]
        if control is None:
            control = rows[0].new_zeros(rows[0].shape[0], math.prod(self.action_space.shape), dtype=th.float32)
        return self.operations([*rows, control], [self._described["answers"].index(name)])[0]

    def control(self, obs: Obs) -> th.Tensor:
        return self._ask("control", obs)

    def disturbance(self, obs: Obs) -> th.Tensor:
        return self._ask("disturbance", obs)

    def estimates(self, obs: Obs) -> th.Tensor:
        return self._ask("estimates", obs)

    def value(self, obs: Obs) -> th.Tensor:
        return self.where_known(obs, self._ask("value", obs))

    def estimate_q(self, obs: Obs, control: th.Tensor) -> th.Tensor:
        return self._ask("q", obs, control) if self.has_q else super().estimate_q(obs, control)

    def is_familiar(self, obs: Obs) -> th.Tensor:
        return self._ask("is_familiar", obs)

    def next_state(self, window: Obs) -> th.Tensor:
        """That of a recurrent policy."""
        return self._ask("next_state", window)

    @property
    def has_q(self) -> bool:
        return "q" in self._described["answers"]

    def known_range(self) -> Range:
        return {
            key: th.tensor(both, device=self.device) for key, both in CODEC.decode(self._described["range"]).items()
        }

    def weights(self) -> tuple[dict[str, th.Tensor], list[str]]:
        return {}, [self.fingerprint()]

    def design(self) -> list[Any]:
        return [self.design_fingerprint()]

    def fingerprint(self) -> str:
        return self._described["weights_sha256"] if (found := seal(self.operations)) == self._seal else found

    def design_fingerprint(self) -> str:
        return self._described["design_sha256"]

    def is_plain(self) -> bool:
        return self._described["is_plain"]
