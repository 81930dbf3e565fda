"""The algorithms of sb3-contrib for safety_sb3, in every mode. Each runs its own `train`."""

from pathlib import Path

import safety_sb3 as s3

SAFETY_SB3_API = 1


@s3.hookimpl
def safety_sb3_algorithms() -> list[s3.AlgorithmSpec]:
    """The algorithms. They are named and not imported, so that listing them does not import torch."""
    modules = {"TQC": "tqc", "QRDQN": "qrdqn", "TRPO": "trpo", "MaskablePPO": "maskable_ppo"}
    modules |= {"RecurrentPPO": "recurrent_ppo", "CrossQ": "crossq"}
    return [s3.AlgorithmSpec(name, f"{__name__}.{module}:Abstract{name}") for name, module in modules.items()]


@s3.hookimpl
def safety_sb3_recipes() -> list[s3.RecipeSpec]:
    """Recipes for RecurrentPPO and CrossQ."""
    return [s3.RecipeSpec(path.stem, path) for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))]
