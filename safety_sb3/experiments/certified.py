"""The files that belong to a model, and the filter that they describe."""

import os
from pathlib import Path

from safety_sb3.errors import ContractError
from safety_sb3.experiments.run import CHECKPOINTS, STATE, Run, load_model, model_file
from safety_sb3.loading import load
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import SafetyFilter, ValueFilter

CERTIFICATE = "certificate.json"


def run_of(path: Path) -> Run | None:
    """The run that is this folder, or that holds this model file."""
    if not (path.exists() or Path(f"{path}.zip").exists()):
        raise ContractError(f"There is no run folder or model at {path}.")
    home = path.parent.parent if path.parent.name == CHECKPOINTS else path.parent
    return Run(path) if path.is_dir() else Run(home) if (home / STATE).exists() else None


def beside(model: Path, name: str, is_in_run: bool) -> Path:
    """Where a file that belongs to a model goes: `name` for a run's model.zip, and else named after the model."""
    stem = model.name.removesuffix(".zip")
    return model.parent / (name if is_in_run and stem == "model" else f"{stem}.{name}")


def load_filter(
    path: str | os.PathLike[str], certificate: str | os.PathLike[str] | None = None, *, trusted: bool = False
) -> SafetyFilter:
    """The filter that `safety-sb3 certify --nominal` certified, with its threshold and settings.

    Args:
        path: A run folder or a model file.
        certificate: A certificate's file; by default the one that the command left beside the model.
        trusted: Allows a model with code in it to be opened with pickle, as in `load`.
    """
    run = run_of(path := Path(path).expanduser())
    file = model_file(run) if run is not None and path.is_dir() else path
    remedy = f"Make one with: safety-sb3 certify {path} --nominal DRIVER --filter barrier"
    if not (proof_file := Path(certificate or beside(file, CERTIFICATE, run is not None))).is_file():
        raise ContractError(f"There is no certificate at {proof_file}. {remedy}")
    model = load(file, trusted=trusted) if run is None else load_model(run, file, trusted)
    proof = Certificate.load(proof_file, model)
    if (kind := {"BarrierFilter": BarrierFilter, "ValueFilter": ValueFilter}.get(proof.filter or "")) is None:
        covered = f"a {proof.filter}, which needs your dynamics" if proof.filter else "no filter"
        raise ContractError(f"{proof_file} covers {covered}. {remedy}")
    return kind(model, certificate=proof)
