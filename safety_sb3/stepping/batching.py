"""Turns whatever a user calls an environment into one of two kinds of batch."""

from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.preprocessing import (
    check_for_nested_spaces,
    is_image_space,
    is_image_space_channels_first,
)
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from safety_sb3._observations import Obs, from_parts, parts
from safety_sb3.errors import ContractError
from safety_sb3.stepping.actions import require_usable_actions, require_zero_start
from safety_sb3.stepping.gym_vector import GymVectorView
from safety_sb3.stepping.margins import as_names, as_number
from safety_sb3.tensor_env import TensorVecEnv, TensorWrapper

BatchedEnv: TypeAlias = VecEnv | TensorVecEnv
AnyEnv: TypeAlias = BatchedEnv | gym.Env | gym.vector.VectorEnv | str

_ADAPTERS = {
    ("brax", "Env"): "from_brax",
    ("envpool", "EnvPoolMixin"): "from_envpool",
    ("isaaclab", "DirectRLEnv"): "from_isaac_lab",
    ("isaaclab", "ManagerBasedRLEnv"): "from_isaac_lab",
    ("isaaclab_rl", "RslRlVecEnvWrapper"): "from_isaac_lab",
    ("mani_skill", "BaseEnv"): "from_maniskill",
    ("mani_skill", "ManiSkillVectorEnv"): "from_maniskill",
    ("mjlab", "ManagerBasedRlEnv"): "from_mjlab",
    ("mjlab", "RslRlVecEnvWrapper"): "from_mjlab",
    ("mujoco_playground", "MjxEnv"): "from_playground",
    ("vmas", "Environment"): "from_vmas",
}
"""Batched simulators that would be misread without their adapter, by package and base class, so none is imported."""
_ADDED_BY_MAKE = "gymnasium.wrappers.common", "mani_skill.utils.registration"
"""Any other wrapper may have made an ordinary env of the simulator."""


def _channels_last(space: spaces.Space) -> list[str]:
    return [
        key for key, part in parts(space).items() if is_image_space(part) and not is_image_space_channels_first(part)
    ]


def channels_first(space: spaces.Space) -> spaces.Space:
    """The space as networks see it."""
    if not (keys := _channels_last(space)):
        return space
    turned = from_parts(
        {**parts(space), **{key: VecTransposeImage.transpose_space(parts(space)[key]) for key in keys}}, space
    )
    return spaces.Dict(turned) if isinstance(turned, dict) else turned


class _ChannelsFirst(TensorWrapper):
    """What SB3's `VecTransposeImage` does, for a tensor env."""

    def __init__(self, venv: TensorVecEnv) -> None:
        super().__init__(venv, channels_first(venv.observation_space))
        self._keys = _channels_last(venv.observation_space)

    def _observe(self, obs: Obs) -> Obs:
        return from_parts({**parts(obs), **{key: parts(obs)[key].permute(0, 3, 1, 2) for key in self._keys}}, obs)


class PlainReward(gym.Wrapper):
    """Lets the reward be a one-element array or tensor, which SB3's `Monitor` and `DummyVecEnv` cannot store."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """Passes on only the keywords that it was given, as SB3 does. An env's own `reset` may take no `options`."""
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # A flag is a fair reward for a Cumulative learner. check_env reports a margin that is never negative.
        number = float(reward) if isinstance(reward, bool | np.bool_) else as_number("The reward", reward)
        return obs, number, terminated, truncated, info


def refuse_bare_simulator(env: Any) -> None:
    """Name the adapter, if this is a simulator that needs one."""
    while type(env).__module__ in _ADDED_BY_MAKE:
        env = env.env
    for cls in type(env).__mro__:
        if adapter := _ADAPTERS.get((package := cls.__module__.partition(".")[0], cls.__name__)):
            raise ContractError(
                f"This {type(env).__name__} is a simulator of {package}, whose batches and resets need an adapter. "
                f"Install the plugin safety-sb3-sims, and pass safety_sb3_sims.{adapter}(env, g=...)."
            )


def as_batch(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> BatchedEnv:
    """A `VecEnv` or a `TensorVecEnv` whose images have their channels first."""
    refuse_bare_simulator(env)
    if isinstance(env, gym.vector.VectorEnv):
        env = GymVectorView(env)
    batch: BatchedEnv
    if isinstance(env, TensorVecEnv):
        _require_usable_observations(env.observation_space)
        batch = _ChannelsFirst(env) if _channels_last(env.observation_space) else env
    else:
        refuse_bare_simulator(made := maybe_make_env(env, verbose))
        if not isinstance(made, gym.Env | VecEnv):
            raise ContractError(
                f"{env!r} is no env. Pass a Gymnasium env or its id, a vector env, an SB3 VecEnv or a TensorVecEnv."
            )
        _require_usable_observations(made.observation_space)
        if isinstance(made, VecEnv) and isinstance(vars(outer := _last_wrapper(made)).get("venv"), TensorVecEnv):
            raise ContractError(
                f"{type(outer).__name__} wraps a TensorVecEnv, but works on NumPy arrays. Wrap env.as_numpy() instead."
            )
        batch = BaseAlgorithm._wrap_env(
            PlainReward(made) if isinstance(made, gym.Env) else made, verbose, monitor_wrapper
        )
    require_usable_actions(batch.action_space)
    for space in parts(batch.observation_space).values():
        require_zero_start(space)
    return batch


def _last_wrapper(env: VecEnv) -> VecEnv:
    return _last_wrapper(inner) if isinstance(inner := vars(env).get("venv"), VecEnv) else env


def _require_usable_observations(space: spaces.Space) -> None:
    check_for_nested_spaces(space)
    for part in parts(space).values():
        is_flat = isinstance(part, spaces.MultiDiscrete) and len(part.shape) == 1
        if not (is_flat or isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiBinary)):
            raise ContractError(
                f"SB3's networks cannot observe {part}. Give a Box, a Discrete, a MultiBinary, a MultiDiscrete with "
                "one axis or a Dict of those, for example with Gymnasium's FlattenObservation wrapper."
            )


def device_for(env: AnyEnv | None, device: th.device | str) -> th.device | str:
    """Where networks go: by default beside a tensor env."""
    return env.device if isinstance(env, TensorVecEnv) and device == "auto" else device


def policy_for(env: BatchedEnv) -> str:
    """The name of the policy that suits its observations."""
    if isinstance(env.observation_space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(env.observation_space) else "MlpPolicy"


def layers(env: BatchedEnv) -> list[BatchedEnv]:
    """The batch and everything that it wraps, outermost first."""
    inner = vars(env).get("venv", vars(env).get("source"))
    return [env, *layers(inner)] if isinstance(inner, BatchedEnv) else [env]


def simulator(env: BatchedEnv) -> object:
    """What really steps under all wrappers, to tell whether two batches are views of the same envs."""
    innermost = vars(layers(env)[-1])
    return innermost["envs"][0].unwrapped if "envs" in innermost else innermost.get("source", layers(env)[-1])


def has_attribute(env: BatchedEnv, name: str) -> bool:
    """Whether the envs or their wrappers have it."""
    return hasattr(env, name) if isinstance(env, TensorVecEnv) else env.has_attr(name)


def attribute(env: BatchedEnv, name: str) -> Any:
    """An attribute of the first env or its wrappers, or None."""
    if isinstance(env, TensorVecEnv):
        return getattr(env, name, None)
    # A hand-written VecEnv may answer every get_attr with nothing.
    return next(iter(env.get_attr(name, 0) or ()), None) if env.has_attr(name) else None


def declared_time_limit(env: BatchedEnv) -> int | None:
    """The steps after which the env says that it cuts an episode."""
    if has_attribute(env, "repeats_actions"):
        # The limit then counts the steps underneath.
        return None
    limits = [attribute(env, name) for name in ("max_episode_steps", "_max_episode_steps")]
    limits.append(getattr(attribute(env, "spec"), "max_episode_steps", None))
    return min((int(limit) for limit in limits if limit), default=None)


def margin_names_of(env: BatchedEnv) -> tuple[str, ...]:
    """The names of the margins whose minimum is the reward; empty if they have none."""
    if (own := getattr(env, "margin_names", None)) is not None or isinstance(env, TensorVecEnv):
        return as_names(own)
    if not env.has_attr("margin_names"):
        return ()
    first, *others = {as_names(names) for names in env.get_attr("margin_names") or [None]}
    if others:
        raise ContractError(
            f"The envs name their margins both {first} and {others[0]}. Give all the same, in one order."
        )
    return first


def action_masks(env: Any) -> list[th.Tensor]:
    """The actions that an env's method `action_masks` allows now: for each choice, bools of shape `(n_envs, options)`.

    Args:
        env: An SB3 `VecEnv` or a `TensorVecEnv` with discrete actions.
    """
    given = env.action_masks() if isinstance(env, TensorVecEnv) else np.stack(env.env_method("action_masks"))  # type: ignore[attr-defined]
    masks, space = th.as_tensor(given).bool().reshape(env.num_envs, -1), env.action_space
    widths = np.ravel(getattr(space, "nvec", spaces.flatdim(space))).tolist()
    widths = [2] * widths[0] if isinstance(space, spaces.MultiBinary) else widths
    if masks.shape[1] != sum(widths):
        raise ContractError(f"An action mask has {masks.shape[1]} entries. For {space}, give {sum(widths)}.")
    return list(masks.split(widths, dim=1))
