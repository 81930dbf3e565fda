"""What becomes of a run whose recipe was edited after it began."""

import warnings
from pathlib import Path
from typing import Any

from safety_sb3.errors import ContractError
from safety_sb3.experiments.reading import load_recipe
from safety_sb3.experiments.recipe import Recipe
from safety_sb3.experiments.run import CHECKPOINTS, RECIPE, Run, State, state_of

_IN_THE_CHECKPOINT = ("learner", "hyperparameters", "seed", "warm_start", "stages")
_THE_ENV = ("env", "env_kwargs", "wrappers")
_THE_PROBLEM = (*_THE_ENV, "file_hashes")
_CHANGES_TRAINING = (*_THE_PROBLEM, "tensor", "n_envs", "steps")
_START_ANOTHER = "start another run from this one with warm_start.model"


def flattened(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _changes(before: dict[str, Any], recipe: Recipe, sections: tuple[str, ...]) -> str:
    """The edits within some dotted keys, in words."""
    old, new = flattened(before), flattened(recipe.to_dict())
    return ", ".join(
        f"{key} from {old.get(key, 'unset')} to {new.get(key, 'unset')}"
        for key in old | new
        if any(f"{key}.".startswith(f"{section}.") for section in sections)
        if key != "hyperparameters.device" and old.get(key) != new.get(key)
    )


def recipe_to_go_on_with(run: Run) -> Recipe:
    """An unfinished run's recipe, unless it has an edit that the saved learner would ignore."""
    state, loaded = state_of(run), load_recipe(file := run.path / RECIPE)
    if not state.checkpoints:
        return loaded
    if state.recipe is None or state.recipe == run.recipe.to_dict():
        return run.recipe
    # Of two stages, the first may have had its share of the steps, and its safe set is that of the earlier env.
    fixed = _IN_THE_CHECKPOINT if loaded.stages is None else (*_IN_THE_CHECKPOINT, *_THE_ENV, "steps")
    if ignored := _changes(state.recipe, loaded, fixed):
        raise ContractError(
            f"{file} was edited ({ignored}), but the checkpoint keeps the earlier settings. Undo that, or "
            f"{_START_ANOTHER}."
        )
    if applied := _changes(state.recipe, loaded, _CHANGES_TRAINING):
        warnings.warn(
            f"{file} was edited ({applied}). That holds from step {run.steps:,} on, while the learner keeps its "
            "settings and the length of its schedules, so training this recipe again gives another model.",
            stacklevel=3,
        )
    return loaded


def take_on(run: Run, state: State) -> None:
    """Note the recipe that holds from now on, and forget the transitions and scores of an env that it has replaced."""
    before, state.recipe = state.recipe, run.recipe.to_dict()
    if before and _changes(before, run.recipe, _THE_PROBLEM):
        for replay in (run.path / CHECKPOINTS).glob("*.replay.npz"):
            replay.unlink()
    judging = "evaluation.env_kwargs", "evaluation.max_ep_steps", "evaluation.early_end"
    if before and _changes(before, run.recipe, (*_THE_PROBLEM, *judging)):
        state.best.clear()


def warn_if_edited(run: Run) -> None:
    """For a finished run, which no edit changes."""
    before = state_of(run).recipe
    if before and (changes := _changes(before, run.recipe, _IN_THE_CHECKPOINT + _CHANGES_TRAINING)):
        warnings.warn(
            f"{run.path / RECIPE} was edited ({changes}), but the run has finished. To train on, {_START_ANOTHER}.",
            stacklevel=3,
        )


def require_alike(model: Any, part: Recipe, folder: Path) -> None:
    """For a run that has no record of its first recipe: compare the learner's numbers, but for the annealed γ."""
    saved = model.saved_settings() | {"learner": type(model).__name__}
    unlike = [
        f"{key}={saved[key]}"
        for key, value in (part.hyperparameters | {"learner": part.learner}).items()
        if key == "learner" or (key != "gamma" and all(isinstance(x, int | float) for x in (value, saved.get(key))))
        if value != saved[key]
    ]
    if unlike:
        raise ContractError(
            f"{folder / RECIPE} differs from the checkpoint, which keeps {', '.join(unlike)}. Write that in the "
            f"recipe, or {_START_ANOTHER}."
        )
