"""From a saved filter back to a filter."""

import io
import json
import os
import zipfile
from typing import Any

import numpy as np
import torch as th

from safety_sb3._observations import Obs, parts, storage_dtype
from safety_sb3._torch import outside_inference_mode
from safety_sb3.controller import observed_space
from safety_sb3.errors import ContractError
from safety_sb3.files import limits
from safety_sb3.files.archive import damage_reported
from safety_sb3.files.operations import Operations
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.combination import Combination
from safety_sb3.shield.decision import Case, Decision, FilterState
from safety_sb3.shield.filter import SafetyFilter, ValueFilter
from safety_sb3.shield.filter_file import (
    CERTIFICATE,
    CODEC,
    FORMAT_VERSION,
    MANIFEST,
    PART,
    REPORT,
    StoredController,
    seal,
)
from safety_sb3.shield.parts import CombinedController
from safety_sb3.shield.report import ProtectionReport
from safety_sb3.shield.rollout import RolloutFilter
from safety_sb3.shield.tracing import present, unpacked
from safety_sb3.shield.vouching import CODE

_KINDS = {cls.__name__: cls for cls in (ValueFilter, BarrierFilter, RolloutFilter)}


def is_saved_filter(path: str | os.PathLike[str]) -> bool:
    """Whether `SafetyFilter.save` wrote this file."""
    if not (os.path.isfile(path) and zipfile.is_zipfile(path)):
        return False
    with damage_reported(path, "saved filter"), zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()


@outside_inference_mode()
def read_filter(path: Any, certificate: Certificate | None, **code: Any) -> SafetyFilter:
    """The filter in a file, with its own certificate or this one. `code` has the functions that it could not hold."""
    with damage_reported(path, "saved filter"), zipfile.ZipFile(path) as archive:
        _require_small(archive)
        manifest = limits.parsed_manifest(archive.read(MANIFEST))
        if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ContractError(
                f"{path} is in filter format {manifest['format_version']!r}, and this version reads up to format "
                f"{FORMAT_VERSION}. Upgrade safety_sb3."
            )
        limits.check_arrays(manifest)
        if certificate is None and CERTIFICATE in archive.namelist():
            certificate = Certificate.from_json(archive.read(CERTIFICATE), path)
        report = ProtectionReport.from_json(archive.read(REPORT)) if REPORT in archive.namelist() else None
        kind, settings = manifest["kind"], CODEC.decode(manifest["settings"])
        common = {"threshold": manifest["threshold"], "latch": manifest["latch"], "certificate": certificate}
        if "views" in manifest:
            return Combination(_combined(archive, manifest, path, code), **common, **settings)
        graphs = {name: _operations(archive, name, digest) for name, digest in manifest["seals"].items()}
        model = StoredController(manifest["controller"], graphs["controller"], manifest["seals"]["controller"])
        cls = None if "step" in graphs else _KINDS[kind]
    if cls is RolloutFilter:
        named = {"adversary": settings["adversary"]} if settings["adversary"] in ("learned", "none", "random") else {}
        if missing := [name for name in CODE if settings[name] is not None and name not in named | code]:
            raise ContractError(f"{path} holds a filter that runs your code. Pass the same {' and '.join(missing)}=.")
        settings |= named | code
    elif code:
        raise ContractError(f"{path} holds a {kind}, which takes no {' or '.join(code)}. Leave that out.")
    shield = (
        _Recorded(model, graphs["step"], kind, settings, **common) if cls is None else cls(model, **common, **settings)
    )
    shield.report = report
    return shield


def _combined(archive: zipfile.ZipFile, manifest: Any, path: Any, code: dict[str, Any]) -> CombinedController:
    views, given = CODEC.decode(manifest["views"]), code.get("views", [])
    places = [i for i, view in enumerate(views) if isinstance(view, str)]
    is_complete = isinstance(given, list | tuple) and len(given) == len(places) and all(map(callable, given))
    if code.keys() - {"views"} or not is_complete:
        raise ContractError(
            f"{path} holds a combination, in which {len(places)} of the views are functions. Pass a list of the same "
            "ones, in their order, as views=, and no other code."
        )
    views = [given[places.index(i)] if i in places else view for i, view in enumerate(views)]
    members = [read_filter(io.BytesIO(archive.read(PART.format(i))), None) for i in range(len(views))]
    models, thresholds = [one.controller for one in members], [one.threshold for one in members]
    return CombinedController(models, views, thresholds, CODEC.decode(manifest["space"]))


def _require_small(archive: zipfile.ZipFile) -> None:
    limits.require_within("its unpacked bytes", sum(one.file_size for one in archive.infolist()), limits.MAX_BYTES)


def _operations(archive: zipfile.ZipFile, name: str, digest: str) -> Operations:
    with np.load(io.BytesIO(archive.read(f"{name}.npz")), allow_pickle=False) as arrays:
        _require_small(arrays.zip)
        tensors = [th.from_numpy(arrays[f"arr_{i}"]) for i in range(len(arrays))]
    if seal(operations := Operations(json.loads(archive.read(f"{name}.json")), tensors)) != digest:
        raise ValueError(f"its {name} is not the one that was saved")
    return operations


class _Recorded(SafetyFilter):
    """A rule of the user's, as the operations that its step took."""

    def __init__(self, model: Any, step: Operations, kind: str, settings: dict[str, Any], **common: Any) -> None:
        own = {name: settings.get(name) for name in ("release", "emergency_action", "hold_steps")}
        super().__init__(model, **common, **own)
        if self.release != own["release"]:
            raise ContractError(
                f"The certificate is for release={self.release}, and the saved rule has none. Certify it."
            )
        self._operations, self._kind, self._settings = step, kind, settings
        self._recorded_for = self.threshold, self.latch, super().settings()

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def recorded_step(self) -> Operations:
        return self._operations

    def settings(self) -> dict[str, Any]:
        return self._settings | super().settings()

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        raise ContractError("The rule is inside the recorded step. Call the filter, or its step.")

    def _advance(self, state: FilterState, obs: Obs, proposals: th.Tensor) -> tuple[Decision, FilterState]:
        if (self.threshold, self.latch, super().settings()) != self._recorded_for:
            raise ContractError("The settings of a saved rule are part of it. Build and save a new filter.")
        first, space = self.initial_state(1), observed_space(self.controller)
        pairs = zip(first, state, strict=True)
        rows = [
            one.expand(proposals.shape[0], *one.shape[1:]) if held is None and one is not None else held
            for one, held in pairs
        ]
        seen = [parts(obs)[key].to(storage_dtype(own)) for key, own in parts(space).items()]
        inputs = [*seen, proposals, *present(FilterState(*rows))]
        return unpacked(first, self._operations(inputs, range(len(self._operations.data["outputs"]))))
