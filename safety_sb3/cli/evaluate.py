"""`safety-sb3 evaluate`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import safety_sb3 as s3
from safety_sb3.cli import options


def evaluate(
    target: options.Target,
    episodes: Annotated[int, typer.Option(help="The number of episodes from the env's own starts.", min=1)] = 1000,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION=LOW:HIGH:N", help="Fixed starts: N values of an option of reset. May be repeated."
        ),
    ] = None,
    starts: Annotated[
        Path | None, typer.Option(help="Fixed starts: a YAML or JSON list of states, or of options of reset.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option("--plot", help="Draw the fixed starts' results.", callback=options.writable_picture)
    ] = None,
    nominal: options.Nominal = None,
    kind: options.FilterKind = None,
    kappa: options.Kappa = None,
    env: options.EnvName = None,
    env_kwargs: options.EnvKwargs = None,
    best: options.Best = False,
    adversary: options.Adversary = "auto",
    max_steps: options.MaxSteps = None,
    early_end: options.EarlyEnd = None,
    seed: options.Seed = 0,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Play the learned controller, or another behind the certified filter, and say how often it wins."""
    from safety_sb3.cli import subject

    if (sweep and starts) or (picture and not (sweep or starts)):
        raise s3.ContractError("Pass --sweep or --starts, but not both. --plot needs one of them.")
    chosen = subject.Subject(target, env, env_kwargs, best, trusted)
    limit = max_steps or chosen.recipe.evaluation.max_ep_steps
    play: dict[str, Any] = {"adversary": subject.adversary(adversary, trusted), "max_ep_steps": limit}
    play["early_end"] = early_end or chosen.recipe.evaluation.early_end
    if (driver := subject.driver(nominal, trusted, kind, kappa)) is not None and (sweep or starts):
        raise s3.ContractError("Fixed starts are played by the learned controller. Leave --nominal out.")
    if not (sweep or starts):
        played = (
            chosen.model
            if driver is None
            else subject.shield(chosen.model, kind, kappa, certificate=chosen.certificate())
        )
        report = s3.evaluate(played, chosen.envs(episodes), episodes, seed, nominal=driver, **play)
        is_told = chosen.model.learning_mode.is_margin or getattr(chosen.model, "learns_task", False)
        reward = "" if is_told else f"\n{'mean return':<14}{report.mean_return:7.4g}"
        options.show(f"{report}{reward}", report, as_json)
        return
    results = s3.evaluate_starts(
        chosen.model, chosen.single_env, _listed(starts) if starts else _swept(sweep), seed, **play
    )
    if picture is not None:
        options.save_picture(results.plot(), picture)
    options.show(
        results, vars(results) | {"safe_rate": results.safe.mean(), "success_rate": results.won.mean()}, as_json
    )


def _listed(path: Path) -> list[Any]:
    from safety_sb3.experiments import yaml_file

    starts = yaml_file.read(path).data
    if not (isinstance(starts, list) and all(isinstance(start, dict | list) for start in starts)):
        raise s3.ContractError(
            f"{path} does not hold a list of starts. Write a line such as `- [0.5, 0]` or `- {{speed: 1}}` for each."
        )
    return starts


def _swept(texts: list[str] | None) -> list[dict[str, float]]:
    axes = {}
    for text in texts or ():
        name, _, span = text.partition("=")
        try:
            low, high, count = span.split(":")
            axes[name] = np.linspace(float(low), float(high), int(count)).tolist()
        except ValueError as error:
            raise s3.ContractError(f"--sweep {text} is not usable. Write it as load_speed=-1:1:100.") from error
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
