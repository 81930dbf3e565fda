"""More learners for safety_sb3, written against its public plugin API alone."""

import sys
from pathlib import Path

import lazy_loader

import safety_sb3 as s3

SAFETY_SB3_API = 1

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


@s3.hookimpl
def safety_sb3_algorithms() -> list[s3.AlgorithmSpec]:
    """The algorithms. They are named and not imported, so that listing them does not import torch."""
    modules = {"IQN": "iqn", "GRPO": "grpo", "DPO": "dpo", "NoveltyDQN": "novelty", "NoveltySAC": "novelty"}
    return [
        *(s3.AlgorithmSpec(name, f"{__name__}.{module}:Abstract{name}") for name, module in modules.items()),
        s3.AlgorithmSpec("DQN", f"{__name__}.max_min:AbstractDQN2P", players=2),
    ]


@s3.hookimpl
def safety_sb3_learners() -> list[s3.LearnerSpec]:
    """Those that learn a task behind their own filter, which only makes sense in one mode."""
    names = "CumulativeGuardedSAC1P", "CumulativeGuardedPPO1P"
    return [s3.LearnerSpec(name, f"{__name__}.guarded:{name}") for name in names]


@s3.hookimpl
def safety_sb3_classes() -> list[s3.ClassSpec]:
    """The replay buffer."""
    return [s3.ClassSpec("PrioritizedReplayBuffer", f"{__name__}.prioritized:PrioritizedReplayBuffer")]


@s3.hookimpl
def safety_sb3_recipes() -> list[s3.RecipeSpec]:
    """A recipe for each method."""
    return [s3.RecipeSpec(path.stem, path) for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))]


# If this package is imported first, safety_sb3 has looked for its hooks before they were defined.
s3.register_plugin(sys.modules[__name__], "zoo")
