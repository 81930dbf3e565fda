"""The files that belong to a model, and the filter that they describe."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safety_sb3.errors import ContractError
from safety_sb3.experiments.stopping import resume_command
from safety_sb3.loading import load
from safety_sb3.shield.barrier import BarrierFilter
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import SafetyFilter, ValueFilter
from safety_sb3.shield.opening import is_saved_filter, read_filter

if TYPE_CHECKING:
    from safety_sb3.experiments.run import Run

CERTIFICATE = "certificate.json"
PROTECTION, FILTER = "protect.yaml", "shield.filter"
"""In the folder of `safety-sb3 protect`, its recipe and its result."""


def run_of(path: Path) -> "Run | None":
    """The run that is this folder, or that holds this model file."""
    # Only here, since runs import the learners, which a saved filter does without.
    from safety_sb3.experiments.run import CHECKPOINTS, STATE, Run

    if not (path.exists() or Path(f"{path}.zip").exists()):
        raise ContractError(f"There is no run folder or model at {path}.")
    home = path.parent.parent if path.parent.name == CHECKPOINTS else path.parent
    return Run(path) if path.is_dir() else Run(home) if (home / STATE).exists() else None


def beside(model: Path, name: str, is_in_run: bool) -> Path:
    """Where a file that belongs to a model goes: `name` for a run's model.zip, and else named after the model."""
    stem = model.name.removesuffix(".zip")
    return model.parent / (name if is_in_run and stem == "model" else f"{stem}.{name}")


def saved_filter_at(path: Path) -> Path | None:
    """The file, if this is a saved filter or the folder of `safety-sb3 protect`."""
    if not (path / PROTECTION).exists():
        return path if is_saved_filter(path) else None
    if not (path / FILTER).exists():
        raise ContractError(f"{path} has no certified filter yet. Go on with: {resume_command(path)}")
    return path / FILTER


def load_filter(
    path: str | os.PathLike[str],
    certificate: str | os.PathLike[str] | None = None,
    *,
    trusted: bool = False,
    **code: Any,
) -> SafetyFilter:
    """A filter that `save` wrote, or that `safety-sb3 certify --nominal` certified, with its threshold and settings.

    A saved filter needs no env, no learner and no pickle.

    Args:
        path: A saved filter, the folder of `safety-sb3 protect`, a run folder or a model file.
        certificate: A certificate's file; by default the one in a saved filter, or that the command left.
        trusted: Allows a model with code in it to be opened with pickle, as in `load`.
        code: For a saved `RolloutFilter`, its `dynamics`, any `driver`, and its `adversary` unless that is a name.
            For a combination, `views`: a list of those of its views that are functions.
    """
    if (saved := saved_filter_at(path := Path(path).expanduser())) is not None:
        return read_filter(saved, None if certificate is None else Certificate.load(certificate), **code)
    from safety_sb3.experiments.run import load_model, model_file

    run = run_of(path)
    file = model_file(run) if run is not None and path.is_dir() else path
    remedy = f"Make one with: safety-sb3 certify {path} --nominal DRIVER --filter barrier"
    if path.suffix == ".filter":
        raise ContractError(f"{path} is damaged, cut off or no saved filter. Use another copy.")
    if code:
        raise ContractError(f"{path} is not a saved filter, and only one of those takes {', '.join(code)}.")
    if not (proof_file := Path(certificate or beside(file, CERTIFICATE, run is not None))).is_file():
        raise ContractError(f"There is no certificate at {proof_file}. {remedy}")
    model = load(file, trusted=trusted) if run is None else load_model(run, file, trusted)
    proof = Certificate.load(proof_file, model)
    if (kind := {"BarrierFilter": BarrierFilter, "ValueFilter": ValueFilter}.get(proof.filter or "")) is None:
        covered = f"a {proof.filter}, which needs your dynamics" if proof.filter else "no filter"
        raise ContractError(f"{proof_file} covers {covered}. {remedy}")
    return kind(model, certificate=proof)
