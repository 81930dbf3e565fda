"""A wrapper is written once, as a `Layer`. Two adapters make it a Gymnasium env and a tensor env."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeAlias

import gymnasium as gym
import numpy as np
import torch as th

from safety_sb3._arrays import Array, namespace
from safety_sb3._observations import Obs, choose_rows, from_user, storage_dtype
from safety_sb3.errors import NO_MARGIN, ContractError
from safety_sb3.shield.provenance import CHANGES, describe_call
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import layers, refuse_bare_simulator
from safety_sb3.stepping.game import split
from safety_sb3.stepping.margins import as_column, as_names, as_number, as_row, as_table
from safety_sb3.stepping.reward_wrappers import gym_wrappers
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorWrapper, copied

Wrappable: TypeAlias = gym.Env | TensorVecEnv | str
_Arguments = ParamSpec("_Arguments")
_ATTRIBUTES = "executed_action", "margins", "policy_mask", "task_reward", "lowest_l_x"
"""What a tensor env keeps in attributes, and a Gymnasium env in its info."""


def wrappers_of(env: Any) -> list[Any]:
    """An env's wrappers, outermost first."""
    return layers(env)[:-1] if isinstance(env, TensorVecEnv) else gym_wrappers(env)


def attribute(env: Any, name: str) -> Any:
    """An attribute of the env or of what it wraps, or None."""
    is_wrapped = isinstance(env, gym.Env) and env.has_wrapper_attr(name)
    return env.get_wrapper_attr(name) if is_wrapped else getattr(env, name, None)


def described(wrap: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Makes a wrapping function leave its call on the env, so that a certificate can tell one such env from another."""
    signature = inspect.signature(wrap)

    @wraps(wrap)
    def wrap_and_describe(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        env, given = wrap(*args, **kwargs), signature.bind(*args, **kwargs).arguments
        del given["env"]
        setattr(env, CHANGES, (*(attribute(env, CHANGES) or ()), describe_call(wrap.__name__, **given)))
        return env

    return wrap_and_describe


def control_space_of(env: Any, user: str) -> Any:
    """The action space, or on a game the control's part of it. `user` names the wrapper, for a refusal."""
    if isinstance(env.action_space, gym.spaces.Dict | gym.spaces.Tuple):
        raise ContractError(f"{user} needs a flat action, not {env.action_space}. Apply flatten_actions first.")
    dim = attribute(env, "ctrl_action_dim")
    return env.action_space if dim is None else split(env.action_space, dim)[0]


def joined(*arrays: Array, axis: int = -1) -> Array:
    """NumPy's `concatenate`, for tensors too."""
    return namespace(*arrays).concatenate(arrays, axis)


@dataclass(slots=True)
class Outcome:
    """A step, up to the state that it arrives in. A layer may change it, and its `info`."""

    obs: Obs
    reward: Array
    dones: Array
    timeouts: Array
    info: dict[str, Any]
    has_final_obs: bool = True
    """False if a tensor env told only the observations after its resets."""


class Layer:
    """A wrapper's logic, on arrays whose leading axes are `_rows`. It overrides `_step`, `_begin` and `_observe`.

    A Gymnasium env is a batch of one with no such axis, in NumPy. The helpers here serve it, and `_OnTensors` has
    their counterparts. Their names are private so that they hide none of the wrapped env's attributes.
    """

    action_space: Any
    observation_space: Any
    unwrapped: Any
    _rows: tuple[int, ...] = ()
    _seed: int | None = None
    _resets_singly = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._names = as_names(attribute(env, "margin_names"))

    def __init_subclass__(cls) -> None:
        for prefix, adapter in () if issubclass(cls, Wrappable) else (("", _OnGymnasium), ("Tensor", _OnTensors)):
            # Pickle finds a class by its module and qualified name.
            where = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.{adapter.__name__}"}
            setattr(cls, adapter.__name__, type(prefix + cls.__name__, (cls, adapter), where))

    @classmethod
    def around(cls, env: Wrappable, *args: Any) -> Any:
        """The env behind this layer, as an env of the same kind. An id is built first."""
        refuse_bare_simulator(env := gym.make(env) if isinstance(env, str) else env)
        if not isinstance(env, Wrappable):
            raise ContractError(
                f"A {type(env).__name__} cannot be wrapped. Pass a Gymnasium env, its id or a TensorVecEnv; for a "
                "vector env, wrap each env before it is vectorised."
            )
        return vars(cls)["_OnTensors" if isinstance(env, TensorVecEnv) else "_OnGymnasium"](env, *args)

    def _step_env(self, action: Any) -> Outcome:
        """Step the wrapped env, with a copy of the action."""
        raise NotImplementedError

    def _step(self, action: Any) -> Outcome:
        return self._step_env(action)

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        """New episodes begin where `envs` is true. Returns the wrapped env's observations."""
        return obs

    def _observe(self, obs: Obs, envs: Array = None) -> Obs:
        """What is shown of the wrapped env's observations. With `envs`, the other rows have been shown already."""
        return obs

    def _metrics(self) -> dict[str, Any]:
        return {}

    def _restart(self, envs: Array) -> None:
        """Reset these envs within a step. A Gymnasium env is reset by its caller."""

    def _array(self, values: Any) -> Array:
        return np.asarray(from_user(values), np.float64)

    def _flat(self, values: Any) -> Array:
        return self._array(values).reshape(*self._rows, -1)

    def _shaped(self, flat: Array, space: Any) -> Array:
        return flat.reshape(space.shape).astype(space.dtype)[()]

    def _choose(self, envs: Array, chosen: Any, others: Any) -> Any:
        return chosen if envs else others

    def _margin(self, name: str, value: Any) -> Array:
        return np.float64(as_number(name, value))

    def _named_margins(self, step: Outcome) -> Array:
        return as_row("info['margins']", step.info.get("margins"), self._names)

    def _reseed(self, seed: int | None) -> None:
        self._seed = seed
        vars(self).pop("_rng", None)

    def _own_seed(self) -> int | None:
        """The env draws what it would alone, and two of its wrappers never draw the same numbers."""
        return None if self._seed is None else derived_seed(self._seed, 100 + len(wrappers_of(self)))

    @cached_property
    def _rng(self) -> Any:
        return np.random.default_rng(self._own_seed())

    def _normal(self, shape: tuple[int, ...]) -> Array:
        return self._rng.standard_normal(shape)

    def _uniform(self, shape: tuple[int, ...]) -> Array:
        return self._rng.random(shape)

    def _index(self, count: int) -> Array:
        return self._rng.integers(count)


class _OnGymnasium(Layer, gym.Wrapper):
    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if kwargs.get("seed") is not None:
            self._reseed(kwargs["seed"])
        obs, info = self.env.reset(**kwargs)
        return self._observe(self._begin(obs, np.True_)), dict(info)

    def _step_env(self, action: Any) -> Outcome:
        obs, reward, terminated, self._truncated, info = self.env.step(copied(action))
        dones = np.True_ if terminated or self._truncated else np.False_
        return Outcome(obs, reward, dones, np.False_ if terminated else dones, dict(info))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self._step(action)
        if isinstance(step.info.get("l_x"), float):
            step.info["l_x"] = float(step.info["l_x"])
        reward = float(step.reward) if isinstance(step.reward, float) else step.reward
        return self._observe(step.obs), reward, bool(step.dones & ~step.timeouts), self._truncated, step.info


class _OnTensors(Layer, TensorWrapper):
    def __init__(self, env: TensorVecEnv) -> None:
        super().__init__(env)
        self._rows = (env.num_envs,)
        self._resets_singly = type(self.unwrapped).reset_where is not TensorVecEnv.reset_where

    def seed(self, seed: int | None = None) -> None:
        self.venv.seed(seed)
        self._reseed(seed)

    def metrics(self) -> dict[str, Any]:
        return {**self.venv.metrics(), **self._metrics()}

    def reset(self) -> Obs:
        return self._observe(self._begin(self.venv.reset(), th.ones(self._rows, dtype=th.bool, device=self.device)))

    def reset_where(self, envs: th.Tensor) -> Obs:
        return self._observe(self._begin(self.venv.reset_where(envs.clone()), envs), envs)

    def _step_env(self, action: Any) -> Outcome:
        """All of it is copied, since the next step or a reset may overwrite the env's tensors."""
        env = self.venv
        self._current, g, raw_dones, raw_timeouts, l_x = env.step_tensor(copied(action))
        dones, timeouts = (
            as_column(f"step_tensor's {name}", flags, self.num_envs, self.device, is_margin=False) != 0
            for name, flags in (("dones", raw_dones), ("timeouts", raw_timeouts))
        )
        offered = {name: value for name in _ATTRIBUTES if isinstance(value := getattr(env, name, None), th.Tensor)}
        info = {
            **offered,
            "l_x": l_x,
            "executed_action": env.executed_action,
            NO_MARGIN: getattr(env, NO_MARGIN, False),
        }
        obs = copied(self._current) if env.final_obs is None else choose_rows(dones, env.final_obs, self._current)
        return Outcome(obs, copied(g), dones, timeouts, copied(info), env.final_obs is not None)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        step = self._step(actions)
        final = self._observe(step.obs) if step.has_final_obs else None
        obs, l_x = self._observe(self._begin(self._current, step.dones)), step.info.pop("l_x")
        # An env that goes on gets one reading of its state, not two.
        self.final_obs = final if final is None or final is step.obs else choose_rows(step.dones, final, obs)
        for name in _ATTRIBUTES:
            vars(self).pop(name, None)
        vars(self).update(step.info)
        return obs, step.reward, step.dones, step.timeouts, l_x

    def _restart(self, envs: th.Tensor) -> None:
        if self._resets_singly and envs.any():
            self._current = self.venv.reset_where(envs)

    def _array(self, values: Any) -> th.Tensor:
        return th.as_tensor(values, dtype=th.float32, device=self.device)

    def _shaped(self, flat: th.Tensor, space: Any) -> th.Tensor:
        return flat.reshape(self.num_envs, *space.shape).to(storage_dtype(space))

    def _choose(self, envs: th.Tensor, chosen: Any, others: Any) -> Any:
        return choose_rows(envs, chosen, others)

    def _margin(self, name: str, value: Any) -> th.Tensor:
        return as_column(name, value, self.num_envs, self.device)

    def _named_margins(self, step: Outcome) -> th.Tensor:
        return as_table("The attribute margins", step.info.get("margins"), self._names, self.num_envs, self.device)

    @cached_property
    def _rng(self) -> th.Generator:
        generator, seed = th.Generator(self.device), self._own_seed()
        return generator.manual_seed(generator.seed() if seed is None else seed)

    def _normal(self, shape: tuple[int, ...]) -> th.Tensor:
        return th.randn(shape, generator=self._rng, device=self.device)

    def _uniform(self, shape: tuple[int, ...]) -> th.Tensor:
        return th.rand(shape, generator=self._rng, device=self.device)

    def _index(self, count: int) -> th.Tensor:
        return th.randint(count, self._rows, generator=self._rng, device=self.device)
