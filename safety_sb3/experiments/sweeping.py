"""Start a sweep, and go on with one."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from safety_sb3.errors import ContractError, require_counts, require_extra
from safety_sb3.experiments.reading import Overrides, Source, load_recipe
from safety_sb3.experiments.run import PLAN, claimed, read_record, require_unused, write_record
from safety_sb3.experiments.training import resolve
from safety_sb3.experiments.trials import Plan, SweepResult, Trial, read_trials, summarize, trial_file
from safety_sb3.experiments.yaml_file import MaybeThousands

BEST_RECIPE = "best_recipe.yaml"
Watch = Callable[[Trial], None]


def sweep(
    recipe: Source,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    seeds: Iterable[int] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: Mapping[str, str] | None = None,
    trials: int = 20,
    metric: str = "success",
    early_stop: bool = False,
    epsilon: float = 0.01,
    confidence: float = 0.999,
    address: str | None = None,
    workers: int | None = None,
    watch: Watch | None = None,
) -> SweepResult:
    """Train a recipe in many settings on Ray Tune, and write the best as `best_recipe.yaml`. It needs the tune extra.

    A setting's score is its mean over the seeds. A trial that fails is recorded, and the others go on.

    Args:
        recipe: As in `train`.
        out: The sweep's folder, which must be empty or not exist. On a cluster, every node must reach it by this path.
        overrides: As in `load_recipe`.
        seeds: Each setting is trained with each; by default the recipe's seed, or a drawn one.
        grid: For dotted keys, the values to try in every combination. Beside `search`, they are choices of the search.
        search: For dotted keys, what Optuna draws from: `"uniform(low, high)"`, `"log(low, high)"`,
            `"int(low, high)"` or `"choice(a, b)"`.
        trials: How many settings a search tries.
        metric: `"success"` for the final model's success rate, or `"coverage"` for the share of starts that `certify`
            covers, which is 0 without a certificate.
        early_stop: Whether to end trials whose success rate is in the lower half at 25% or 50% of their steps.
        epsilon: As in `certify`, for the coverage.
        confidence: Likewise.
        address: A running Ray cluster to join. By default a local one is started, unless Ray is initialised already.
        workers: The most trials at once; by default as many as the CPUs allow.
        watch: Called with each `Trial` as it ends.
    """
    require_extra("A sweep", "tune", "ray", "optuna", "ray.tune")
    require_unused(folder := Path(out).expanduser().absolute())
    base = resolve(load_recipe(recipe, overrides))
    for key, values in (grid or {}).items():
        # The plan keeps plain numbers, so this is the last sight of how one was written.
        for value in (value for value in values if isinstance(value, MaybeThousands)):
            load_recipe(base, {key: value})
    given = {"grid": dict(grid or {}), "search": dict(search or {}), "trials": trials, "metric": metric}
    given |= {"early_stop": early_stop, "epsilon": epsilon, "confidence": confidence}
    try:
        plan = Plan.model_validate({"recipe": base, "seeds": [base.seed] if seeds is None else list(seeds), **given})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ContractError(
            f"{' '.join(map(str, problem['loc']))} is {problem['input']!r}. {problem['msg']}."
        ) from error
    _check(plan)
    return _go_on(folder, plan, address, workers, watch, is_new=True)


def resume_sweep(
    path: str | os.PathLike[str], *, address: str | None = None, workers: int | None = None, watch: Watch | None = None
) -> SweepResult:
    """Go on with an interrupted sweep. Ended trials stay, and those that were running go on from their checkpoints.

    Args:
        path: The sweep's folder.
        address: As in `sweep`.
        workers: As in `sweep`.
        watch: As in `sweep`.
    """
    require_extra("A sweep", "tune", "ray", "optuna", "ray.tune")
    if not (file := Path(path).expanduser().absolute() / PLAN).is_file():
        raise ContractError(f"{path} is not a sweep's folder: it has no {PLAN}. Pass the --out folder of sweep.")
    plan = read_record(Plan, file)
    with claimed(file.parent):
        for trial in read_trials(file.parent):
            if trial.may_pass:
                again = Trial(settings=trial.settings, seeds=trial.seeds, scores=trial.scores)
                write_record(again, trial_file(file.parent, again))
    return _go_on(file.parent, plan, address, workers, watch, is_new=False)


def _check(plan: Plan) -> None:
    """Refuse what would fail every trial. A value that only some have is left to fail those."""
    if len(set(plan.seeds)) < len(plan.seeds) or "seed" in plan.ranges():
        raise ContractError("A sweep averages over seeds. List each once in seeds, and not in a grid or a search.")
    if both := plan.grid.keys() & plan.search.keys():
        raise ContractError(f"{both.pop()} is both in the grid and in the search. Keep one of them.")
    if plan.early_stop and not plan.recipe.evaluation.episodes:
        raise ContractError("Early stopping needs evaluations. Set evaluation.episodes above 0.")
    load_recipe(plan.recipe, {"seed": max(plan.seeds)})
    for key, (_, values) in plan.ranges().items():
        section, _, keyword = key.partition(".")
        if (
            section in ("env", "env_kwargs", "wrappers", "evaluation")
            and keyword not in plan.recipe.evaluation.env_kwargs
        ):
            warnings.warn(
                f"{key} also changes the env on which a trial is scored, so the easiest problem may win. To tune "
                "training alone, fix a keyword's value under evaluation.env_kwargs.",
                stacklevel=3,
            )
        errors = []
        for value in values:
            try:
                load_recipe(plan.recipe, {key: value})
                break
            except ContractError as error:
                errors.append(error)
        else:
            raise errors[0]


def _go_on(
    folder: Path, plan: Plan, address: str | None, workers: int | None, watch: Watch | None, is_new: bool
) -> SweepResult:
    from safety_sb3 import cluster
    from safety_sb3.experiments import tuning

    require_counts(workers=workers)
    if is_new or tuning.count_left(folder, plan):
        with cluster.connected(address, workers and workers * plan.recipe.threads), claimed(folder):
            if is_new:
                require_unused(folder)
                write_record(plan, folder / PLAN)
            tuning.run(folder, plan, workers, watch)
    if (result := summarize(folder, plan)).best_recipe is not None:
        result.best_recipe.save(folder / BEST_RECIPE)
    return result
