"""Environments that step a whole batch as torch tensors, on any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from os import PathLike
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from safety_sb3._migration import PrivateMask
from safety_sb3._moments import RunningMoments
from safety_sb3._numpy_view import NumpyView
from safety_sb3._observations import WHOLE, Obs, from_parts, map_parts, parts
from safety_sb3.errors import ContractError

TensorStep = tuple[Obs, th.Tensor, th.Tensor, th.Tensor, th.Tensor | None]


def copied(value: Any) -> Any:
    """A value that shares no array or tensor with the given one, which may hold them in dicts, tuples and lists."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: copied(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(copied, value))
    return value.clone() if isinstance(value, th.Tensor) else value


class Flags(th.Tensor):
    """A tensor env's `dones` or `timeouts` for SB3's callbacks, which use NumPy's functions and methods on them."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.numpy(force=True), dtype)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_in_numpy(args), **{name: _in_numpy(value) for name, value in kwargs.items()})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(function, method), (), args, kwargs)

    def astype(self, dtype: Any) -> np.ndarray:
        """A NumPy array of that type."""
        return np.array(self, dtype)

    def copy(self) -> np.ndarray:
        """A NumPy array."""
        return np.array(self)


def _in_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_in_numpy, value))
    return value.numpy(force=True) if isinstance(value, th.Tensor) else value


class TensorVecEnv(ABC):
    """A batch of environments on one device. Implement `reset` and `step_tensor`; the rest is optional.

    The env may overwrite the tensors that it returns: learners copy what they keep.

    Args:
        num_envs: The number of environments.
        observation_space: The space of one environment's observation.
        action_space: The space of one environment's action.
        device: Where the tensors live. Learners keep their buffers there, and by default their networks.

    Attributes:
        final_obs: Set it in `step_tensor` to the observations before that step's resets, one row for every env, so
            that learners can bootstrap through a time limit. Without it, replay leaves a timed-out step out, and a
            rollout bootstraps from that step's own value.
        executed_action: Set it in `step_tensor` to the actions that really ran, if a filter may replace the
            learner's. Replay stores these.
        margin_names: A tuple with a name for each limit, if `g` is the minimum of several.
        margins: With `margin_names`, set it in `step_tensor` to a row of those margins for each env. Like `g`,
            they belong to the states arrived in, before any reset.
        policy_mask: Set it in `step_tensor` to 0 for each env in which another controller drove, and to 1 elsewhere.
            Such a step trains an on-policy learner's value, but not its actor.
        lasting_draws: If the simulator draws something that outlasts an episode, such as each copy's friction, a few
            words that name it. `certify` then refuses the env.
    """

    final_obs: Obs | None = None
    executed_action: th.Tensor | None = None
    policy_mask: Any = PrivateMask()

    def __init__(
        self,
        num_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "cpu",
    ) -> None:
        if num_envs < 1:
            raise ContractError(f"num_envs={num_envs} leaves nothing to step. Pass 1 or more.")
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self.device = th.device(device)

    @abstractmethod
    def reset(self) -> Obs:
        """Start a new episode in every env, and return the observations: a tensor, or a dict of them."""

    @abstractmethod
    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        """Step every env, and reset those whose episode ends.

        Args:
            actions: One row for each env, in the action space's own units.

        Returns:
            `(obs, g, dones, timeouts, l_x)`. `obs` is taken after the resets; the margins `g` and `l_x` belong to the
                states arrived in, before them. `dones` includes `timeouts`. `l_x` is None where there is no target.
                All but `obs` have the shape `(num_envs,)`.
        """

    def reset_where(self, envs: th.Tensor) -> Obs:
        """Start a new episode in some envs, and return the observations of all. Learners do not need it.

        Wrappers use it to end an episode early. Let `step_tensor` make its own resets through it too, so that
        `with_margins(of="env")` can read the env just before them.

        Args:
            envs: A bool tensor of shape `(num_envs,)`, true for those to reset.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot reset single envs. Implement reset_where.")

    def metrics(self) -> dict[str, Any]:
        """Numbers to log, each under `env/NAME`. Called whenever the learner writes its log."""
        return {}

    def seed(self, seed: int | None = None) -> None:  # noqa: B027
        """Seed the env's own generator, if it has one. Learners and `evaluate` seed torch's global one themselves.

        Args:
            seed: The seed.
        """

    def close(self) -> None:  # noqa: B027
        """Release what the env holds."""

    def as_numpy(self) -> VecEnv:
        """The same environments as an SB3 `VecEnv`, for tools such as `evaluate_policy` and `EvalCallback`."""
        return NumpyView(self)


class TensorWrapper(TensorVecEnv):
    """Passes everything through to `venv`, and its observations through `_observe`."""

    def __init__(self, venv: TensorVecEnv, observation_space: spaces.Space | None = None) -> None:
        observations = venv.observation_space if observation_space is None else observation_space
        super().__init__(venv.num_envs, observations, venv.action_space, venv.device)
        self.venv = venv

    @property
    def unwrapped(self) -> TensorVecEnv:
        """The env under all wrappers."""
        return self.venv.unwrapped if isinstance(self.venv, TensorWrapper) else self.venv

    def _observe(self, obs: Obs) -> Obs:
        return obs

    def _on_obs(self, obs: Obs) -> None:
        """Sees each batch of current observations once, before `_observe` does."""

    def reset(self) -> Obs:
        obs = self.venv.reset()
        self._on_obs(obs)
        return self._observe(obs)

    def reset_where(self, envs: th.Tensor) -> Obs:
        obs = self.venv.reset_where(envs)
        self._on_obs(obs)
        return self._observe(obs)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        obs, g, dones, timeouts, l_x = self.venv.step_tensor(copied(actions))
        self._on_obs(obs)
        self.final_obs = None if self.venv.final_obs is None else self._observe(self.venv.final_obs)
        self.executed_action = self.venv.executed_action
        return self._observe(obs), g, dones, timeouts, l_x

    def metrics(self) -> dict[str, Any]:
        return self.venv.metrics()

    def seed(self, seed: int | None = None) -> None:
        self.venv.seed(seed)

    def close(self) -> None:
        self.venv.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "venv":
            raise AttributeError(name)
        return getattr(self.venv, name)


class TensorVecNormalize(TensorWrapper):
    """Standardises observations with running statistics on the env's device. It never changes a margin.

    Learners standardise inside the model by default (`normalize_obs`), which needs no wrapper. With this one, the
    model's methods take observations as the wrapper returns them.

    Args:
        venv: The env to wrap.
        training: Whether the statistics are updated.
        norm_obs: Whether observations are standardised.
        clip_obs: The largest magnitude of a standardised observation.
        epsilon: Added to the variance.
        norm_obs_keys: For Dict observations, the keys to standardise; by default every Box that is not an image.
    """

    def __init__(
        self,
        venv: TensorVecEnv,
        training: bool = True,
        norm_obs: bool = True,
        clip_obs: float = 10.0,
        epsilon: float = 1e-8,
        norm_obs_keys: list[str] | None = None,
    ) -> None:
        super().__init__(venv)
        self.training, self.norm_obs, self.clip_obs, self.epsilon = training, norm_obs, clip_obs, epsilon
        subspaces = parts(venv.observation_space)
        boxes = {key: box for key, box in subspaces.items() if isinstance(box, spaces.Box) and not is_image_space(box)}
        keys = list(boxes) if norm_obs_keys is None else norm_obs_keys
        if not keys or not set(keys) <= set(boxes):
            raise ContractError(
                f"TensorVecNormalize standardises Boxes that are not images, which norm_obs_keys={norm_obs_keys} does "
                f"not select from {venv.observation_space}. Name such keys, or drop the wrapper."
            )
        moments = {key: RunningMoments(boxes[key].shape, self.device) for key in keys}
        self.obs_rms = from_parts(moments, venv.observation_space)

    def _on_obs(self, obs: Obs) -> None:
        self._original_obs = map_parts(th.clone, obs)
        if self.training and self.norm_obs:
            for key, moments in parts(self.obs_rms).items():
                batch = parts(obs)[key]
                # The learner refuses a NaN, but only after this wrapper has seen it.
                moments.update(th.where(batch.isfinite(), batch, moments.mean))

    def _observe(self, obs: Obs) -> Obs:
        return self.normalize_obs(obs)

    def _transform(self, obs: Obs, function: Callable[[th.Tensor, th.Tensor, th.Tensor], th.Tensor]) -> Obs:
        if not self.norm_obs:
            return obs
        result = dict(parts(obs))
        for key, moments in parts(self.obs_rms).items():
            part = th.as_tensor(result[key], device=self.device)
            result[key] = function(part, moments.mean, (moments.var + self.epsilon).sqrt()).float()
        return from_parts(result, obs)

    def normalize_obs(self, obs: Obs) -> Obs:
        """Standardise observations without updating the statistics.

        Args:
            obs: Observations in the env's units.
        """
        return self._transform(obs, lambda x, mean, std: ((x - mean) / std).clamp(-self.clip_obs, self.clip_obs))

    def unnormalize_obs(self, obs: Obs) -> Obs:
        """The inverse of `normalize_obs`, for values that were not clipped.

        Args:
            obs: Standardised observations.
        """
        return self._transform(obs, lambda x, mean, std: x * std + mean)

    def get_original_obs(self) -> Obs:
        """The latest observations in the env's units."""
        return self._original_obs

    def save(self, path: str | PathLike[str]) -> None:
        """Write the statistics and settings, as a NumPy archive without pickle.

        Args:
            path: The file to write, under exactly this name.
        """
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _SAVED_SETTINGS}
        for key, moments in parts(self.obs_rms).items():
            arrays |= {f"{name}/{key}": value.cpu().numpy() for name, value in moments.state_dict().items()}
        with open(path, "wb") as file:
            np.savez(file, format_version=1, **arrays)

    @classmethod
    def load(cls, path: str | PathLike[str], venv: TensorVecEnv) -> Self:
        """Wrap an env with saved statistics.

        Args:
            path: A file written by `save`.
            venv: The env to wrap, with observations of the same shape. Its device and env count may differ.
        """
        with np.load(path, allow_pickle=False) as saved:
            if saved.get("format_version") != 1:
                raise ContractError(f"{path} is not in format 1 of TensorVecNormalize.save. Upgrade safety_sb3.")
            shapes = {name.removeprefix("mean/"): saved[name].shape for name in saved if name.startswith("mean/")}
            offered = {key: space.shape for key, space in parts(venv.observation_space).items()}
            if not shapes.items() <= offered.items():
                raise ContractError(
                    f"{path} holds statistics of shape {shapes.get(WHOLE, shapes)}, but the env observes "
                    f"{venv.observation_space}. Pass the env that they were gathered on."
                )
            wrapper = cls(venv, norm_obs_keys=list(shapes), **{name: saved[name].item() for name in _SAVED_SETTINGS})
            for key, moments in parts(wrapper.obs_rms).items():
                moments.load_state_dict({name: th.as_tensor(saved[f"{name}/{key}"]) for name in moments.state_dict()})
        return wrapper


_SAVED_SETTINGS = ("training", "norm_obs", "clip_obs", "epsilon")
