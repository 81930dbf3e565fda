"""A run folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from pydantic import ValidationError

from safety_sb3.diagnosis import Finding
from safety_sb3.errors import ContractError
from safety_sb3.experiments import building, names, yaml_file
from safety_sb3.experiments.history import read_rows
from safety_sb3.experiments.reading import validated
from safety_sb3.experiments.recipe import Recipe, Record
from safety_sb3.experiments.stopping import resume_command
from safety_sb3.files.atomic import write_atomically
from safety_sb3.loading import load, load_with_settings

RECIPE, STATE, PLAN, CHECKPOINTS, LOCK = "recipe.yaml", "run.json", "sweep.json", "checkpoints", ".lock"
MODEL, BEST = "model.zip", "best_model.zip"
REFINED = "refined_model.zip"
"""A file of its own, so that the checkpoints, and any certificate for them, stay as they are."""
_Record = TypeVar("_Record", bound=Record)


def write_record(record: Record, path: Path) -> None:
    """Store it as JSON."""
    with write_atomically(path) as file:
        file.write(record.model_dump_json(indent=1).encode())


def read_record(kind: type[_Record], path: Path, remedy: str = "Restore it") -> _Record:
    """What `write_record` stored. The `remedy` is for a damaged file."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        is_later = any("format_version" in problem["loc"] for problem in error.errors())
        cause = "is in a later format. Upgrade safety_sb3" if is_later else f"is damaged. {remedy}"
        raise ContractError(f"{path} {cause}.") from error


class Mark(Record):
    """A checkpoint, and how far the run's history had got with it."""

    file: str
    stage: int
    steps: int
    seconds: float
    rows: int
    ends_stage: bool


class State(Record):
    """What `run.json` holds. It is written after the files that it names."""

    format_version: Literal[1] = 1
    finished: bool = False
    checkpoints: list[Mark] = []
    best: dict[int, tuple[float, float]] = {}
    """For each stage, the rank of the best evaluation."""
    recipe: dict[str, Any] | None = None
    """The recipe that the checkpoints were trained by. Runs of the first release lack it."""
    findings: list[Finding] = []
    """What `diagnose` found as the run finished."""


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Sole use of a folder. The system ends it with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise ContractError(f"Another process is working in {folder}. Wait for it, or stop it first.") from error
    try:
        yield
    finally:
        lock.release()


def require_unused(folder: Path) -> None:
    """Refuse a place that holds anything."""
    if folder.is_file() or any(not _is_leftover(path) for path in folder.glob("*")):
        is_ours = (folder / STATE).exists() or (folder / PLAN).exists()
        go_on = f", or go on there with: {resume_command(folder)}" if is_ours else "."
        raise ContractError(f"{folder} already exists, and is never overwritten. Choose another folder{go_on}")


def _is_leftover(path: Path) -> bool:
    return path.name == LOCK or (path.name.startswith(".") and path.suffix == ".partial")


class Run:
    """A folder that `train` wrote. Its envs are built by the code that its recipe names, so open only runs you trust.

    Args:
        path: The folder.

    Attributes:
        path: The same.
        recipe: The resolved `Recipe`, with its seed and the versions that started it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (file := self.path / RECIPE).is_file():
            cause = f"it has no {RECIPE}" if self.path.exists() else "it does not exist"
            raise ContractError(f"{self.path} is not a run folder: {cause}. Pass the --out folder of train.")
        self.recipe = validated(yaml_file.read(file), Recipe)
        if self.recipe.seed is None or not self.recipe.versions:
            raise ContractError(
                f"{self.path} is not a run folder: train did not write its {RECIPE}. Pass that file to train, "
                "with a new --out."
            )

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def finished(self) -> bool:
        """Whether it has trained for the recipe's steps, and done any refining that the recipe asks for."""
        return state_of(self).finished

    @property
    def findings(self) -> list[Finding]:
        """What `diagnose` found in its model as it finished. A later `refine` does not change them."""
        return state_of(self).findings

    @property
    def steps(self) -> int:
        """The env steps up to its newest checkpoint."""
        return max((mark.steps for mark in state_of(self).checkpoints), default=0)

    @property
    def checkpoints(self) -> list[Path]:
        """Its checkpoints that are still there, oldest first."""
        paths = [self.path / CHECKPOINTS / mark.file for mark in state_of(self).checkpoints]
        return [path for path in paths if path.exists()]

    def metrics(self) -> dict[str, np.ndarray]:
        """The columns of `metrics.csv`, with NaN where a row has no entry."""
        rows = read_rows(self.path)
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: np.array([row.get(key, np.nan) for row in rows]) for key in keys}

    def model(self, best: bool = False, *, trusted: bool = False) -> Any:
        """Its latest model: the refined one, if it has been refined.

        Args:
            best: Take the one with the best evaluation instead.
            trusted: Allows a model with code in it to be opened with pickle, as in `load`. Without it, nothing that
                the folder names is imported or run.
        """
        return load_model(self, model_file(self, best), trusted)

    @cached_property
    def code_settings(self) -> dict[str, dict[str, Any]]:
        # For `reopen`. Kept, since finding them builds an env.
        return building.settings_with_code(self.recipe)

    def make_env(self, n_envs: int | None = None, **env_kwargs: Any) -> Any:
        """The env on which the run is evaluated, within the recipe's wrappers.

        Args:
            n_envs: The number of copies in a batch. Without it, one Gymnasium env.
            env_kwargs: Keywords that replace the recipe's.
        """
        return building.user_env(self.recipe, n_envs, **env_kwargs)


def state_of(run: Run) -> State:
    """How far it has got."""
    if (file := run.path / STATE).exists():
        return read_record(State, file)
    if any((run.path / name).exists() for name in (MODEL, CHECKPOINTS)):
        raise ContractError(f"{file} is missing, so the run's progress is unknown. Restore it.")
    return State()


def model_file(run: Run, best: bool = False, refined: bool = True) -> Path:
    """That of its best model, or of its latest."""
    if refined and not best and (run.path / REFINED).exists():
        return run.path / REFINED
    if not (path := run.path / (BEST if best else MODEL)).exists():
        remedy = "It has had no evaluation." if run.finished else f"Go on with: {resume_command(run.path)}"
        raise ContractError(f"The run has no {path.name} yet. {remedy}")
    return path


def load_model(run: Run, path: Path, trusted: bool) -> Any:
    """One of its models. Unless it is trusted, nothing that the folder names is imported or run."""
    if trusted:
        names.extend_path(run.recipe.python_path)
    return load(path, None, _device(run), trusted=trusted)


def reopen(run: Run, path: Path, env: Any = None) -> Any:
    """For training and scoring, which run the recipe's code anyway. It takes the place of the file's pickle."""
    return load_with_settings(path, env, _device(run), run.code_settings)


def _device(run: Run) -> str:
    return str(run.recipe.hyperparameters.get("device", "auto"))
