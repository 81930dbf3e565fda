"""A sweep's trials on Ray Tune.

Trials keep their own records and run folders, from which an interrupted sweep is rebuilt. Tune's own snapshots are
pickles that lag behind the trials and are tied to Ray's version.
"""

import statistics
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from safety_sb3 import cluster
from safety_sb3.errors import ContractError, one_line
from safety_sb3.experiments.building import is_tensor
from safety_sb3.experiments.recipe import parts_of
from safety_sb3.experiments.run import write_record
from safety_sb3.experiments.trials import Plan, Trial, read_trials, run_trial, stored, trial_file
from safety_sb3.files.atomic import write_atomically
from safety_sb3.registry.plugin import Plugin

_DISTRIBUTIONS: dict[str, Any] = {
    "uniform": optuna.distributions.FloatDistribution,
    "log": lambda low, high: optuna.distributions.FloatDistribution(low, high, log=True),
    "int": optuna.distributions.IntDistribution,
    # By position, since Optuna takes only scalars.
    "choice": lambda *values: optuna.distributions.CategoricalDistribution(range(len(values))),
}
_RANDOM_TRIALS = 5
"""A search draws this many at random, before it models the scores."""


def _open_in_grid(folder: Path, plan: Plan) -> list[Trial]:
    """Without early stopping each seed is a trial, so that they run side by side."""
    groups = [plan.seeds] if plan.early_stop else [[seed] for seed in plan.seeds]
    trials = [Trial(settings=point, seeds=seeds) for point in plan.points() for seeds in groups]
    return [trial for trial in trials if stored(folder, trial).status == "started"]


def count_left(folder: Path, plan: Plan) -> int:
    """How many trials have yet to end."""
    if not plan.search:
        return len(_open_in_grid(folder, plan))
    statuses = [trial.status for trial in read_trials(folder)]
    return max(plan.trials - len(statuses), 0) + statuses.count("started")


def _trial_of(config: dict[str, Any], plan: Plan) -> Trial:
    if not plan.search:
        return Trial.model_validate_json(config["trial"])
    settings = {
        key: values[config[key]] if kind == "choice" else config[key] for key, (kind, values) in plan.ranges().items()
    }
    return Trial(settings=settings, seeds=plan.seeds)


def _searcher(folder: Path, plan: Plan) -> OptunaSearch:
    """Optuna, told of the trials that have finished. It first suggests those that were interrupted."""
    ranges, earlier = plan.ranges(), read_trials(folder)

    def point(trial: Trial) -> dict[str, Any]:
        given = trial.settings
        return {
            key: values.index(given[key]) if kind == "choice" else given[key] for key, (kind, values) in ranges.items()
        }

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    searcher = OptunaSearch(
        {key: _DISTRIBUTIONS[kind](*values) for key, (kind, values) in ranges.items()},
        metric="score",
        mode="max",
        points_to_evaluate=[point(trial) for trial in earlier if trial.status == "started"],
        sampler=optuna.samplers.TPESampler(seed=plan.seeds[0] + len(earlier), n_startup_trials=_RANDOM_TRIALS),
    )
    for trial in earlier:
        if trial.status == "finished":
            searcher.add_evaluated_point(point(trial), statistics.fmean(trial.scores))
    return searcher


def _in_worker(config: dict[str, Any], folder: Path, plan: Plan, plugins: list[Plugin]) -> None:
    cluster.adopt_plugins(plugins)
    trial = _trial_of(config, plan)
    if not folder.is_dir():
        raise ContractError(f"A worker cannot see {folder}. Put the sweep's folder where every node reaches it.")

    def report(done: float, success: float, score: float) -> None:
        tune.report({"percent": 100 * done, "success": success, "score": score})

    try:
        run_trial(folder, plan, trial, report)
    except Exception as error:
        # Not raised, so that the worker lives on and a search learns to keep away.
        _end(folder, trial, "failed", one_line(error), may_pass=isinstance(error, OSError | MemoryError))
        with write_atomically(trial_file(folder, trial).with_suffix(".traceback")) as file:
            file.write(traceback.format_exc().encode())
        report(0.0, 0.0, 0.0)


def _end(folder: Path, trial: Trial, status: Any, error: str | None, may_pass: bool) -> None:
    if (record := stored(folder, trial)).status == "started":
        ended = record.model_copy(update={"status": status, "error": error, "may_pass": may_pass})
        write_record(ended, trial_file(folder, ended))


class _Records(tune.Callback):
    """Notes what a worker cannot: that its trial was stopped, or died."""

    def __init__(self, folder: Path, plan: Plan, watch: Callable[[Trial], None] | None) -> None:
        self._folder, self._plan, self._watch = folder, plan, watch

    def _ended(self, config: dict[str, Any], status: str, error: str | None = None) -> None:
        _end(self._folder, trial := _trial_of(config, self._plan), status, error, may_pass=error is not None)
        if self._watch is not None:
            self._watch(stored(self._folder, trial))

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its callbacks, which the user's function need not allow.
        return {**vars(self), "_watch": None}

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._ended(trial.config, "stopped")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._ended(trial.config, "failed", one_line(trial.get_error() or ContractError("Its worker died."))[:300])


def _gpus_of_a_trial(plan: Plan, at_once: int) -> float:
    """One if a device is `cuda`, and a share if `auto` may choose a GPU."""
    devices = [one for key, (_, values) in plan.ranges().items() if key.split(".")[-1] == "device" for one in values]
    for part in parts_of(plan.recipe):
        # The networks go beside a tensor env, and a registered one is on the CPU unless it is told otherwise.
        beside_env = part.env_kwargs.get("device", "cpu") if is_tensor(part) else "auto"
        own = part.hyperparameters.get("device", "auto")
        devices += [beside_env if own == "auto" else own, part.env_kwargs.get("device")]
    if any(map(cluster.is_any_gpu, devices)):
        return 1.0
    return cluster.gpu_share(at_once) if "auto" in devices else 0.0


def run(folder: Path, plan: Plan, workers: int | None, watch: Callable[[Trial], None] | None) -> None:
    """Run the trials that are left."""
    if plan.recipe.threads > (cpus := ray.cluster_resources().get("CPU", 0)) > 0:
        raise ContractError(f"A trial takes threads={plan.recipe.threads}, and Ray has {cpus:g} CPUs. Lower threads.")
    trainable = tune.with_parameters(_in_worker, folder=folder, plan=plan, plugins=cluster.own_plugins())
    at_once = workers or max(int(cpus) // plan.recipe.threads, 1)
    resources = {"cpu": plan.recipe.threads, "gpu": _gpus_of_a_trial(plan, min(at_once, count_left(folder, plan) or 1))}
    halving = ASHAScheduler("percent", "success", "max", max_t=101, grace_period=25, reduction_factor=2)
    config = tune.TuneConfig(
        search_alg=_searcher(folder, plan) if plan.search else None,
        scheduler=halving if plan.early_stop else None,
        num_samples=count_left(folder, plan) if plan.search else 1,
        # A search learns nothing from trials that it has to suggest all at once.
        max_concurrent_trials=at_once,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    space = {"trial": tune.grid_search([trial.model_dump_json() for trial in _open_in_grid(folder, plan)])}
    tuner = tune.Tuner(
        tune.with_resources(trainable, resources),
        param_space=None if plan.search else space,
        tune_config=config,
        run_config=tune.RunConfig(
            storage_path=str(folder / "ray"),
            verbose=0,
            callbacks=[_Records(folder, plan, watch)],
            # A trial whose node dies goes on from its checkpoint on another.
            failure_config=tune.FailureConfig(max_failures=1),
        ),
    )
    (folder / "ray").mkdir(exist_ok=True)
    # Tune prints its banners whatever the verbosity.
    with (folder / "ray" / "tune.log").open("a", encoding="utf-8") as log, redirect_stdout(log):
        tuner.fit()
