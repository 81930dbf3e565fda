"""What the library itself offers, through the hooks that any plugin has."""

from pathlib import Path

from safety_sb3.modes import BUILT_IN
from safety_sb3.registry.hookspecs import (
    AlgorithmSpec,
    CommandSpec,
    EnvSpec,
    LearnerSpec,
    ModeSpec,
    RecipeSpec,
    hookimpl,
)

_ALGORITHMS = {
    "PPO1P": "ppo_1p:AbstractPPO1P",
    "SAC1P": "sac_1p:AbstractSAC1P",
    "A2C1P": "a2c:AbstractA2C",
    "DQN1P": "dqn:AbstractDQN",
    "PPO2P": "ppo_2p:AbstractPPO2P",
    "SAC2P": "sac_2p:AbstractSAC2P",
}


@hookimpl
def safety_sb3_modes() -> list[ModeSpec]:
    """Safety, ReachAvoid and Cumulative."""
    return [ModeSpec(mode.name, mode.prefix, mode) for mode in BUILT_IN.values()]


@hookimpl
def safety_sb3_algorithms() -> list[AlgorithmSpec]:
    """The Abstract classes that can run."""
    return [AlgorithmSpec(key[:-2], f"safety_sb3.{target}", int(key[-2])) for key, target in _ALGORITHMS.items()]


@hookimpl
def safety_sb3_learners() -> list[LearnerSpec]:
    """Every built-in mode with every built-in algorithm."""
    return [
        LearnerSpec(mode.prefix + suffix, f"safety_sb3.{target.split(':')[0]}:{mode.prefix}{suffix}")
        for mode in BUILT_IN.values()
        for suffix, target in _ALGORITHMS.items()
    ]


@hookimpl
def safety_sb3_envs() -> list[EnvSpec]:
    """The reference problems."""
    return [
        EnvSpec(f"safety_sb3/{name}-v0", f"safety_sb3.envs:{maker}", steps, f"safety_sb3.envs:{maker}_tensors")
        for name, maker, steps in [
            ("DoubleIntegrator", "_cart", 200),
            ("Dubins", "_car", 200),
            ("Air3D", "_planes", 50),
            ("Bicycle5D", "_bicycle", 200),
        ]
    ]


@hookimpl
def safety_sb3_commands() -> list[CommandSpec]:
    """The subcommands of `safety-sb3`."""
    commands = [
        ("demo", "demo:demo", "Protect a pilot that overshoots, and draw the result."),
        ("protect", "training:protect", "Make a certified filter for a driver, as a recipe says."),
        ("check-env", "check_env:check_env", "Say what is off in an env."),
        ("train", "training:train", "Train as a recipe says, in a new run folder."),
        ("resume", "training:resume", "Go on with a run, a sweep or protect."),
        ("refine", "refine:refine", "Improve a controller, and fit its value to rollouts."),
        ("evaluate", "evaluate:evaluate", "Say how often a controller wins, and was wrongly sure to."),
        ("certify", "certify:certify", "Find a threshold above which few starts fail."),
        ("export", "export:export", "Write a filter or a controller as an ONNX graph."),
        ("plot", "plot:plot", "Draw a value, its reliability, or episodes."),
        ("league", "league:league", "Play controls against disturbances."),
        ("compare", "plot:compare", "Plot runs over their seeds."),
        ("sweep", "training:sweep", "Train over seeds, a grid or a search, on Ray Tune."),
        ("list", "listing:learners", "Show every learner, and where it comes from."),
        ("plugins", "listing:plugins", "Show the plugins with their envs and recipes."),
    ]
    return [CommandSpec(name, f"safety_sb3.cli.{target}", text) for name, target, text in commands]


@hookimpl
def safety_sb3_recipes() -> list[RecipeSpec]:
    """A tuned recipe for each reference problem."""
    return [RecipeSpec(path.stem, path) for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))]
