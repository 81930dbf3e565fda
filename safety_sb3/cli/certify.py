"""`safety-sb3 certify`."""

from functools import partial
from typing import Annotated, Any

import typer

import safety_sb3 as s3
from safety_sb3.cli import options


def certify(
    target: options.Target,
    epsilon: Annotated[float, typer.Option(help="The highest share of the certified starts that may fail.")] = 0.01,
    confidence: Annotated[float, typer.Option(help="The probability that the certificate is not wrong.")] = 0.999,
    nominal: options.Nominal = None,
    kind: options.FilterKind = None,
    kappa: options.Kappa = None,
    latch: Annotated[bool, typer.Option("--latch", help="That filter keeps control once it has intervened.")] = False,
    horizon: Annotated[int | None, typer.Option(help="The steps that count; by default the time limit.", min=1)] = None,
    early_end: options.EarlyEnd = None,
    episodes: Annotated[int | None, typer.Option(help="The starts drawn for the proof.", min=1)] = None,
    workers: Annotated[int | None, typer.Option(help="Play on this many Ray workers.", min=1)] = None,
    address: options.Address = None,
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
    from safety_sb3.experiments import building

    chosen = subject.Subject(target, env, env_kwargs, best, trusted)
    path = out or chosen.beside("certificate.json")
    if out is not None:
        options.require_replaceable(out, ".json")
    earlier = s3.Certificate.load(path) if path.exists() else None
    driver = subject.driver(nominal, trusted, kind, kappa)
    envs: Any = partial(building.evaluation_env, chosen.recipe, episodes or 2048)
    certificate = s3.certify(
        chosen.model if driver is None else subject.shield(chosen.model, kind, kappa, latch=latch),
        envs,
        epsilon,
        confidence,
        seed,
        horizon=horizon or chosen.recipe.evaluation.max_ep_steps,
        nominal=driver,
        latch=latch,
        adversary=subject.adversary(adversary, trusted),
        n_episodes=episodes,
        early_end=early_end or chosen.recipe.evaluation.early_end,
        workers=workers,
        address=address,
    )
    kept = ""
    if earlier is not None and earlier != certificate:
        kept = f". The earlier certificate is kept as {options.keep_copy(path)}"
    certificate.save(path)
    options.show(f"{certificate}\n\nWrote {path}{kept}", vars(certificate) | {"file": path}, as_json)
