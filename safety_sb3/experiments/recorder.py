"""The callback that keeps a run's folder up to date as a learner trains."""

import operator
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from safety_sb3._swap import swapped
from safety_sb3.buffers_replay import ReachAvoidReplayBuffer
from safety_sb3.errors import did_you_mean
from safety_sb3.eval_callbacks import log_report, rank_of
from safety_sb3.experiments.history import History, Row
from safety_sb3.experiments.recipe import parts_of
from safety_sb3.experiments.run import BEST, CHECKPOINTS, MODEL, STATE, Mark, Run, State, write_record
from safety_sb3.experiments.stopping import Stop
from safety_sb3.files.atomic import write_atomically
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.margins import as_number
from safety_sb3.verify.evaluation import evaluate

Watch = Callable[[Row], None]
_ROWS, _CLOSEST_ROWS = 200, 1000
"""A stage logs about this many rows, but not within fewer steps of each other."""
EVALUATION_SEED = 2**30 + 12_345
"""All runs are evaluated from the same starts."""
_REDUCTIONS: dict[str, Any] = {"last": operator.itemgetter(-1), "sum": sum, "mean": np.mean, "min": min, "max": max}


def best_of(run: Run, stage: int) -> Path:
    """Where a stage's best learner is kept."""
    return run.path / BEST if run.recipe.stages is None else run.path / CHECKPOINTS / f"best_of_stage_{stage + 1}.zip"


def _replay_of(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".replay.npz")


def restore_replay(model: Any, checkpoint: Path) -> None:
    """Give an off-policy learner the transitions that it had at a checkpoint."""
    if (buffer := getattr(model, "replay_buffer", None)) is None:
        return
    if _replay_of(checkpoint).exists():
        buffer.restore(_replay_of(checkpoint))
    else:
        warnings.warn(f"{checkpoint.name} has no replay buffer, so training goes on with an empty one.", stacklevel=1)


class _EpisodeMetrics:
    """For each name in `info`, the last, sum, mean, min or max over the steps of an episode that have it."""

    def __init__(self, reductions: Mapping[str, str]) -> None:
        self._reductions, self._unseen = reductions, set(reductions)
        self._running: dict[tuple[int, str], list[float]] = defaultdict(list)
        self._ended: dict[str, list[float]] = defaultdict(list)
        self._offered: list[str] | None = None

    def add(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """Count a step of every env."""
        for name, reduction in self._reductions.items():
            for i, info in enumerate(infos):
                if (given := info.get(name)) is not None:
                    self._unseen.discard(name)
                    value = float(given) if isinstance(given, bool | np.bool_) else as_number(f"info[{name!r}]", given)
                    self._running[i, name].append(value)
                if dones[i]:
                    self._offered = list(info)
                    if values := self._running.pop((i, name), None):
                        self._ended[name].append(_REDUCTIONS[reduction](values))

    def means(self) -> dict[str, float]:
        """Over the episodes that have ended since the last call."""
        while self._offered is not None and self._unseen:
            name = self._unseen.pop()
            warnings.warn(
                f"No info has had the episode metric {name!r} so far.{did_you_mean(name, self._offered)} "
                f"The keys were {self._offered}.",
                stacklevel=1,
            )
        ended, self._ended = self._ended, defaultdict(list)
        return {name: float(np.mean(figures)) for name, figures in ended.items()}


class RunRecorder(BaseCallback):
    """Logs, evaluates and saves one stage, and stops it when asked."""

    model: Any
    _owes_evaluation = False

    def __init__(
        self,
        run: Run,
        state: State,
        stage: int,
        model: Any,
        eval_env: BatchedEnv | None,
        stop: Stop,
        watch: Watch | None,
    ) -> None:
        super().__init__()
        self._run, self._state, self._stage, self._recipe = run, state, stage, parts_of(run.recipe)[stage]
        self._eval_env, self._stop, self._watch = eval_env, stop, watch
        last = state.checkpoints[-1] if state.checkpoints else None
        self._offset = last.steps - model.num_timesteps if last else 0
        self._history = History(run.path, last.rows if last else 0)
        self._metrics = _EpisodeMetrics(self._recipe.episode_metrics)
        self._origin = time.monotonic() - (last.seconds if last else 0.0)
        steps = self._recipe.steps
        self._periods = (
            max(steps // _ROWS, _CLOSEST_ROWS),
            self._recipe.evaluation.every or max(steps // 10, 10 * _CLOSEST_ROWS),
            self._recipe.checkpoint_every or max(steps // 10, _CLOSEST_ROWS),
        )
        model.set_logger(Logger(None, [self._history]))

    def _on_step(self) -> bool:
        self._metrics.add(self.locals["infos"], self.locals["dones"])
        now, before = self.num_timesteps, self.num_timesteps - self.model.n_envs
        logs, evaluates, saves = (now // period > before // period for period in self._periods)
        if now >= self._recipe.steps:
            # The last update is still to come.
            return True
        if self._stop.is_due:
            return False
        if evaluates and self._recipe.one_simulator:
            evaluates, self._owes_evaluation = False, True
        if logs or evaluates or saves:
            self._record(evaluates, saves)
        return True

    def _on_rollout_end(self) -> None:
        """Only between rollouts can the training env be borrowed. The learner then begins new episodes."""
        if self._owes_evaluation and self.num_timesteps < self._recipe.steps:
            self._owes_evaluation = False
            with swapped(self.model, _is_learning=False):
                self._record(evaluates=True, saves=False)
            # Or else training would go on from the starts that follow each evaluation's.
            self.model.env.seed(derived_seed(self._recipe.seed or 0, self.num_timesteps))

    def close(self) -> bool:
        """Save once `learn` has returned. Returns whether the stage is complete."""
        is_complete = self.model.num_timesteps >= self._recipe.steps
        self._record(evaluates=is_complete, saves=True, ends_stage=is_complete)
        return is_complete

    def _record(self, evaluates: bool, saves: bool, ends_stage: bool = False) -> None:
        model, steps = self.model, self._offset + self.model.num_timesteps
        if evaluates and self._eval_env is not None:
            self._evaluate(self._eval_env)
        for name, figure in self._metrics.means().items():
            model.logger.record(f"episode/{name}", figure)
        if self._run.recipe.stages is not None:
            model.logger.record("stage", self._stage + 1)
        model.dump_logs()
        self._history.add_row(steps, seconds := time.monotonic() - self._origin)
        if saves:
            file, rows = f"step_{steps:010d}.zip", len(self._history.rows)
            self._save(
                Mark(file=file, stage=self._stage, steps=steps, seconds=seconds, rows=rows, ends_stage=ends_stage)
            )
        if self._watch is not None:
            self._watch(self._history.rows[-1])

    def _evaluate(self, env: BatchedEnv) -> None:
        settings = self._recipe.evaluation
        report = evaluate(self.model, env, settings.episodes, EVALUATION_SEED, **settings.endings())
        log_report(self.model, report)
        if (rank := rank_of(self.model, report)) >= self._state.best.get(self._stage, (-np.inf, -np.inf)):
            self.model.save(best_of(self._run, self._stage))
            self._state.best[self._stage] = rank
            write_record(self._state, self._run.path / STATE)

    def _save(self, mark: Mark) -> None:
        folder = self._run.path
        self.model.save(path := folder / CHECKPOINTS / mark.file)
        buffer = getattr(self.model, "replay_buffer", None)
        if isinstance(buffer, ReachAvoidReplayBuffer) and not mark.ends_stage:
            buffer.store(_replay_of(path))
        if self._run.recipe.stages is None:
            with path.open("rb") as source, write_atomically(folder / MODEL) as copy:
                shutil.copyfileobj(source, copy)
        self._state.checkpoints.append(mark)
        write_record(self._state, folder / STATE)
        for old in set(path.parent.glob("*.replay.npz")) - {_replay_of(path)}:
            old.unlink()
