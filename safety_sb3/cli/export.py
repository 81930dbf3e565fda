"""`safety-sb3 export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import safety_sb3 as s3
from safety_sb3.cli import options

_UNCERTIFIED = "no certificate. To export it all the same, pass a --threshold of your own"


def export(
    target: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, a model file or a saved filter.")],
    out: options.Beside = None,
    certificate: Annotated[
        Path | None, typer.Option(help="By default the one that certify left beside the model.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="A threshold of your own, without a certificate.")] = None,
    kind: options.FilterKind = None,
    kappa: options.Kappa = None,
    policy: Annotated[
        bool, typer.Option("--policy", help="Export the controller and its value, not a filter.")
    ] = False,
    hold: Annotated[bool, typer.Option("--hold", help="The graph holds its last action on a bad frame.")] = False,
    best: options.Best = False,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Write the certified filter as an ONNX graph. With --policy, or if the model cannot filter, the controller."""
    from safety_sb3.cli import subject
    from safety_sb3.experiments.certified import saved_filter_at

    if threshold is not None and (certificate or policy):
        raise s3.ContractError(
            "--threshold is for a filter without a certificate. Leave --certificate and --policy out."
        )
    if (saved := saved_filter_at(target)) is not None:
        if kind or kappa is not None or policy or best:
            raise s3.ContractError("A saved filter has its settings. Leave --filter, --kappa, --policy and --best out.")
        own = s3.load_filter(saved, certificate)
        if own.is_certified == (threshold is not None):
            remedy = "a certified threshold. Leave --threshold out" if own.is_certified else _UNCERTIFIED
            raise s3.ContractError(f"{saved} has {remedy}.")
        if threshold is not None:
            own.threshold = threshold
        return _write(own, own.certificate, own.is_certified, out or Path(f"{saved}.onnx"), hold, as_json)
    chosen = subject.Subject(target, best=best, trusted=trusted)
    model, proof = chosen.model, chosen.certificate(certificate, or_usual=threshold is None)
    makes_filter = model.learning_mode.is_margin and not isinstance(model, s3.TwoStageController)
    if makes_filter and not policy and threshold is None and (proof is None or proof.filter is None):
        raise s3.ContractError(
            f"No certificate covers a filter on this model. Make one with: safety-sb3 certify {target} --nominal "
            "DRIVER. Or pass --threshold for a level of your own, or --policy for the controller alone."
        )
    shield = (
        subject.shield(model, kind, kappa, threshold, certificate=proof)
        if threshold is not None or (makes_filter and not policy)
        else None
    )
    path = out or chosen.beside("policy.onnx" if shield is None else "filter.onnx")
    is_certified = proof is not None and (shield is None) == (proof.nominal is None)
    return _write(shield or model, proof, is_certified, path, hold, as_json)


def _write(source: Any, proof: Any, is_certified: bool, path: Path, hold: bool, as_json: bool) -> None:
    shield = source if isinstance(source, s3.SafetyFilter) else None
    options.require_replaceable(path, ".onnx")
    s3.export_onnx(source, path, certificate=proof if is_certified else None, hold=hold)
    what = "the controller" if shield is None else f"a {shield.kind} at the threshold {shield.threshold:.4g}"
    data = {
        "file": path,
        "is_filter": shield is not None,
        "threshold": shield and shield.threshold,
        "certified": is_certified,
    }
    claim = f"It is certified for this, and nothing else:\n{proof}" if is_certified else "It is not certified."
    options.show(f"Wrote {path}: {what}. {claim}", data | {"certificate": proof}, as_json)
