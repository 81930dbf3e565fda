"""Who plays an episode: a controller, and on a game the adversary that the user names."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3._observations import Obs, batch_length, from_user, to_numpy
from safety_sb3.controller import Controller, as_controller, controls, disturbances, opponent, require_spaces, values
from safety_sb3.errors import ContractError
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping import game
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.arena import arena
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.episodes import Watcher
from safety_sb3.stepping.user_normalizer import Statistics, in_env_units, standardized, statistics_of


class Contest:
    """A model that is ready to be played on an env."""

    def __init__(self, model: Any, env: BatchedEnv, deterministic: bool = True) -> None:
        self.env, self._name = env, type(model).__name__
        self.controller: Controller = model.as_controller().for_env(env, deterministic)
        self.has_disturbance = game.has_disturbance(self.controller.action_space, env.action_space)
        # Only in a margin mode does the value's sign claim anything.
        self.value = partial(values, self.controller) if self.controller.mode.is_margin else None

    def against(self, adversary: Any, control: game.Act | None = None, only_one: bool = False) -> list[game.Act]:
        """The joint policies to play: `control`, or the model's, with each disturbance that `adversary` stands for."""
        name = adversary if isinstance(adversary, str) else "none" if adversary is None else "given"
        if only_one and name == "worst":
            raise ContractError(
                "This is played against one adversary, not 'worst'. Pass 'learned', a model or a function."
            )
        model, env, own = self.controller, self.env, self.controller.disturbance_space
        control = control or partial(controls, model)
        if not (self.has_disturbance and (own or name != "auto" or game.declared_control_dim(env) is not None)):
            require_spaces(model, env, env.action_space)
            if own is None:
                game.refuse_game(env, self._name)
            if name not in ("auto", "none"):
                raise ContractError(
                    f"The env's action has no disturbance for adversary={adversary!r}. Pass a game env."
                )
            return [control]
        dim = game.control_dim(env, get_action_dim(model.action_space))
        controlled, here = game.split_box(env.action_space, dim)
        require_spaces(model, env, controlled)
        if name not in ("learned", "worst") and not (name == "auto" and own):
            return [game.together(control, opponent(None if name == "auto" else adversary, env, dim))]
        opponents = model.past_disturbances() if name == "worst" else [partial(disturbances, model)]
        if not (own and opponents):
            needs = "a two-player model trained with use_leaderboard=True" if name == "worst" else "a two-player model"
            raise ContractError(f"adversary={name!r} needs {needs}. Pass 'none', 'random', a callable or a model.")
        if own != here:
            raise ContractError(
                f"The model's disturbance acts in {own}, and this game's in {here}, so it would not test this "
                "game. Use best_response_attack, or pass adversary=model to play it as it is."
            )
        return [game.together(control, one) for one in opponents]


@contextmanager
def contest(
    user: str, model: Any, env: AnyEnv, n_episodes: int, seed: int | None, deterministic: bool = True
) -> Iterator[Contest]:
    """The model on the env, which is given back as it was. `user` names the tool, for its refusals."""
    with arena(env, n_episodes, as_controller(model, user).statistics, seed) as batch:
        yield Contest(model, batch, deterministic)


def with_adversary(control: game.Act, env: BatchedEnv, adversary: Any) -> game.Act:
    """The joint policy of a controller that is no learner. An env that is a game says so, or its adversary does."""
    is_idle = adversary is None or (isinstance(adversary, str) and adversary in ("auto", "none"))
    given = getattr(adversary, "ctrl_action_dim", None)
    if is_idle and game.declared_control_dim(env) is None:
        return control
    return game.together(control, opponent(None if is_idle else adversary, env, game.control_dim(env, given)))


def statistics_behind(model: Any) -> Statistics | None:
    """Those of the normalising wrapper whose observations a learner's, or a stock SB3 model's, `predict` expects."""
    if hasattr(model, "as_controller"):
        return model.as_controller().statistics
    return statistics_of(model.get_vec_normalize_env()) if isinstance(model, BaseAlgorithm) else None


def proposing(nominal: Any, space: spaces.Space | None = None) -> game.Act:
    """A user's controller, from observations in the env's units to flat proposals, which need not be in bounds.

    Given the `space` of a control, `"random"` draws from it uniformly at each step.
    """
    if isinstance(nominal, str) and nominal == "random" and space is not None:
        units = ActionUnits(space, th.device("cpu"))
        return lambda obs: units.from_unit(units.uniform(batch_length(obs))).float()
    if isinstance(nominal, Controller):
        return partial(controls, nominal.eval())
    if not (callable(nominal) or hasattr(nominal, "predict")):
        raise ContractError(f"A {type(nominal).__name__} is no controller. Pass a model or a function of observations.")
    statistics = statistics_behind(nominal)

    def act(obs: Obs) -> th.Tensor:
        given, n = to_numpy(standardized(obs, statistics)), batch_length(obs)
        actions = nominal.predict(given, deterministic=True)[0] if hasattr(nominal, "predict") else nominal(given)
        if np.shape(actions := from_user(actions))[:1] != (n,):
            raise ContractError(f"{n} observations got actions of shape {np.shape(actions)}. Give a row for each.")
        return th.tensor(np.reshape(actions, (n, -1)), dtype=th.float32)

    return act


class Driver(Watcher):
    """A user's controller in an arena, behind a filter or not. It opens the latch when an episode begins."""

    def __init__(self, nominal: Any, shield: SafetyFilter | None, env: BatchedEnv) -> None:
        self._propose = proposing(nominal, None if shield is None else shield.controller.action_space)
        self._raw, self.shield = in_env_units(env), shield
        self.intervened = np.zeros(env.num_envs, bool)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self.intervened[envs] = False
        return envs

    def act(self, obs: Obs) -> th.Tensor:
        """The controls that get through."""
        proposals = self._propose(raw := self._raw(obs))
        if self.shield is None:
            return proposals
        actions, self.intervened = self.shield._filter(raw, proposals, self.intervened & self.shield.latch)
        return th.as_tensor(actions, dtype=th.float32).reshape(len(actions), -1)
