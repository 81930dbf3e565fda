"""What can be read off an env and a controller, for a certificate to say what it covers."""

import dis
import inspect
from collections.abc import Mapping
from functools import partial
from numbers import Real
from types import CellType
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from safety_sb3._fingerprint import hash_of_data
from safety_sb3._observations import from_user
from safety_sb3.controller import name_of
from safety_sb3.envs.system import System
from safety_sb3.stepping.batching import BatchedEnv, attribute, layers
from safety_sb3.stepping.reward_wrappers import gym_wrappers
from safety_sb3.tensor_env import TensorVecEnv

CHANGES = "described_changes"
"""The attribute in which this library's wrappers list themselves, with their arguments, innermost first."""
_NOT_PHYSICS = {"num_envs", "n_envs", "n", "device", "seed", "render_mode", "max_episode_steps"}
_ACTION_AND_OBSERVATION_WRAPPERS = gym.ActionWrapper, gym.ObservationWrapper
_OPERATORS = "BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT"
_UNTOLD = "PlainReward", "OrderEnforcing", "PassiveEnvChecker", "GuardedVecEnv", "GuardedTensorEnv"
_LONGEST = 500


def _stack(env: BatchedEnv) -> list[Any]:
    """The wrappers and then the simulator, of the first env where the batch holds single ones."""
    singles = vars(layers(env)[-1]).get("envs")
    if isinstance(singles, list) and isinstance(singles[0], gym.Env):
        return [*gym_wrappers(singles[0]), singles[0].unwrapped]
    return layers(env)


def simulator_name(env: BatchedEnv) -> str:
    """A `System` with its parameters, or the class of any other simulator."""
    system = attribute(env, "system")
    return repr(system)[:_LONGEST] if isinstance(system, System) else type(_stack(env)[-1]).__name__


def _simulator_of(env: BatchedEnv) -> str:
    """The simulator and its parameters, as far as it tells them."""
    if isinstance(system := attribute(env, "system"), System):
        return _shortened(repr(system))
    if (spec := attribute(env, "spec")) is not None:
        name, given = spec.id, spec.kwargs
    else:
        base = _stack(env)[-1]
        own = {key: vars(base).get(key) for key in inspect.signature(type(base).__init__).parameters}
        name, given = type(base).__name__, {key: one for key, one in own.items() if isinstance(one, Real | str)}
    return describe_call(name, **{key: value for key, value in given.items() if key not in _NOT_PHYSICS})


def identify_env(env: BatchedEnv) -> str:
    """The simulator and what changes its starts or steps. A problem's Gymnasium and tensor forms read the same."""
    foreign = [type(one).__name__ for one in _stack(env) if isinstance(one, _ACTION_AND_OBSERVATION_WRAPPERS)]
    return ", ".join([_simulator_of(env), *(attribute(env, CHANGES) or ()), *foreign])


def describe_env(env: BatchedEnv) -> str:
    """Its identity, and the classes of all its wrappers."""
    names = [type(one).__name__ for one in _stack(env)]
    names = [name for name in names if name not in _UNTOLD]
    return f"the resets of {identify_env(env)}, as {' / '.join(names)}"


def describe_call(name: str, /, *args: Any, **kwargs: Any) -> str:
    """A call with its arguments."""
    arguments = [*map(describe, args), *(f"{key}={describe(value)}" for key, value in kwargs.items())]
    return f"{name}({_shortened(', '.join(arguments))})"


def describe(thing: Any) -> str:
    """Words that differ for different things: numbers as they are, and what is too long for that by a hash."""
    if hasattr(thing, "as_controller"):
        return f"{name_of(controller := thing.as_controller())} (sha256 {controller.fingerprint()[:16]})"
    if hasattr(thing, "check_certificate"):
        return describe_call(thing.kind, thing.controller, thing.threshold, latch=thing.latch, **thing.settings())
    if isinstance(thing, spaces.Box):
        return describe_call("Box", thing.low, thing.high)
    if isinstance(thing, Mapping):
        return describe_call("dict", **{str(key): value for key, value in thing.items()})
    if isinstance(thing, np.ndarray | th.Tensor):
        if (array := from_user(thing)).size > 48:
            return f"an array of shape {array.shape} (sha256 {_digest(array)})"
        return np.array2string(array, 10**4, separator=", ", floatmode="unique").replace("\n", "")
    if isinstance(thing, list | tuple):
        return (
            f"[{_shortened(', '.join(map(describe, thing)))}]"
            if len(thing) <= 48
            else f"{len(thing)} entries (sha256 {_digest(_data_of(thing, 3))})"
        )
    if thing is None or isinstance(thing, Real | str):
        return str(thing)
    function = thing.func if isinstance(thing, partial) else thing
    name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    data = _data_of(thing, 3)
    is_plain = inspect.isfunction(thing) and name != "<lambda>" and not any(data[0])
    return name if is_plain else f"{name} (sha256 {_digest(data)})"


def _data_of(thing: Any, depth: int, skipped: tuple[type, ...] = ()) -> Any:
    """The numbers and weights that a function or an object holds. It may also hold a whole simulator, hence `depth`."""
    if isinstance(thing, Real | str | np.ndarray | th.Tensor):
        return thing.float() if isinstance(thing, th.Tensor) else thing
    if isinstance(thing, th.nn.Module | BaseAlgorithm):
        network: Any = getattr(thing, "policy", thing)
        return _data_of(network.state_dict(), 1)
    if not depth or inspect.ismodule(thing) or isinstance(thing, (type, gym.Env, *skipped)):
        return None
    if inspect.isfunction(thing):
        held = [cell.cell_contents for cell in thing.__closure__ or () if _is_filled(cell)]
        given = [_data_of(one or [], depth, skipped) for one in (held, thing.__defaults__, thing.__kwdefaults__)]
        # Its operators too, or `1 + x` and `1 - x` would read the same.
        steps = [one for one in dis.get_instructions(thing) if one.opname in _OPERATORS]
        code = [one.argrepr if one.opname == "BINARY_OP" else one.argval or one.opname for one in steps]
        return given, _data_of(thing.__code__.co_consts, 1), thing.__code__.co_names, code
    if isinstance(thing, partial):
        thing = [thing.func, *thing.args, *thing.keywords.items()]
    elif not isinstance(thing, list | tuple | Mapping):
        thing = getattr(getattr(thing, "__self__", thing), "__dict__", {})
    return [_data_of(one, depth - 1, skipped) for one in (thing.values() if isinstance(thing, Mapping) else thing)]


def held_data(thing: Any) -> str:
    """A hash of the data that a function or an object holds, or that its code reads from its module."""
    function = thing if inspect.isfunction(thing) else getattr(thing, "__func__", getattr(thing, "func", None))
    function = function or inspect.getattr_static(type(thing), "__call__", None)
    read = (
        [function.__globals__.get(name) for name in function.__code__.co_names] if inspect.isfunction(function) else []
    )
    # Its own envs move on, and may be read.
    return _digest([_data_of(one, 4, (VecEnv, TensorVecEnv)) for one in (thing, read, getattr(thing, "__dict__", {}))])


def _is_filled(cell: CellType) -> bool:
    # Python orders an empty cell before every other, and has no other way to ask.
    return cell > CellType()  # type: ignore[operator]


def describe_player(player: Any) -> str:
    """A driver or an adversary."""
    if player is None or isinstance(player, str):
        return player or "none"
    is_constant = not (callable(player) or hasattr(player, "predict") or hasattr(player, "as_controller"))
    return "the constant " * is_constant + describe(player)


def _digest(thing: Any) -> str:
    return hash_of_data(thing, (object,))[:16]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... (sha256 {_digest(text)})"
