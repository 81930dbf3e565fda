"""Reference problems. Importing `safety_sb3` registers them with Gymnasium."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym

from safety_sb3.envs.air3d import Air3D
from safety_sb3.envs.double_integrator import DoubleIntegrator
from safety_sb3.envs.dubins import Dubins
from safety_sb3.envs.gymnasium_env import SystemEnv
from safety_sb3.envs.system import System
from safety_sb3.errors import ContractError, did_you_mean

if TYPE_CHECKING:
    import torch as th

    from safety_sb3.tensor_env import TensorVecEnv

__all__ = ["Air3D", "DoubleIntegrator", "Dubins", "make_tensor_env"]

_SYSTEMS: dict[str, type[System]] = {
    "safety_sb3/DoubleIntegrator-v0": DoubleIntegrator,
    "safety_sb3/Dubins-v0": Dubins,
    "safety_sb3/Air3D-v0": Air3D,
}


def make_tensor_env(
    env_id: str,
    num_envs: int,
    device: "th.device | str" = "cpu",
    *,
    discrete: bool = False,
    max_episode_steps: int | None = None,
    **parameters: float,
) -> "TensorVecEnv":
    """A reference env as a `TensorVecEnv`, with the keywords that `gymnasium.make` takes for it.

    Args:
        env_id: Its Gymnasium id, such as `"safety_sb3/Dubins-v0"`.
        num_envs: The number of copies.
        device: Where they run.
        discrete: Whether there are three actions (lowest, none, highest) in place of a Box.
        max_episode_steps: The time limit; by default the registered one.
        parameters: The parameters of `DoubleIntegrator`, `Dubins` or `Air3D`.
    """
    from safety_sb3.envs.batched_env import SystemTensorEnv

    if env_id not in _SYSTEMS:
        raise ContractError(f"No reference env is named {env_id!r}.{did_you_mean(env_id, _SYSTEMS)}")
    system = _SYSTEMS[env_id](**parameters)
    return SystemTensorEnv(system, num_envs, device, discrete, max_episode_steps or system.horizon)


def _make_env(env_id: str, discrete: bool = False, **parameters: Any) -> SystemEnv:
    # SB3 asks every env that it builds from an id for a render mode, and tries again without on a TypeError.
    if parameters.pop("render_mode", None) is not None:
        raise TypeError(f"{env_id} has no rendering. Leave render_mode out.")
    return SystemEnv(_SYSTEMS[env_id](**parameters), discrete)


for _id, _system in _SYSTEMS.items():
    gym.register(_id, f"{__name__}:_make_env", max_episode_steps=_system.horizon, kwargs={"env_id": _id})
