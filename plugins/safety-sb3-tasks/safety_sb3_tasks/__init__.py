"""Tasks for safety_sb3: three MuJoCo robots, two quadrotors, a crane and a sliding puzzle, each with a recipe."""

import sys
from pathlib import Path

import safety_sb3 as s3

SAFETY_SB3_API = 1
HOPPER_FILTER = Path(__file__).parent / "trained" / "standing-hopper.zip"
"""A filter for `safety_sb3/Hopper-v0`, which the recipes of stored runs name."""
_FILTERS = ".filter", ".zip"


def trained_filter(task: str) -> "s3.SafetyFilter":
    """A certified filter that comes with this package. Its `certificate` says for which driver and env.

    Args:
        task: `"planar-quadrotor"`, `"quadrotor13"`, `"hopper"`, `"go1"` or `"walking-go1"`.
    """
    files = {
        path.stem: path for path in sorted((Path(__file__).parent / "trained").iterdir()) if path.suffix in _FILTERS
    }
    if task not in files:
        raise s3.ContractError(f"No trained filter is named {task!r}. Choose from {', '.join(files)}.")
    return s3.load_filter(files[task])


@s3.hookimpl
def safety_sb3_envs() -> list[s3.EnvSpec]:
    """The envs. They are named and not imported, so that listing them imports neither torch nor MuJoCo."""
    return [
        s3.EnvSpec("safety_sb3/InvertedPendulum-v0", f"{__name__}.robots:inverted_pendulum", 1000),
        s3.EnvSpec("safety_sb3/Hopper-v0", f"{__name__}.robots:hopper", 1000),
        s3.EnvSpec("safety_sb3/HopperLimits-v0", f"{__name__}.robots:hopper_limits", 1000),
        s3.EnvSpec(
            "safety_sb3/PlanarQuadrotor-v0", f"{__name__}.quadrotor:make", 150, f"{__name__}.quadrotor:make_tensors"
        ),
        s3.EnvSpec(
            "safety_sb3/Quadrotor13-v0", f"{__name__}.quadrotor13:make", 50, f"{__name__}.quadrotor13:make_tensors"
        ),
        s3.EnvSpec("safety_sb3/Go1-v0", f"{__name__}.go1:make", 500, f"{__name__}.go1:make_tensors"),
        s3.EnvSpec("safety_sb3/WalkingGo1-v0", f"{__name__}.walking:make", 500, f"{__name__}.walking:make_tensors"),
        s3.EnvSpec("safety_sb3/Crane-v0", f"{__name__}.crane:make", 200, f"{__name__}.crane:make_tensors"),
        s3.EnvSpec("safety_sb3/Klotski-v0", f"{__name__}.klotski:Klotski", 300, f"{__name__}.klotski_batch:Klotskis"),
        s3.EnvSpec("safety_sb3/HalfCheetahVelocity-v0", f"{__name__}.velocity:half_cheetah", 1000),
        s3.EnvSpec("safety_sb3/HopperVelocity-v0", f"{__name__}.velocity:hopper", 1000),
        s3.EnvSpec("safety_sb3/Walker2dVelocity-v0", f"{__name__}.velocity:walker", 1000),
    ]


@s3.hookimpl
def safety_sb3_recipes() -> list[s3.RecipeSpec]:
    """A recipe for each."""
    return [s3.RecipeSpec(path.stem, path) for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))]


# If this package is imported first, safety_sb3 has looked for its hooks before they were defined.
s3.register_plugin(sys.modules[__name__], "tasks")
