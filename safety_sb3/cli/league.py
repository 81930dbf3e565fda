"""`safety-sb3 league`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import safety_sb3 as s3
from safety_sb3.cli import options

_MOST_CHECKPOINTS = 5


def league(
    targets: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or model files.")],
    episodes: Annotated[int, typer.Option(help="The episodes for each pairing.", min=1)] = 200,
    out: options.Picture = None,
    env: options.EnvName = None,
    env_kwargs: options.EnvKwargs = None,
    best: options.Best = False,
    max_steps: options.MaxSteps = None,
    seed: options.Seed = 0,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Play every control against every disturbance, on the first game. One run alone plays its own checkpoints."""
    from safety_sb3.cli.subject import Subject

    chosen = [Subject(target, env, env_kwargs, best, trusted) for target in targets]
    agents: dict[str, Any] = {str(one.path): one.model for one in chosen}
    if len(chosen) == 1 and targets[0].is_dir() and not best and (run := chosen[0].run) and run.recipe.stages is None:
        paths = run.checkpoints[::-1]
        spaced = np.unique(np.linspace(0, len(paths) - 1, min(len(paths), _MOST_CHECKPOINTS)).round().astype(int))
        models = [Subject(paths[i], trusted=trusted).model for i in spaced[::-1]]
        agents = {f"step {model.num_timesteps:,}": model for model in models} or agents
    host = next((one for one in chosen if one.model.n_players > 1), chosen[0])
    limit = max_steps or host.recipe.evaluation.max_ep_steps
    board = s3.LeagueEvaluator(host.envs(episodes), episodes, seed, limit).rank(agents)
    if out is not None:
        options.save_picture(board.plot(), out, dpi=150)
    options.show(board, dict(zip(("controls", "disturbances", "scores"), board.ranked(), strict=True)), as_json)
