"""`safety-sb3 certify`."""

from typing import Annotated

import typer

import safety_sb3 as s3
from safety_sb3.cli import options


def certify(
    target: options.Target,
    epsilon: Annotated[float, typer.Option(help="The highest share of the certified starts that may fail.")] = 0.01,
    confidence: Annotated[float, typer.Option(help="The probability that the certificate is not wrong.")] = 0.999,
    nominal: Annotated[
        str | None,
        typer.Option(help="Certify a filter in front of this controller: random, module:function, a run or a model."),
    ] = None,
    latch: Annotated[bool, typer.Option("--latch", help="That filter keeps control once it has intervened.")] = False,
    horizon: Annotated[int | None, typer.Option(help="The steps that count; by default the time limit.", min=1)] = None,
    episodes: Annotated[int | None, typer.Option(help="The starts drawn for the proof.", min=1)] = None,
    out: options.Beside = None,
    env: options.EnvName = None,
    env_kwargs: options.EnvKwargs = None,
    best: options.Best = False,
    adversary: options.Adversary = "auto",
    seed: options.Seed = 0,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
) -> None:
    """Find a threshold of the value above which few starts fail, and save the certificate."""
    from safety_sb3.cli import subject

    chosen = subject.Subject(target, env, env_kwargs, best, trusted)
    path = out or chosen.beside("certificate.json")
    if out is not None:
        options.require_replaceable(out, ".json")
    earlier = s3.Certificate.load(path) if path.exists() else None
    driver = None if nominal is None else subject.player(nominal, ("random",), trusted)
    certificate = s3.certify(
        chosen.model,
        chosen.envs(episodes or 2048),
        epsilon,
        confidence,
        seed,
        horizon=horizon or chosen.recipe.evaluation.max_ep_steps,
        nominal=driver,
        latch=latch,
        adversary=subject.adversary(adversary, trusted),
        n_episodes=episodes,
    )
    kept = ""
    if earlier is not None and earlier != certificate:
        backup = options.numbered(path)
        earlier.save(backup)
        kept = f". The earlier certificate is kept as {backup}"
    certificate.save(path)
    options.show(f"{certificate}\n\nWrote {path}{kept}", vars(certificate) | {"file": path}, as_json)
