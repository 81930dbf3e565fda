"""Who plays an episode: a controller, and on a game the adversary that the user names."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3._observations import Obs, batch_length, from_user, to_numpy
from safety_sb3.engine.learner import Learner
from safety_sb3.errors import ContractError
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping import game
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.episodes import Watcher
from safety_sb3.stepping.user_normalizer import in_env_units, standardized, statistics_of


def has_disturbance(model: Any, env: BatchedEnv) -> bool:
    """Whether the env's action has entries beyond the model's control."""
    is_box = isinstance(env.action_space, gym.spaces.Box)
    return is_box and get_action_dim(env.action_space) > get_action_dim(model.policy.action_space)


def contests(
    model: Any,
    env: BatchedEnv,
    adversary: Any,
    deterministic: bool = True,
    control: game.Act | None = None,
    only_one: bool = False,
) -> list[game.Act]:
    """The joint policies to play: `control`, or the model's, with each disturbance that `adversary` stands for."""
    if only_one and isinstance(adversary, str) and adversary == "worst":
        raise ContractError("This is played against one adversary, not 'worst'. Pass 'learned', a model or a function.")
    own, *learned = model._own_acts(deterministic, env)
    control = control or own
    name = adversary if isinstance(adversary, str) else "none" if adversary is None else "given"
    dim = get_action_dim(model.policy.action_space)
    if not (has_disturbance(model, env) and (learned or name != "auto" or game.declared_control_dim(env) is not None)):
        model._enter(env, None)
        if name not in ("auto", "none"):
            raise ContractError(f"The env's action has no disturbance for adversary={adversary!r}. Pass a game env.")
        return [control]
    model._enter(env, game.control_dim(env, dim))
    if name in ("learned", "worst") or (name == "auto" and learned):
        opponents = model._archived_disturbances() if name == "worst" else learned
        if not opponents:
            needs = "a two-player model trained with use_leaderboard=True" if name == "worst" else "a two-player model"
            raise ContractError(f"adversary={name!r} needs {needs}. Pass 'none', 'random', a callable or a model.")
        trained, here = (game.split_box(space, dim)[1] for space in (model.action_space, env.action_space))
        if trained != here:
            raise ContractError(
                f"The model's disturbance acts in {trained}, and this game's in {here}, so it would not test this "
                "game. Use best_response_attack, or pass adversary=model to play it as it is."
            )
    else:
        opponents = [game.disturbance(None if name == "auto" else adversary, env, dim)]
    return [game.together(control, opponent) for opponent in opponents]


def with_adversary(control: game.Act, env: BatchedEnv, adversary: Any) -> game.Act:
    """The joint policy of a controller that is no learner. An env that is a game says so, or its adversary does."""
    is_idle = adversary is None or (isinstance(adversary, str) and adversary in ("auto", "none"))
    given = getattr(adversary, "ctrl_action_dim", None)
    if is_idle and game.declared_control_dim(env) is None:
        return control
    return game.together(control, game.disturbance(None if is_idle else adversary, env, game.control_dim(env, given)))


def proposing(nominal: Any) -> game.Act:
    """A user's controller, from observations in the env's units to flat proposals, which are not clipped."""
    if not (callable(nominal) or hasattr(nominal, "predict")):
        raise ContractError(f"A {type(nominal).__name__} is no controller. Pass a model or a function of observations.")
    statistics = None
    if isinstance(nominal, BaseAlgorithm):
        is_ours = isinstance(nominal, Learner)
        statistics = nominal._wrapper_statistics() if is_ours else statistics_of(nominal.get_vec_normalize_env())  # type: ignore[attr-defined]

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
        self._propose, self._raw, self.shield = proposing(nominal), in_env_units(env), shield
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
