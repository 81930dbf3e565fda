"""What a recipe holds."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from safety_sb3.experiments import yaml_file
from safety_sb3.files.atomic import write_atomically
from safety_sb3.registry import REGISTRY

FORMAT_VERSION = 1
REFINING_ENVS = 1024
"""The copies on which a run is refined, if its env has a tensor form."""


def _plain_count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number. Give a whole number.")
    number = yaml_file.as_number(value.strip()) if isinstance(value, str) else value
    if isinstance(number, yaml_file.MaybeThousands):
        raise ValueError(number.doubt)
    return value if number is None else number


def learner_name(name: Any) -> Any:
    """In its own letter case. An unknown one is left as it is, so that a run can be read without its plugin."""
    return {known.lower(): known for known in REGISTRY.catalogue().learners}.get(str(name).strip().lower(), name)


Count = Annotated[int, Field(ge=1), BeforeValidator(_plain_count)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_plain_count)]
Seed = Annotated[Whole, Field(lt=2**31)]
Share = Annotated[float, Field(gt=0, lt=1)]
Effort = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LearnerName = Annotated[str, BeforeValidator(learner_name)]
Keywords = dict[str, JsonValue]
Reduction = Literal["last", "sum", "mean", "min", "max"]


class Record(BaseModel):
    """Data that can be stored as JSON. pydantic would otherwise write an infinite setting as null."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class Section(Record):
    """A mapping with known keys. A key without a value is one that was left out."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Evaluation(Section):
    """How a run is evaluated as it goes."""

    every: Count | None = None
    episodes: Whole = 100
    max_ep_steps: Count | None = None
    early_end: Literal["safe", "failure"] | None = None
    env_kwargs: Keywords = {}

    def endings(self) -> dict[str, Any]:
        """The keywords that say when an episode ends, and what that means."""
        return {"max_ep_steps": self.max_ep_steps, "early_end": self.early_end}


class WarmStart(Section):
    """The model that a run takes its first weights from."""

    model: str
    parts: list[str] | None = None
    freeze: list[str] = []


class Refine(Section):
    """The keywords of `refine`, which then follows training."""

    nominal: str | None = None
    risk: Share | None = None
    effort: Effort = 1.0
    steps: Count | None = None
    improve: bool = True
    width: Count | None = None


class Stage(Section):
    """What one stage has of its own."""

    learner: LearnerName
    steps: Count | None = None
    n_envs: Count | None = None
    env_kwargs: Keywords = {}
    wrappers: list[JsonValue] | None = None
    hyperparameters: Keywords = {}


class Stages(Section):
    """A two-stage problem."""

    goal: Literal["reach-and-stay", "reach-always-avoid"]
    first: Stage
    second: Stage
    threshold: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


class RecipeFile(Section):
    """What is a file of its own."""

    format_version: Whole = FORMAT_VERSION

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this version reads recipe format {FORMAT_VERSION}, not {version}. Upgrade safety_sb3.")
        return version

    def to_dict(self) -> dict[str, Any]:
        """The recipe as plain data, without the keys that are unset."""
        return self.model_dump(exclude_none=True)

    def to_yaml(self) -> str:
        """The recipe as text, which `load_recipe` reads back as it is."""
        return yaml_file.dump(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as YAML.

        Args:
            path: The file to write.
        """
        with write_atomically(path) as file:
            file.write(self.to_yaml().encode())


class ProtectionRecipe(RecipeFile):
    """The arguments of `protect`."""

    env: str
    env_kwargs: Keywords = {}
    wrappers: list[JsonValue] = []
    n_envs: Count | None = None
    driver: str
    limits: dict[str, str] = {}
    log: str | None = None
    epsilon: Share = 0.01
    confidence: Share = 0.999
    budget: Count | None = None
    early_end: Literal["safe", "failure"] | None = None
    workers: Count = 1
    seed: Seed | None = None
    horizon: Count | None = None
    effort: Effort = 1.0
    max_flash: Count | None = None
    max_instructions: Count | None = None
    deadline: float | None = None
    python_path: list[str] = []


class Recipe(RecipeFile):
    """The validated settings of an experiment, as `load_recipe` returns them. [Recipes](../recipes.md) has the keys."""

    learner: LearnerName | None = None
    env: str
    env_kwargs: Keywords = {}
    wrappers: list[JsonValue] = []
    n_envs: Count = 1
    tensor: bool | None = None
    one_simulator: bool | None = None
    steps: Count
    seed: Seed | None = None
    checkpoint_every: Count | None = None
    threads: Count = 1
    hyperparameters: Keywords = {}
    episode_metrics: dict[str, Reduction] = {}
    evaluation: Evaluation = Evaluation()
    warm_start: WarmStart | None = None
    refine: Refine | None = None
    stages: Stages | None = None
    python_path: list[str] = []
    versions: dict[str, str] = {}
    file_hashes: dict[str, str] | None = None

    @field_validator("episode_metrics", mode="before")
    @classmethod
    def _last_by_default(cls, names: Any) -> Any:
        is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
        return dict.fromkeys(names, "last") if is_list else names

    @field_validator("refine", mode="before")
    @classmethod
    def _on_or_off(cls, section: Any) -> Any:
        return {} if section is True else None if section is False else section

    @model_validator(mode="after")
    def _has_one_learner(self) -> Self:
        if self.stages is None and self.learner is None:
            raise ValueError("the key 'learner' is missing. Add it, as in `learner: SafetySAC1P`.")
        if self.stages is not None and (self.learner or self.warm_start):
            raise ValueError("with 'stages', each stage names its learner. Remove 'learner' and 'warm_start'.")
        if self.stages is not None and (self.stages.first.steps is None) != (self.stages.second.steps is None):
            raise ValueError(
                "only one stage has 'steps'. Give them for both, or for neither to split the steps evenly."
            )
        if self.stages is not None and self.refine is not None:
            raise ValueError("'refine' is for one learner, not for 'stages'. Remove it.")
        if self.one_simulator and (self.stages is not None or self.evaluation.env_kwargs):
            raise ValueError("'one_simulator' builds the env only once. Remove 'stages' and 'evaluation.env_kwargs'.")
        if self.stages is not None and self.steps < 2:
            raise ValueError("two stages need at least 2 'steps'. Give more.")
        return self


def parts_of(recipe: Recipe) -> list[Recipe]:
    """A recipe of one learner for each stage. The run's steps are shared in proportion to the stages' own."""
    if (stages := recipe.stages) is None:
        return [recipe]
    one, two = stages.first.steps or 1, stages.second.steps or 1
    first_steps = min(max(round(recipe.steps * one / (one + two)), 1), recipe.steps - 1)
    return [
        recipe.model_copy(
            update=stage.model_dump(exclude_none=True)
            | {
                "steps": steps,
                "stages": None,
                "env_kwargs": recipe.env_kwargs | stage.env_kwargs,
                "hyperparameters": recipe.hyperparameters | stage.hyperparameters,
            }
        )
        for stage, steps in ((stages.first, first_steps), (stages.second, recipe.steps - first_steps))
    ]
