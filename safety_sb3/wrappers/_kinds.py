"""The two kinds of env that the wrapping functions take."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeAlias

import gymnasium as gym
import torch as th

from safety_sb3._observations import Obs, choose_rows, map_parts
from safety_sb3.errors import ContractError
from safety_sb3.shield.provenance import CHANGES, describe_call
from safety_sb3.stepping.batching import layers
from safety_sb3.stepping.foreign import refuse_bare_simulator
from safety_sb3.stepping.game import split
from safety_sb3.stepping.margins import as_column, as_names, as_table
from safety_sb3.stepping.reward_wrappers import gym_wrappers
from safety_sb3.tensor_env import TensorVecEnv

Wrappable: TypeAlias = gym.Env | TensorVecEnv | str
_Arguments = ParamSpec("_Arguments")


def opened(env: Wrappable) -> gym.Env | TensorVecEnv:
    """The env, which is built if it is an id."""
    refuse_bare_simulator(env := gym.make(env) if isinstance(env, str) else env)
    if not isinstance(env, Wrappable):
        raise ContractError(
            f"A {type(env).__name__} cannot be wrapped. Pass a Gymnasium env, its id or a TensorVecEnv; for a vector "
            "env, wrap each env before it is vectorised."
        )
    return env


def wrappers_of(env: gym.Env | TensorVecEnv) -> list[Any]:
    """An env's wrappers, outermost first."""
    return layers(env)[:-1] if isinstance(env, TensorVecEnv) else gym_wrappers(env)


def _attribute(env: gym.Env | TensorVecEnv, name: str) -> Any:
    return (
        env.get_wrapper_attr(name)
        if isinstance(env, gym.Env) and env.has_wrapper_attr(name)
        else getattr(env, name, None)
    )


def described(wrap: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Makes a wrapping function leave its call on the env, so that a certificate can tell one such env from another."""
    signature = inspect.signature(wrap)

    @wraps(wrap)
    def wrap_and_describe(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        env, given = wrap(*args, **kwargs), signature.bind(*args, **kwargs).arguments
        del given["env"]
        setattr(env, CHANGES, (*(_attribute(env, CHANGES) or ()), describe_call(wrap.__name__, **given)))
        return env

    return wrap_and_describe


def control_dim_of(env: gym.Env | TensorVecEnv) -> int | None:
    """The env's `ctrl_action_dim`, if it is a game."""
    return _attribute(env, "ctrl_action_dim")


def control_space_of(env: gym.Env | TensorVecEnv, user: str) -> Any:
    """The action space, or on a game the control's part of it. `user` names the wrapper, for a refusal."""
    if isinstance(env.action_space, gym.spaces.Dict | gym.spaces.Tuple):
        raise ContractError(f"{user} needs a flat action, not {env.action_space}. Apply flatten_actions first.")
    dim = control_dim_of(env)
    return env.action_space if dim is None else split(env.action_space, dim)[0]


def names_of(env: gym.Env | TensorVecEnv) -> tuple[str, ...]:
    """The env's `margin_names`; empty if it has none."""
    return as_names(_attribute(env, "margin_names"))


def named_margins(env: TensorVecEnv) -> th.Tensor | None:
    """A copy of the last step's named margins, which a reset may overwrite; None without names."""
    if not (names := names_of(env)):
        return None
    return as_table("The attribute margins", getattr(env, "margins", None), names, env.num_envs, env.device).clone()


def flags(env: TensorVecEnv, name: str, value: Any) -> th.Tensor:
    """`dones` or `timeouts` as bools, however the env gave them."""
    return as_column(f"step_tensor's {name}", value, env.num_envs, env.device, is_margin=False) != 0


def arrived_in(env: TensorVecEnv, obs: Obs, dones: th.Tensor) -> Obs:
    """A copy of the observations that the last step arrived in, as far as the env tells them."""
    return map_parts(th.clone, obs) if env.final_obs is None else choose_rows(dones, env.final_obs, obs)
