"""`safety-sb3 logs`."""

import itertools
import json
import pkgutil
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import typer

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3_logs import options
from safety_sb3_logs.files import LogFile
from safety_sb3_logs.options import AsJson, Decimal, Encoding, Seed
from safety_sb3_logs.robot_commands import convert

app = typer.Typer()
app.command()(convert)

File = Annotated[Path, typer.Argument(metavar="FILE", help="A log, as CSV or NPZ.")]


def _require_replaceable(out: Path, entry: str, kind: str) -> None:
    """Only a zip with this entry is overwritten."""
    if out.exists() and not (zipfile.is_zipfile(out) and zipfile.Path(out, entry).exists()):
        raise s3.ContractError(f"{out} exists and is no {kind}. Choose another --out.")


@app.command()
def inspect(file: File, decimal: Decimal = None, as_json: AsJson = False, encoding: Encoding = "utf-8") -> None:
    """Print a log's episodes, columns and ranges. Notes on how it was read go to standard error."""
    log = options.read(LogFile(file, decimal, encoding))
    typer.echo(json.dumps(log.summary(), indent=1) if as_json else str(log))


@app.command()
def collect(
    env: Annotated[str, typer.Argument(help="A Gymnasium id, module:factory, or a run folder whose env to use.")],
    out: Annotated[Path, typer.Option(help="The log, as .csv or .npz. If it exists, it is added to.", dir_okay=False)],
    steps: Annotated[int, typer.Option(help="The transitions to log.", min=1)] = 10_000,
    controller: Annotated[str, typer.Option(help="random, module:function, a run folder or a model.")] = "random",
    shield: Annotated[
        Path | None, typer.Option("--filter", help="A saved filter, a run or a model that guards it.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="For its value filter; by default it is as certified.")
    ] = None,
    env_kwargs: Annotated[
        list[str] | None,
        typer.Option("--env-kwarg", metavar="KEY=VALUE", help="A keyword of the env. May be repeated."),
    ] = None,
    max_steps: Annotated[int | None, typer.Option(help="End episodes after this many steps.", min=1)] = None,
    early_end: Annotated[str | None, typer.Option(help="safe, if an ending with g >= 0 is no failure.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default each call plays other episodes.", min=0)] = None,
    decimal: Decimal = None,
    encoding: Encoding = "utf-8",
    trusted: options.Trusted = False,
) -> None:
    """Record transitions from an env and a controller, after those that the log already has."""
    options.one_thread()
    if (file := LogFile(out, decimal, encoding)).has_content:
        # Before the plant is run for nothing.
        options.read(file)
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()
    guard = None if shield is None else _guard(shield, threshold, trusted)

    def keep(new: Any) -> None:
        try:
            whole = file.add(new)
        except (s3.ContractError, OSError) as error:
            logs.add_to_log(spare := out.with_stem(f"{out.stem}-{time.time_ns()}"), new)
            raise s3.ContractError(f"{error} The new episodes are in {spare}.") from error
        guarded = "" if guard is None else f", of which the filter chose {guard.intervention_rate:.0%}"
        typer.echo(f"Added {new.n_transitions} transitions{guarded}. {out} now holds:\n{whole}")

    plant = _env(env, env_kwargs or [])
    settings: dict[str, Any] = {"shield": guard, "max_ep_steps": max_steps, "early_end": early_end, "keep": keep}
    logs.collect(plant, _controller(controller, trusted), steps, seed, **settings)


def _guard(path: Path, threshold: float | None, trusted: bool) -> Any:
    if threshold is None:
        return s3.load_filter(path, trusted=trusted)
    return s3.ValueFilter(options.model(path, trusted), threshold)


def _controller(name: str, trusted: bool) -> Any:
    if name == "random" or Path(name).exists():
        return name if name == "random" else options.model(Path(name), trusted)
    if ":" not in name:
        raise s3.ContractError(f"{name!r} is no controller. Pass random, module:function, a run folder or a model.")
    sys.path.append(str(Path.cwd()))
    return pkgutil.resolve_name(name)


def _env(name: str, keywords: list[str]) -> Any:
    base: Any = s3.Run(name).recipe if Path(name).is_dir() else {"learner": "SafetyPPO1P", "env": name, "steps": 1}
    return s3.make_env(base, [f"evaluation.env_kwargs.{text}" for text in keywords])


@app.command()
def fit(
    file: File,
    out: Annotated[Path, typer.Option(help="The simulator's file.", dir_okay=False)] = Path("simulator.npz"),
    method: Annotated[str, typer.Option(help="gp (nearest-neighbour Gaussian process) or ensemble (networks).")] = "gp",
    bounds: Annotated[
        list[str] | None,
        typer.Option("--action", metavar="LOW:HIGH", help="Once for each action's bounds; by default as logged."),
    ] = None,
    discrete: Annotated[int | None, typer.Option(metavar="N", help="The action is one of 0 to N - 1.", min=2)] = None,
    decimal: Decimal = None,
    seed: Seed = 0,
    as_json: AsJson = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Fit a simulator to a log, and report its held-out error. Recipes use it as the env safety_sb3/Learned-v0."""
    options.one_thread()
    _require_replaceable(out, "simulator_format.npy", "simulator")
    space = gym.spaces.Discrete(discrete) if discrete else _box(bounds) if bounds else None
    simulator = logs.fit(options.read(LogFile(file, decimal, encoding)), method, action_space=space, seed=seed)
    if out.exists():
        # A run may have been trained on it.
        spare = next(path for n in itertools.count(1) if not (path := out.with_stem(f"{out.stem}.{n}")).exists())
        with out.open("rb") as earlier, s3.write_atomically(spare) as copy:
            shutil.copyfileobj(earlier, copy)
        typer.echo(f"Note: the earlier simulator is kept as {spare}.", err=True)
    simulator.save(out)
    data = {"file": str(out), "method": method, "errors": simulator.errors, "limit": simulator.limit}
    typer.echo(json.dumps(data, indent=1) if as_json else f"{simulator}\n\nWrote {out}")


def _box(bounds: list[str]) -> gym.spaces.Box:
    try:
        low, high = np.array([text.split(":") for text in bounds], np.float32).T
        return gym.spaces.Box(low, high)
    except ValueError as error:
        raise s3.ContractError(f"--action {' '.join(bounds)} is not usable. Write each as --action=-1:1.") from error


@app.command()
def clone(
    file: File,
    recipe: Annotated[str, typer.Argument(help="The recipe whose learner's actor is fitted.")],
    out: Annotated[Path, typer.Option(help="The model's file.", dir_okay=False)] = Path("clone.zip"),
    updates: Annotated[int, typer.Option(help="The steps of Adam.", min=1)] = 3000,
    decimal: Decimal = None,
    seed: Seed = 0,
    encoding: Encoding = "utf-8",
) -> None:
    """Fit the actor of a recipe's learner to a log's actions, as a warm start."""
    options.one_thread()
    _require_replaceable(out, "safety_sb3.json", "model")
    log = options.read(LogFile(file, decimal, encoding))
    model = s3.make_learner(recipe, {"seed": seed, "warm_start": None})
    error = logs.clone(model, log, updates, seed)
    model.save(out)
    typer.echo(f"The error on the log is {error:.3g}. Wrote {out}; give it to train as warm_start.model={out}")
