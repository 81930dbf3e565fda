"""`safety-sb3 check-env`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

import safety_sb3 as s3
from safety_sb3.cli import options


def check_env(
    target: Annotated[
        str, typer.Argument(metavar="ENV", help="A Gymnasium id, module:factory, a recipe, a run folder or a model.")
    ],
    mode: Annotated[str | None, typer.Option(help="By default that of the learner, and without one safety.")] = None,
    steps: Annotated[int | None, typer.Option(help="The steps that each env takes.", min=1)] = None,
    env: options.EnvName = None,
    env_kwargs: options.EnvKwargs = None,
    seed: options.Seed = 0,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Play random actions in an env, and explain any mistakes in it. Fails if a learner would refuse the env."""
    from safety_sb3.cli import subject
    from safety_sb3.experiments import building, names, reading
    from safety_sb3.experiments.recipe import parts_of

    if Path(target).is_dir() or target.endswith(".zip"):
        chosen = subject.Subject(Path(target), env, trusted=trusted)
        recipe = chosen.recipe
        mode = mode or (None if chosen.run else getattr(chosen.model, "second", chosen.model).mode)
    else:
        recipe = subject.recipe_of_env(env or target)
    part = parts_of(recipe)[-1]
    names.extend_path(part.python_path)
    keywords = names.typed_for_env(part.env, dict(map(reading.assignment, env_kwargs or ())))
    part = part.model_copy(update={"env_kwargs": part.env_kwargs | keywords})
    mode = mode or s3.get_learner(str(part.learner)).mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        s3.check_env(building.batch_env(part, 4), mode, steps=steps, seed=seed)
    findings = list(dict.fromkeys(str(warning.message) for warning in caught))
    lines = [f"{part.env}, in the {mode} mode: {len(findings) or 'no'} finding{'s' * (len(findings) != 1)}."]
    options.show("\n- ".join(lines + findings), {"env": part.env, "mode": mode, "findings": findings}, as_json)
