"""The hooks that a plugin can implement, and what they return.

A spec names its object as `"module:attribute"`, so that listing it imports nothing. A plugin that is registered
in-process may give the object itself.
"""

from dataclasses import dataclass
from typing import Any

import pluggy

GROUP = "safety_sb3"
API_VERSION = 1

hookimpl = pluggy.HookimplMarker(GROUP)
"""Marks a function of a plugin as a hook."""


@dataclass(frozen=True)
class ModeSpec:
    """A Bellman operator. It is composed with every algorithm.

    Args:
        name: What `mode=` takes, such as `"reach-avoid"`. It must be the Mode's own.
        prefix: The first part of its learners' names, such as `"ReachAvoid"`. It must be the Mode's own.
        target: The `Mode`, as `"module:attribute"`.
    """

    name: str
    prefix: str
    target: Any


@dataclass(frozen=True)
class AlgorithmSpec:
    """An algorithm for one number of players. It is composed with every mode.

    Args:
        name: The middle part of its learners' names, such as `"TQC"`. It must be the class's `algorithm`.
        target: A learner class that sets no `mode`, as `"module:attribute"`.
        players: 1 or 2.
    """

    name: str
    target: Any
    players: int = 1


@dataclass(frozen=True)
class LearnerSpec:
    """A learner that is written out. It takes the place of a composed one of the same name.

    Args:
        name: `{Mode}{Algorithm}{Players}`, such as `"SafetyPPO1P"`.
        target: The class, as `"module:attribute"`.
    """

    name: str
    target: Any


@dataclass(frozen=True)
class EnvSpec:
    """An environment. Importing `safety_sb3` registers it with Gymnasium.

    Args:
        name: Its Gymnasium id, such as `"mine/Ledge-v0"`.
        target: What builds the Gymnasium env from keywords, as `"module:attribute"`.
        max_episode_steps: Its time limit.
        tensor_target: What builds it as a `TensorVecEnv`, for `make_tensor_env`. It is called with `num_envs`,
            `device`, `max_episode_steps` and the user's keywords.
    """

    name: str
    target: Any
    max_episode_steps: int | None = None
    tensor_target: Any = None


@dataclass(frozen=True)
class RecipeSpec:
    """The settings of an experiment, under a name that `safety-sb3 train` takes.

    Args:
        name: Lower-case words, joined by hyphens.
        target: A mapping of settings, as `"module:attribute"`; or the `pathlib.Path` of a YAML file.
    """

    name: str
    target: Any


@dataclass(frozen=True)
class CommandSpec:
    """A subcommand of `safety-sb3`. Its module is imported only when it runs.

    Args:
        name: Lower-case words, joined by hyphens.
        target: A function that Typer can run, or a `typer.Typer` with subcommands, as `"module:attribute"`.
        help: One line for `safety-sb3 --help`.
    """

    name: str
    target: Any
    help: str = ""


@dataclass(frozen=True)
class ClassSpec:
    """A class that a learner's keywords can hold, such as a replay buffer, an optimiser or a features extractor.

    Recipes can then name it, and a checkpoint that uses it loads without pickle.

    Args:
        name: The class's own name, such as `"PrioritizedReplayBuffer"`.
        target: The class, as `"module:attribute"`.
    """

    name: str
    target: Any


Spec = ModeSpec | AlgorithmSpec | LearnerSpec | EnvSpec | RecipeSpec | CommandSpec | ClassSpec
HOOKS: dict[str, type] = {
    "safety_sb3_modes": ModeSpec,
    "safety_sb3_algorithms": AlgorithmSpec,
    "safety_sb3_learners": LearnerSpec,
    "safety_sb3_envs": EnvSpec,
    "safety_sb3_recipes": RecipeSpec,
    "safety_sb3_commands": CommandSpec,
    "safety_sb3_classes": ClassSpec,
}
"""Each hook takes no argument, and returns a list of its kind of spec."""
