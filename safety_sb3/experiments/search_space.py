"""What a sweep tries, as its folder keeps it."""

import itertools
import math
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue

from safety_sb3.errors import ContractError
from safety_sb3.experiments import yaml_file
from safety_sb3.experiments.recipe import Count, Recipe, Whole

Settings = dict[str, Any]
"""Values by dotted key."""


class Plan(BaseModel):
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

    def points(self) -> list[Settings]:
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
