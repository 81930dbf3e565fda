"""One trial of a sweep: what a worker does, the record that it leaves, and the best of them."""

import hashlib
import json
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from safety_sb3.errors import CertificationError, ContractError
from safety_sb3.experiments import building
from safety_sb3.experiments.history import STEPS, Row
from safety_sb3.experiments.reading import load_recipe
from safety_sb3.experiments.recipe import Recipe
from safety_sb3.experiments.recorder import EVALUATION_SEED
from safety_sb3.experiments.run import LOCK, RECIPE, Run
from safety_sb3.experiments.search_space import Plan
from safety_sb3.experiments.training import resume, train
from safety_sb3.files.atomic import write_atomically
from safety_sb3.verify.certification import certify
from safety_sb3.verify.evaluation import evaluate

TRIALS = "trials"
_SCORED_EPISODES = 1000


class Trial(BaseModel):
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

    def _file(self, sweep: Path) -> Path:
        return sweep / TRIALS / self.name / f"trial_{self.seeds[0]}.json"

    def _stored(self, sweep: Path) -> "Trial":
        """Its record, or itself if it has none."""
        return _read(file) if (file := self._file(sweep)).exists() else self

    def _save(self, sweep: Path) -> None:
        with write_atomically(self._file(sweep)) as file:
            file.write(self.model_dump_json(indent=1).encode())


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _read(file: Path) -> Trial:
    try:
        return Trial.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise ContractError(f"{file} is damaged. Delete it, and that trial goes on from its runs.") from error


def read_trials(sweep: Path) -> list[Trial]:
    """The records in a sweep's folder."""
    return [_read(file) for file in sorted(sweep.glob(f"{TRIALS}/*/trial_*.json"))]


def run_trial(sweep: Path, plan: Plan, trial: Trial, report: Callable[[float, float, float], None]) -> None:
    """Train and score the seeds that are left. `report` gets the share done, the mean success so far and the score."""
    (folder := trial._file(sweep).parent).mkdir(parents=True, exist_ok=True)
    # A search may suggest the same setting twice at once.
    with FileLock(folder / f"{LOCK}{trial.seeds[0]}"):
        trial, successes = trial._stored(sweep), list[float]()
        trial._save(sweep)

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
                trial._save(sweep)
            successes.append(float(run.metrics().get("eval/success_rate", [0.0])[-1]))
    report(1.0, statistics.fmean(successes), statistics.fmean(trial.scores))


def _score(run: Run, plan: Plan) -> float:
    model, env = run._reopen(run._model_file()), building.evaluation_env(run.recipe, _SCORED_EPISODES)
    limit, seed = run.recipe.evaluation.max_ep_steps, EVALUATION_SEED + 1
    try:
        if plan.metric == "coverage":
            return certify(model, env, plan.epsilon, plan.confidence, seed, horizon=limit).coverage
        episodes = max(run.recipe.evaluation.episodes, env.num_envs)
        return evaluate(model, env, episodes, seed, max_ep_steps=limit).success_rate
    except CertificationError:
        return 0.0
    finally:
        env.close()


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
            scores, settings = (
                trial.scores,
                ", ".join(f"{key}={_short(value)}" for key, value in trial.settings.items()),
            )
            mean, span = (
                (f"{statistics.fmean(scores):.3f}", f"{min(scores):.3f} to {max(scores):.3f}") if scores else "--"
            )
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
