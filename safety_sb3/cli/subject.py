"""What a command works on: a model, and the env that goes with it."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch as th

import safety_sb3 as s3
from safety_sb3.experiments import building, certified, names
from safety_sb3.experiments.reading import assignment
from safety_sb3.experiments.run import load_model, model_file


class Subject:
    """A run folder or a model file, with the options that choose its env. A model in a run folder has the run's."""

    def __init__(
        self,
        path: Path,
        env: str | None = None,
        env_kwargs: list[str] | None = None,
        best: bool = False,
        trusted: bool = False,
        refined: bool = True,
    ) -> None:
        # Networks this small only lose time to more threads.
        th.set_num_threads(1)
        self.path, self._env, self._env_kwargs, self._best, self._trusted = path, env, env_kwargs, best, trusted
        self.run = certified.run_of(path)
        if best and not path.is_dir():
            raise s3.ContractError(f"--best chooses among a run's models, and {path} is a file. Leave it out.")
        self._refined = refined

    @cached_property
    def model(self) -> Any:
        if self.run is None:
            return s3.load(self.path, trusted=self._trusted)
        return load_model(self.run, self._file, self._trusted)

    @property
    def _file(self) -> Path:
        return model_file(self.run, self._best, self._refined) if self.run and self.path.is_dir() else self.path

    @cached_property
    def recipe(self) -> s3.Recipe:
        """One whose evaluation env is the env to use."""
        if self._env is None and self.run is None:
            raise s3.ContractError(f"{self.path} is in no run folder, so its env is unknown. Name it with --env.")
        return with_keywords(recipe_of_env(self._env) if self._env else self.run.recipe, self._env_kwargs)  # type: ignore[union-attr]

    def envs(self, n_episodes: int) -> Any:
        """A batch on which to play that many episodes."""
        return building.evaluation_env(self.recipe, n_episodes)

    def single_env(self) -> Any:
        """One Gymnasium env."""
        return building.user_env(self.recipe, None)

    def certificate(self, file: Path | None = None, or_usual: bool = True) -> s3.Certificate | None:
        """The one in `file`, or else the one that `certify` left beside the model, if there is one."""
        usual = self.beside(certified.CERTIFICATE)
        file = file or (usual if or_usual and usual.exists() else None)
        return None if file is None else s3.Certificate.load(file, self.model)

    def beside(self, name: str) -> Path:
        """Where a file that belongs to the model goes."""
        return certified.beside(self._file, name, self.run is not None)


def recipe_of_env(env: str) -> s3.Recipe:
    """For a recipe, a Gymnasium id or a factory."""
    if Path(env).is_file() or env.lower() in s3.list_recipes():
        return s3.load_recipe(env)
    names.extend_path([str(Path.cwd())])
    names.env_maker(env)
    return s3.Recipe(learner="SafetyPPO1P", env=env, steps=1)


def with_keywords(recipe: s3.Recipe, texts: list[str] | None) -> s3.Recipe:
    """The recipe with further keywords for its evaluation env."""
    names.extend_path(recipe.python_path)
    return names.with_evaluation_keywords(recipe, dict(map(assignment, texts or ())))


def player(name: str, own_names: tuple[str, ...], trusted: bool) -> Any:
    """One of `own_names` as it is, or the function `module:attribute`, or the model of a run or a file."""
    if name in own_names:
        return name
    if names.names_code(name):
        names.extend_path([str(Path.cwd())])
        return names.imported(name)
    if not Path(name).exists():
        raise s3.ContractError(f"{name!r} is unknown. Pass {', '.join(own_names)}, module:function, a run or a model.")
    return Subject(Path(name), trusted=trusted).model


def driver(name: str | None, trusted: bool, *filter_options: Any) -> Any:
    """What `--nominal` stands for. The options that describe a filter need it."""
    if name is None and any(option is not None for option in filter_options):
        raise s3.ContractError("The filter's options need a driver. Name one with --nominal.")
    return None if name is None else player(name, ("random", "hostile"), trusted)


def shield(
    model: Any, kind: str | None, kappa: float | None, threshold: float | None = None, **settings: Any
) -> s3.SafetyFilter:
    """The filter that `--filter` and `--kappa` stand for. Without them, the certificate's, or else a value filter."""
    certified = getattr(settings.get("certificate"), "filter", None)
    if kind == "value" and kappa is not None:
        raise s3.ContractError("--kappa is a setting of the barrier filter. Leave it out, or pass --filter barrier.")
    if kind == "barrier" or kappa is not None or (kind is None and certified == "BarrierFilter"):
        return s3.BarrierFilter(model, threshold, **settings, **({} if kappa is None else {"kappa": kappa}))
    return s3.ValueFilter(model, threshold, **settings)


def adversary(name: str, trusted: bool) -> Any:
    """What `--adversary` stands for."""
    return player(name, ("auto", "none", "random", "learned", "worst"), trusted)
