"""The work of `safety-sb3 protect`: that call from a recipe, in a folder that resumes."""

import secrets
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import typer

import safety_sb3 as s3
from safety_sb3.cli import options, subject
from safety_sb3.experiments import building, names, yaml_file
from safety_sb3.experiments.certified import CERTIFICATE, FILTER, PROTECTION
from safety_sb3.experiments.reading import Overrides, Source, reading, validated
from safety_sb3.experiments.recipe import ProtectionRecipe
from safety_sb3.experiments.run import claimed, require_unused

_REPORT, _UNCERTIFIED = "report.html", "uncertified.filter"
_MAY_CHANGE = {"epsilon", "confidence", "budget", "effort", "workers", "deadline", "n_envs", "python_path"}
"""While the work is unfinished. What has been learned holds for any of their values."""
_AS_THEY_ARE = {"epsilon", "confidence", "budget", "early_end", "workers", "seed", "horizon", "effort", "deadline"}
_AS_THEY_ARE |= {"max_flash", "max_instructions"}


def run(source: Source, overrides: Overrides, folder: Path, trusted: bool, as_json: bool) -> None:
    """Begin in the folder, or go on there, and print the result."""
    # With its progress, protect prints the report itself.
    is_shown = sys.stderr.isatty() and not as_json
    with reading(source, overrides, ProtectionRecipe) as recipe:
        driver = subject.player(recipe.driver, ("random", "hostile"), trusted)
        if not (folder / PROTECTION).exists():
            require_unused(folder)
        with claimed(folder):
            recipe = _agreed(recipe, folder)
            if not (was_finished := (folder / FILTER).exists()):
                recipe.save(folder / PROTECTION)
                _work(recipe, driver, folder, is_shown)
    shield: Any = s3.load_filter(folder)
    text = f"{'It had finished, and nothing was redone. ' * was_finished}The filter is {folder / FILTER}"
    data = {"file": folder / FILTER, "report": asdict(shield.report), "certificate": shield.certificate}
    summary = "" if is_shown and not was_finished else f"{shield.report}\n"
    options.show(f"{summary}\n{text}, and its report {folder / _REPORT}", data, as_json)


def _agreed(recipe: ProtectionRecipe, folder: Path) -> ProtectionRecipe:
    """The recipe with a seed, unless the folder holds work that it would not have led to."""
    is_finished, earlier = (folder / FILTER).exists(), recipe
    if is_finished or (folder / "stage.pt").exists():
        earlier = validated(yaml_file.read(folder / PROTECTION), ProtectionRecipe)
    seed = next(one for one in (recipe.seed, earlier.seed, secrets.randbelow(2**30)) if one is not None)
    free = {"python_path", "workers"} if is_finished else _MAY_CHANGE
    before, now = earlier.model_dump(exclude=free), recipe.model_dump(exclude=free)
    if changed := [key for key in now if now[key] != before[key] and (key, now[key]) != ("seed", None)]:
        held = ", ".join(f"{key}={before[key]}" for key in changed)
        raise s3.ContractError(
            f"{folder} holds {'a filter' if is_finished else 'work'} for {held}. Give the same, or another --out."
        )
    return recipe.model_copy(update={"seed": seed})


def _env(recipe: ProtectionRecipe) -> Any:
    if not (recipe.env_kwargs or recipe.wrappers or recipe.n_envs or names.names_code(recipe.env)):
        return recipe.env
    plain = s3.Recipe(learner="SafetyPPO1P", steps=1, **recipe.model_dump(include={"env", "env_kwargs", "wrappers"}))
    # Limits are written for one observation, unless the factory can only make batches.
    if building.makes_batches(names.env_maker(recipe.env)) or (building.is_tensor(plain) and not recipe.limits):
        return partial(building.batch_env, plain, recipe.n_envs or 128)
    if recipe.n_envs:
        raise s3.ContractError("n_envs is for a batched env. Leave it out, and protect chooses the number of copies.")
    return partial(building.single_env, plain)


def _work(recipe: ProtectionRecipe, driver: Any, folder: Path, is_shown: bool) -> None:
    limits = {name: names.imported(function) for name, function in recipe.limits.items()} or None
    log = None if recipe.log is None else names.imported(recipe.log)
    settings: Any = recipe.model_dump(include=_AS_THEY_ARE) | {"log": log() if callable(log) else log}
    try:
        shield: Any = s3.protect(_env(recipe), driver, limits, **settings, folder=folder, progress_bar=is_shown)
    except s3.CertificationError as error:
        if error.shield is not None:
            error.shield.save(folder / _UNCERTIFIED)
            error.report.save_html(folder / _REPORT)
            typer.echo(f"Wrote the best filter so far as {folder / _UNCERTIFIED}, with {_REPORT}.", err=True)
        raise
    shield.certificate.save(folder / CERTIFICATE)
    shield.report.save_html(folder / _REPORT)
    # Last, since it marks the folder as finished.
    shield.save(folder / FILTER)
    (folder / _UNCERTIFIED).unlink(missing_ok=True)
