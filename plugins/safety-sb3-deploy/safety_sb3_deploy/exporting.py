"""`export_c`."""

import json
import math
import os
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import safety_sb3 as s3
from safety_sb3_deploy import compiler, graphs
from safety_sb3_deploy.loading import DESCRIPTION, FORMAT_VERSION, load_c
from safety_sb3_deploy.operators import translate
from safety_sb3_deploy.program import BLOCKS, Constants, Program
from safety_sb3_deploy.text import render

_INHERITED = "epsilon", "confidence", "horizon", "early_end"
_C_HEADERS = "assert complex ctype endian errno features fenv float inttypes limits locale math setjmp signal stdarg "
_C_HEADERS += "stdbool stddef stdint stdio stdlib string tgmath time wchar wctype"
_TAKEN = {*_C_HEADERS.split(), "self_test", "all", "clean", "help", "install", "m", "test"}
"""A header or a CMake target of such a name would hide another."""


def export_c(
    shield: s3.SafetyFilter,
    folder: str | os.PathLike[str],
    *,
    prefix: str = "shield",
    certificate: s3.Certificate | None = None,
    env: Any = None,
    nominal: Any = None,
    **options: Any,
) -> s3.Certificate | None:
    """Write a filter as C99: `shield.c`, `shield.h`, `self_test.c`, `CMakeLists.txt` and `filter.json`.

    The C is translated from the graph that `export_onnx` writes. If this machine has a C compiler, the self-test must
    pass before anything is written. With `env` and `nominal`, so must a certification of the compiled code.

    Args:
        shield: Any filter but a `RolloutFilter`, on multilayer perceptrons. The header states its certificate.
        folder: Where to write. An earlier export of this prefix is replaced, and no other file.
        prefix: Takes the place of `shield` in the names of the files, functions and macros.
        certificate: One that `certify` made for this very code, through `load_c`. The header then states that one.
        env: An env to certify the compiled code on, as in `certify`. The header then states that certificate.
        nominal: The controller that drives behind it there.
        options: Further keywords of `certify`. By default `epsilon`, `confidence`, `horizon` and `early_end` are those
            of the filter's certificate, and the same starts are covered. The `seed` that chose its threshold is raised
            by one, since a proof needs fresh episodes.

    Returns:
        The certificate of the code itself, if it has one.
    """
    if not isinstance(shield, s3.SafetyFilter):
        raise s3.ContractError(f"A {type(shield).__name__} is no filter. Pass one, such as BarrierFilter(model).")
    if env is None and (unused := [*options, *["nominal"] * (nominal is not None)]):
        raise s3.ContractError(f"{unused[0]}= could only be for certifying the code. Pass env= too, or leave it out.")
    if env is not None and certificate is not None:
        raise s3.ContractError("With env=, export_c makes the code's certificate itself. Leave certificate= out.")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", str(prefix)) or prefix.lower() in _TAKEN:
        raise s3.ContractError(
            f"prefix={prefix!r} is not usable in C. Pass up to 40 letters, digits and underscores, such as 'left_arm', "
            "and not the name of a standard header or a CMake target."
        )
    folder, mark = Path(folder), f"Written by safety-sb3-deploy, with the prefix {prefix}."
    for name in (f"{prefix}.c", f"{prefix}.h", "self_test.c", "CMakeLists.txt", DESCRIPTION):
        if (folder / name).exists() and mark.encode() not in (folder / name).read_bytes():
            raise s3.ContractError(f"{folder / name} is not from an export with this prefix. Choose another folder.")
    with tempfile.TemporaryDirectory() as temporary:
        fields = _fields(shield, scratch := Path(temporary), {"prefix": prefix, "PREFIX": prefix.upper(), "mark": mark})
        _write(_files(shield, certificate, fields), scratch)
        _require_passing(scratch, prefix)
        if env is not None:
            certificate = s3.certify(load_c(scratch, shield), env, nominal=nominal, **_inherited(shield, options))
    folder.mkdir(parents=True, exist_ok=True)
    _write(_files(shield, certificate, fields), folder)
    return certificate


def _inherited(shield: s3.SafetyFilter, options: dict[str, Any]) -> dict[str, Any]:
    if (proof := shield.certificate) is None:
        return options
    if proof.seed is not None and options.get("seed") == proof.seed:
        options = options | {"seed": proof.seed + 1}
    return {name: getattr(proof, name) for name in _INHERITED} | options


def _write(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        with s3.write_atomically(folder / name) as file:
            file.write(text.encode())


def _fields(shield: s3.SafetyFilter, scratch: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """All that the templates need, but for what a certificate says."""
    step, start = graphs.Graph(shield, scratch), graphs.Graph(shield.controller, scratch)
    if any(one.type.tensor_type.elem_type == onnx.TensorProto.UINT8 for one in step.model.graph.input):
        raise s3.ContractError("export_c takes observations of floats and categories, not images. Use export_onnx.")
    fields = fields | _functions(step, start) | {name: step.metadata[name] for name in ("weights_sha256", "learner")}
    fields |= {"threshold": shield.threshold, "filter": json.loads(step.metadata["filter"]), "kind": shield.kind}
    fields |= {"margin_names": shield.controller.margin_names, "observed": step.observed}
    fields |= {"parameters": shield.parameters, "declared": "".join(f", float p_{name}" for name in shield.parameters)}
    fields |= {"first_action": (first := shield.initial_state().last_action[0].tolist()), "n_actions": len(first)}
    fields["cases"], fields["tolerances"] = graphs.self_test(step, start)
    return fields | {"source": render("filter.c", **fields)}


def _files(shield: s3.SafetyFilter, proof: s3.Certificate | None, fields: dict[str, Any]) -> dict[str, str]:
    prefix, source, stated = fields["prefix"], fields["source"], proof or shield.certificate
    fields = fields | {"covered_from": math.nan if stated is None else stated.start_level}
    digest = compiler.code_hash(source, render("filter.h", **fields, code_sha256="", claim=[]))
    description = {
        "note": fields["mark"],
        "format_version": FORMAT_VERSION,
        "start_level": (stated or shield).start_level,
    }
    description |= {name: fields[name] for name in ("prefix", "weights_sha256", "threshold", "filter")}
    return {
        f"{prefix}.c": source,
        f"{prefix}.h": render("filter.h", **fields, code_sha256=digest, claim=_claim(shield, proof, digest)),
        "self_test.c": render("self_test.c", **fields),
        "CMakeLists.txt": render("CMakeLists.txt", **fields),
        DESCRIPTION: json.dumps(description, indent=1) + "\n",
    }


def _functions(step: graphs.Graph, start: graphs.Graph) -> dict[str, Any]:
    """The bodies of the step and of the start's value, which share their weights."""
    constants, n_memory = Constants(), math.prod(step.shapes.get("state", [0]))
    results = translate(step.model, program := Program(constants), step.inputs())
    targets = {f"next_{name}": array for name, array in graphs.IN_C.items()}
    stepping = program.body({targets.get(name, name): value for name, value in results.items()})
    inputs = start.inputs() | {"state": np.zeros((1, n_memory), np.float32)}
    results = translate(start.model, program := Program(constants), inputs)
    starting = program.body({"value": results["value"]})
    return {
        "step": stepping,
        "start": starting,
        "code": "".join(stepping.lines + starting.lines),
        "constants": {name: one for name, one in constants.arrays.items() if name in stepping.reads | starting.reads},
        "n_memory": n_memory,
        "blocks": BLOCKS,
    }


def _claim(shield: s3.SafetyFilter, proof: s3.Certificate | None, digest: str) -> list[str]:
    if proof is not None:
        proof.check(shield.controller)
        if proof.settings.get("code_sha256") != digest:
            raise s3.ContractError(
                "That certificate was not made by running this code. Certify what load_c gives for it. A certificate "
                "of the filter in Python goes into the filter, as in BarrierFilter(model, certificate=...)."
            )
        return ["This code itself played the episodes of this certificate:", *str(proof).split("\n")]
    if not shield.is_certified:
        return ["NO CERTIFICATE covers this filter."]
    return [
        "The filter in Python, not this code, played the episodes of this certificate:",
        *str(shield.certificate).split("\n"),
    ]


def _require_passing(scratch: Path, prefix: str) -> None:
    if compiler.find() is None:
        warnings.warn("There is no C compiler here, so the code is untested. Run its self_test.c.", stacklevel=3)
        return
    program = compiler.build(scratch / "self_test", "-O0", scratch / f"{prefix}.c", scratch / "self_test.c")
    if (done := subprocess.run([program], capture_output=True, text=True, check=False)).returncode:
        raise s3.ContractError(
            f"The C code does not answer as Python does ({done.stdout.strip()}), so nothing was written. It computes "
            "in float32: look for layers that need more, or use export_onnx."
        )
