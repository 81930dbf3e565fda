"""Start a run, and go on with one."""

import errno
import os
import platform
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch as th

from safety_sb3.diagnosis import diagnose, from_training
from safety_sb3.engine.checkpoints import versions
from safety_sb3.errors import ContractError
from safety_sb3.experiments import building, edits, names
from safety_sb3.experiments.reading import Overrides, Source, load_recipe, reading
from safety_sb3.experiments.recipe import REFINING_ENVS, Recipe, Refine, Stages, parts_of
from safety_sb3.experiments.recorder import RunRecorder, Watch, best_of, restore_replay
from safety_sb3.experiments.run import (
    BEST,
    CHECKPOINTS,
    MODEL,
    RECIPE,
    REFINED,
    STATE,
    Run,
    State,
    claimed,
    model_file,
    reopen,
    require_unused,
    state_of,
    write_record,
)
from safety_sb3.experiments.stopping import Stop, resume_command
from safety_sb3.files.archive import DamagedError
from safety_sb3.handover import compose_stages
from safety_sb3.refinement.refining import refine, require_refinable
from safety_sb3.registry import REGISTRY
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.tensor_env import TensorVecEnv
from safety_sb3.verify.drivers import NAMED
from safety_sb3.wrappers.stages import running_on, with_handover, within_target


def train(
    recipe: Source,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    time_budget: float | None = None,
    watch: Watch | None = None,
) -> Run:
    """Train as a recipe says, in a new run folder. Ctrl-C and SIGTERM save first, and then take their usual effect.

    Args:
        recipe: A registered name, a YAML file, a mapping or a `Recipe`. Without a seed, one is drawn and recorded.
        out: The folder, which must be empty or not exist.
        overrides: As in `load_recipe`.
        time_budget: Save and return after this many seconds, if the run has not finished by then.
        watch: Called with each row of metrics, as a dict, once it is stored.
    """
    stop, folder = Stop(time_budget), Path(out).expanduser()
    require_unused(folder)
    with reading(recipe, overrides, Recipe) as loaded, _threads(loaded.threads), ExitStack() as stack:
        resolved = resolve(loaded)
        # Before anything is written, so that a recipe that cannot run leaves no folder behind.
        prepared = _prepare(resolved, 0, None, stack, building.new_learner)
        with claimed(folder), stop.holding_signals():
            require_unused(folder)
            resolved.save(folder / RECIPE)
            _go_on(run := Run(folder), stop, watch, prepared)
    return run


def resume(path: str | os.PathLike[str], *, time_budget: float | None = None, watch: Watch | None = None) -> Run:
    """Go on with a run from its newest whole checkpoint, up to its recipe's steps. A finished run is left as it is.

    This runs the code that the run's recipe names, and opens no pickle. An edit of the recipe that the saved learner
    cannot take on is refused.

    Args:
        path: The run folder.
        time_budget: As in `train`.
        watch: As in `train`.
    """
    stop, run = Stop(time_budget), Run(path)
    if run.finished:
        edits.warn_if_edited(run)
    else:
        with claimed(run.path), _threads(run.recipe.threads), stop.holding_signals():
            run.recipe = edits.recipe_to_go_on_with(run)
            for leftover in run.path.rglob(".*.partial"):
                leftover.unlink()
            _go_on(run, stop, watch, None)
    return run


def make_env(recipe: Source, overrides: Overrides = (), n_envs: int | None = None) -> Any:
    """The env on which a recipe is evaluated, within its wrappers.

    Args:
        recipe: As in `train`.
        overrides: As in `load_recipe`.
        n_envs: The number of copies in a batch. Without it, one Gymnasium env.
    """
    return building.user_env(load_recipe(recipe, overrides), n_envs)


def make_learner(recipe: Source, overrides: Overrides = ()) -> Any:
    """The untrained learner of a recipe, on its env, for training or fitting without a run folder.

    Args:
        recipe: As in `train`, without stages.
        overrides: As in `load_recipe`.
    """
    if (loaded := load_recipe(recipe, overrides)).stages is not None:
        raise ContractError("A recipe with stages has two learners, of which the second needs the first. Use train.")
    return building.new_learner(loaded, building.batch_env(loaded, loaded.n_envs))


def resolve(recipe: Recipe) -> Recipe:
    """With a seed, the versions of this installation, and the hashes of its envs' files, unless it asks for none."""
    plugins = {plugin.source: plugin.version for plugin in REGISTRY.accepted}
    installed = {"python": platform.python_version(), **versions(), **plugins}
    seed = secrets.randbelow(2**30) if recipe.seed is None else recipe.seed
    hashes = building.file_hashes(recipe.evaluation.env_kwargs)
    for part in parts_of(recipe):
        hashes |= building.file_hashes(part.env_kwargs, part.wrappers)
    recorded = {} if recipe.file_hashes == {} else hashes or None
    return recipe.model_copy(update={"seed": seed, "versions": installed, "file_hashes": recorded})


@contextmanager
def _threads(count: int) -> Iterator[None]:
    earlier = th.get_num_threads()
    th.set_num_threads(count)
    try:
        yield
    finally:
        th.set_num_threads(earlier)


class _Prepared(NamedTuple):
    model: Any
    eval_env: BatchedEnv | None


def _prepare(
    recipe: Recipe, stage: int, first: Any, stack: ExitStack, make: Callable[[Recipe, BatchedEnv], Any]
) -> _Prepared:
    """A stage's learner, which `make` gives for its recipe and its env. `first` is the finished first stage's."""
    part, outer = parts_of(recipe)[stage], list[building.Wrap]()
    if recipe.stages is not None and stage == 1:
        outer = [partial(with_handover, first=first, threshold=recipe.stages.threshold)]
    elif recipe.stages is not None:
        outer = [within_target if recipe.stages.goal == "reach-and-stay" else running_on]
    env = stack.enter_context(closing(building.batch_env(part, part.n_envs, outer)))
    if part.episode_metrics and isinstance(env, TensorVecEnv):
        raise ContractError("episode_metrics are read from info, which a tensor env lacks. Set tensor: false.")
    episodes = part.evaluation.episodes
    eval_env = stack.enter_context(closing(building.evaluation_env(part, episodes, outer))) if episodes else None
    model = make(part, env)
    if recipe.refine is not None:
        # Now, and not after hours of training.
        require_refinable(model)
    return _Prepared(model, eval_env)


def _go_on(run: Run, stop: Stop, watch: Watch | None, prepared: _Prepared | None) -> None:
    try:
        state = state_of(run)
        while not state.finished:
            with ExitStack() as stack:
                stage, prepared = (0, prepared) if prepared else _next_stage(run, state, stack)
                edits.take_on(run, state)
                write_record(state, run.path / STATE)
                _abandon_later_checkpoints(run, state)
                if prepared and not _train_stage(run, state, stage, stop, watch, prepared):
                    return
            prepared = None
            if stage >= len(parts_of(run.recipe)) - 1:
                if run.recipe.refine is not None:
                    if stop.is_due:
                        return
                    with stop.passing_signals():
                        _refine(run, run.recipe.refine)
                if run.recipe.stages is not None:
                    _compose(run, state, run.recipe.stages)
                state.finished = True
                write_record(state, run.path / STATE)
                with stop.passing_signals():
                    _diagnose(run, state)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = f"{error.strerror}. The last checkpoint is whole: free disk space, and run {resume_command(run.path)}"
        raise OSError(error.errno, advice) from error


def _next_stage(run: Run, state: State, stack: ExitStack) -> tuple[int, _Prepared | None]:
    """The stage to train and its learner, from the newest checkpoint that opens; no learner if all have ended."""
    while True:
        stage = sum(mark.ends_stage for mark in state.checkpoints)
        try:
            with ExitStack() as attempt:
                prepared = _reopened(run, state, stage, attempt)
                stack.push(attempt.pop_all())
                return stage, prepared
        except _UnreadableError as error:
            warnings.warn(f"{error} Going back to the checkpoint before it.", stacklevel=1)
            state.checkpoints.pop()


class _UnreadableError(Exception):
    """The newest checkpoint is damaged or gone, and there is an earlier one."""


def _reopened(run: Run, state: State, stage: int, stack: ExitStack) -> _Prepared | None:
    def opened(path: Path, env: BatchedEnv | None = None) -> Any:
        try:
            return reopen(run, path, env)
        except (DamagedError, FileNotFoundError) as error:
            # Only these: a missing plugin, say, is no reason to give up any progress.
            if len(state.checkpoints) == 1 or path.name != state.checkpoints[-1].file:
                raise
            raise _UnreadableError(error) from error

    def learner(part: Recipe, env: BatchedEnv) -> Any:
        if not state.checkpoints or (mark := state.checkpoints[-1]).stage != stage:
            return building.new_learner(part, env)
        model = building.with_frozen_parts(part, opened(run.path / CHECKPOINTS / mark.file, env))
        if state.recipe is None:
            edits.require_alike(model, part, run.path)
        return model

    before = opened(path) if (path := _final_model(run, state, stage - 1)) else None
    return _prepare(run.recipe, stage, before, stack, learner) if stage < len(parts_of(run.recipe)) else None


def _abandon_later_checkpoints(run: Run, state: State) -> None:
    named = {mark.file for mark in state.checkpoints}
    for path in (run.path / CHECKPOINTS).glob("step_*.zip"):
        if path.name not in named:
            path.replace(path.with_suffix(".abandoned"))


def _final_model(run: Run, state: State, stage: int) -> Path | None:
    ends = [mark.file for mark in state.checkpoints if mark.stage == stage and mark.ends_stage]
    return run.path / CHECKPOINTS / ends[0] if ends else None


def _train_stage(run: Run, state: State, stage: int, stop: Stop, watch: Watch | None, prepared: _Prepared) -> bool:
    model, eval_env = prepared
    if state.checkpoints and (mark := state.checkpoints[-1]).stage == stage:
        restore_replay(model, run.path / CHECKPOINTS / mark.file)
    recorder = RunRecorder(run, state, stage, model, eval_env, stop, watch)
    left = parts_of(run.recipe)[stage].steps - model.num_timesteps
    model.learn(left, callback=recorder, log_interval=None, reset_num_timesteps=False)
    return recorder.close()


def _refine(run: Run, section: Refine) -> None:
    recipe, keywords = run.recipe, section.model_dump()
    if section.nominal not in (None, *NAMED):
        keywords["nominal"] = names.imported(keywords["nominal"])
    with closing(building.evaluation_env(recipe, REFINING_ENVS)) as env:
        model = reopen(run, model_file(run, refined=False))
        refine(model, env, seed=recipe.seed or 0, **recipe.evaluation.endings(), **keywords)
    if model.refinement.is_kept:
        model.save(run.path / REFINED)


def _diagnose(run: Run, state: State) -> None:
    """The run has finished by now, so that stopping this loses nothing else."""
    recipe, model = run.recipe, reopen(run, model_file(run))
    if episodes := recipe.evaluation.episodes:
        # A long run can afford more episodes than it plays at each evaluation.
        episodes = max(episodes, min(run.steps // 5000, 200))
        with closing(building.evaluation_env(recipe, episodes)) as env:
            state.findings = diagnose(model, env, episodes, recipe.seed, max_ep_steps=recipe.evaluation.max_ep_steps)
    else:
        state.findings = list(from_training(model))
    write_record(state, run.path / STATE)


def _compose(run: Run, state: State, stages: Stages) -> None:
    first, last = (_final_model(run, state, stage) for stage in (0, 1))
    assert first is not None, "both stages have ended"
    with closing(building.evaluation_env(run.recipe, 256)) as env:
        for name, second in ((BEST, best_of(run, 1)), (MODEL, last)):
            if second is not None and second.exists():
                models = reopen(run, first), reopen(run, second)
                controller = compose_stages(*models, env, stages.goal, threshold=stages.threshold, seed=run.recipe.seed)
                controller.save(run.path / name)
