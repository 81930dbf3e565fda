"""A description of the public surface, as plain data. After a release, `python -m tests.surface FILE` records it."""

import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from typer.testing import CliRunner

import safety_sb3 as s3
from safety_sb3.cli import app

MODULES = (
    *("safety_sb3", "safety_sb3.backups", "safety_sb3.envs", "safety_sb3.sdf", "safety_sb3.testing"),
    *("safety_sb3_contrib", "safety_sb3_lipschitz", "safety_sb3_logs", "safety_sb3_tasks"),
    *("safety_sb3_deploy", "safety_sb3_sims", "safety_sb3_zoo"),
)
NAMED_IN_CHECKPOINTS = ("safety_sb3.engine.defaults.LateDecay",)


def public_paths():
    """What the packages export, and every import path that the reference gives."""
    reference = "".join(page.read_text() for page in Path("docs/reference").glob("*.md"))
    exported = [f"{module}.{name}" for module in MODULES for name in getattr(import_module(module), "__all__", ())]
    learners = [f"safety_sb3.{name}" for name in s3.list_learners()]
    return sorted({*exported, *learners, *re.findall(r"^::: ([\w.]+)", reference, re.MULTILINE), *NAMED_IN_CHECKPOINTS})


def parameters(function):
    """Each as `name`, `name=default`, `*name` or `**name`. A lone `*` starts the keyword-only ones."""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=p.default if is_plain(p.default) else ...)
        for p in signature.parameters.values()
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))[1:-1]
    return re.split(r", (?![^()]*\))", text) if text else []


def is_plain(default):
    return default is inspect.Parameter.empty or isinstance(default, bool | int | float | str | tuple | None)


def describe(thing):
    """Its parameters, and for a class the public members that this project defines."""
    if not inspect.isclass(thing):
        return {"()": parameters(thing)} if inspect.isfunction(thing) else {}
    own = [base for base in thing.__mro__ if base.__module__.startswith("safety_sb3")]
    names = {name for base in own for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    members = {name: getattr(thing, name, None) for name in sorted(names) if name[0] != "_" or name == "__call__"}
    found = {name: parameters(one) if inspect.isroutine(one) else [] for name, one in members.items()}
    constructors = [vars(base)["__init__"] for base in own if "__init__" in vars(base)]
    # A learner's keywords are spread over its bases.
    keywords = [p for init in constructors[1:] for p in parameters(init) if "=" in p]
    return found | ({"()": parameters(constructors[0]), "keywords": ["*", *keywords]} if constructors else {})


def commands(path=()):
    """The flags of each command, as its help lists them."""
    text = CliRunner().invoke(app, [*path, "--help"]).output
    options, _, listed = text.partition("\nCommands:\n")
    flags = re.findall(r"--?[a-z][\w-]*", " ".join(re.findall(r"^  (-\S+(?:[ ,/]+-\S+)*)", options, re.MULTILINE)))
    found = {" ".join(["safety-sb3", *path]): sorted(flags)}
    for name in re.findall(r"^  ([\w-]+)", listed, re.MULTILINE):
        found |= commands((*path, name))
    return found


if __name__ == "__main__":
    described, names = {}, {}
    for path in public_paths():
        # Most things have two paths, and most learners the same members.
        names[path] = described.setdefault(json.dumps(describe(resolve_name(path))), len(described))
    text = ",\n".join(described)
    rest = json.dumps({"names": names, "commands": commands()}, indent=0)
    Path(sys.argv[1]).write_text(f'{{"descriptions": [\n{text}\n],{rest[1:]}\n')
