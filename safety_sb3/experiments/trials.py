"""The trials of a sweep: which to try, what a worker does, the record that it leaves, and the best of them."""

import hashlib
import itertools
import json
import math
import re
import statistics
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock
from pydantic import Field, JsonValue

from safety_sb3.errors import CertificationError, ContractError
from safety_sb3.experiments import building, yaml_file
from safety_sb3.experiments.history import STEPS, Row
from safety_sb3.experiments.reading import load_recipe
from safety_sb3.experiments.recipe import Count, Recipe, Record, Whole
from safety_sb3.experiments.recorder import EVALUATION_SEED
from safety_sb3.experiments.run import LOCK, RECIPE, Run, model_file, read_record, reopen, write_record
from safety_sb3.experiments.training import resume, train
from safety_sb3.verify.certification import certify
from safety_sb3.verify.evaluation import evaluate

TRIALS = "trials"
_SCORED_EPISODES = 1000
_IF_DAMAGED = "Delete it, and that trial goes on from its runs"


class Plan(Record):
    """The arguments of `sweep` that decide its result."""

    format_version: Literal[1] = 1
    recipe: Recipe
    seeds: Annotated[list[Whole], Field(min_length=1)]
    grid: dict[str, Annotated[list[JsonValue], Field(min_length=1)]]
    search: dict[str, str]
    trials: Count
    metric: Literal["success", "coverage"]
    early_stop: bool
    epsilon: Annotated[float, Field(gt=0, lt=1)]
    confidence: Annotated[float, Field(gt=0, lt=1)]

    def points(self) -> list[dict[str, Any]]:
        """Every combination of the grid's values."""
        return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]

    def ranges(self) -> dict[str, tuple[str, list[Any]]]:
        """For each key of a search, the kind of its distribution and that one's arguments. A grid's are choices."""
        choices = {key: ("choice", values) for key, values in self.grid.items()}
        return choices | {key: _range(key, text) for key, text in self.search.items()}


def _range(key: str, text: str) -> tuple[str, list[Any]]:
    if not (match := re.fullmatch(r"\s*(uniform|log|int|choice)\((.+)\)\s*", text)):
        raise ContractError(
            f"The search of {key} is {text!r}. Write uniform(a, b), log(a, b), int(a, b) or choice(a, b)."
        )
    kind, values = match[1], yaml_file.parse(f"[{match[2]}]", f"The search of {key}", has_lines=False).data
    are_numbers = all(type(value) is int or (kind != "int" and isinstance(value, float)) for value in values)
    lowest = 0 if kind == "log" else -math.inf
    if kind != "choice" and not (len(values) == 2 and are_numbers and lowest < values[0] < values[1] < math.inf):
        raise ContractError(
            f"The search of {key} is {text!r}. Give two numbers, the lower first: positive for log, and whole for int."
        )
    return kind, values


class Trial(Record):
    """One setting of a sweep, on some seeds.

    Attributes:
        settings: The values that it gave to the recipe's dotted keys.
        seeds: Its seeds. Each has a run folder, `trials/NAME/seed_N`.
        status: `"finished"`, `"stopped"` by early stopping, `"failed"`, or `"started"` if it was interrupted.
        scores: The score of each seed that has finished.
        error: Why it failed.
        may_pass: Whether that was a full disk, a dead worker or the like, after which `resume_sweep` tries again.
    """

    settings: dict[str, Any]
    seeds: list[int]
    status: Literal["started", "finished", "stopped", "failed"] = "started"
    scores: list[float] = []
    error: str | None = None
    may_pass: bool = False

    @property
    def name(self) -> str:
        """Its folder's name, which follows from its settings."""
        words = "_".join(f"{key.rpartition('.')[2]}={_short(value)}" for key, value in sorted(self.settings.items()))
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:6]
        return re.sub(r"[^\w.=-]+", "-", f"{words[:80]}_{digest}" if words else "recipe")


def trial_file(sweep: Path, trial: Trial) -> Path:
    """Where its record goes."""
    return sweep / TRIALS / trial.name / f"trial_{trial.seeds[0]}.json"


def stored(sweep: Path, trial: Trial) -> Trial:
    """Its record, or itself if it has none."""
    return read_record(Trial, file, _IF_DAMAGED) if (file := trial_file(sweep, trial)).exists() else trial


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def read_trials(sweep: Path) -> list[Trial]:
    """The records in a sweep's folder."""
    return [read_record(Trial, file, _IF_DAMAGED) for file in sorted(sweep.glob(f"{TRIALS}/*/trial_*.json"))]


def run_trial(sweep: Path, plan: Plan, trial: Trial, report: Callable[[float, float, float], None]) -> None:
    """Train and score the seeds that are left. `report` gets the share done, the mean success so far and the score."""
    file = trial_file(sweep, trial)
    (folder := file.parent).mkdir(parents=True, exist_ok=True)
    # A search may suggest the same setting twice at once.
    with FileLock(folder / f"{LOCK}{trial.seeds[0]}"):
        trial, successes = stored(sweep, trial), list[float]()
        write_record(trial, file)

        def watch(row: Row) -> None:
            if "eval/success_rate" in row and row[STEPS] < recipe.steps:
                mean = statistics.fmean([*successes, row["eval/success_rate"]])
                report(
                    (len(successes) + row[STEPS] / recipe.steps) / len(trial.seeds),
                    mean,
                    mean * (plan.metric == "success"),
                )

        for i, seed in enumerate(trial.seeds):
            recipe, out = load_recipe(plan.recipe, trial.settings | {"seed": seed}), folder / f"seed_{seed}"
            run = resume(out, watch=watch) if (out / RECIPE).exists() else train(recipe, out, watch=watch)
            if i == len(trial.scores):
                trial.scores.append(_score(run, plan))
                trial.status = "finished" if len(trial.scores) == len(trial.seeds) else "started"
                write_record(trial, file)
            successes.append(float(run.metrics().get("eval/success_rate", [0.0])[-1]))
    report(1.0, statistics.fmean(successes), statistics.fmean(trial.scores))


def _score(run: Run, plan: Plan) -> float:
    model, seed = reopen(run, model_file(run)), EVALUATION_SEED + 1
    limit, ends = run.recipe.evaluation.max_ep_steps, run.recipe.evaluation.early_end
    with closing(building.evaluation_env(run.recipe, _SCORED_EPISODES)) as env, suppress(CertificationError):
        if plan.metric == "coverage":
            return certify(model, env, plan.epsilon, plan.confidence, seed, horizon=limit, early_end=ends).coverage
        episodes = max(run.recipe.evaluation.episodes, env.num_envs)
        return evaluate(model, env, episodes, seed, max_ep_steps=limit, early_end=ends).success_rate
    return 0.0


@dataclass(frozen=True)
class SweepResult:
    """What a sweep found. Print it for a table.

    Attributes:
        metric: `"success"` or `"coverage"`.
        trials: One `Trial` for each setting, with all its seeds, best first. Those that did not finish come last.
        best_recipe: The recipe of the finished one with the highest mean score; None if none finished.
    """

    metric: str
    trials: list[Trial]
    best_recipe: Recipe | None

    def __str__(self) -> str:
        lines = [f"{self.metric:>8}  {'range':<14}  {'seeds':<5}  {'status':<8}  settings"]
        for trial in self.trials:
            scores = trial.scores
            settings = ", ".join(f"{key}={_short(value)}" for key, value in trial.settings.items())
            mean = f"{statistics.fmean(scores):.3f}" if scores else "-"
            span = f"{min(scores):.3f} to {max(scores):.3f}" if scores else "-"
            seeds = f"{len(scores)}/{len(trial.seeds)}"
            lines.append(f"{mean:>8}  {span:<14}  {seeds:<5}  {trial.status:<8}  {settings or 'as in the recipe'}")
            lines += [f"{'':10}{trial.error}"] * bool(trial.error)
        return "\n".join(lines)


def summarize(sweep: Path, plan: Plan) -> SweepResult:
    """The records, joined by setting and ranked."""
    by_name: dict[str, list[Trial]] = {}
    for record in read_trials(sweep):
        by_name.setdefault(record.name, []).append(record)
    trials = []
    for records in by_name.values():
        worst = min(records, key=lambda record: record.status == "finished")
        scores = [
            score for record in sorted(records, key=lambda r: plan.seeds.index(r.seeds[0])) for score in record.scores
        ]
        trials.append(worst.model_copy(update={"seeds": plan.seeds, "scores": scores}))
    trials.sort(key=lambda trial: (trial.status != "finished", -statistics.fmean(trial.scores or [0])))
    has_best = bool(trials) and trials[0].status == "finished"
    best = load_recipe(plan.recipe, trials[0].settings | {"seed": plan.seeds[0]}) if has_best else None
    return SweepResult(plan.metric, trials, best)
