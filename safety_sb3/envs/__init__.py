"""Reference problems. Importing `safety_sb3` registers them with Gymnasium."""

from functools import partial
from typing import TYPE_CHECKING, Any

from safety_sb3.envs.air3d import Air3D
from safety_sb3.envs.double_integrator import DoubleIntegrator
from safety_sb3.envs.dubins import Dubins
from safety_sb3.envs.gymnasium_env import SystemEnv
from safety_sb3.envs.system import System
from safety_sb3.errors import ContractError, did_you_mean, require_counts
from safety_sb3.registry import REGISTRY, EnvSpec

if TYPE_CHECKING:
    import torch as th

    from safety_sb3.tensor_env import TensorVecEnv

__all__ = ["Air3D", "DoubleIntegrator", "Dubins", "make_tensor_env"]


def make_tensor_env(
    env_id: str,
    num_envs: int,
    device: "th.device | str" = "cpu",
    *,
    max_episode_steps: int | None = None,
    **parameters: Any,
) -> "TensorVecEnv":
    """A reference env, or a plugin's, as a `TensorVecEnv`, with the keywords that `gymnasium.make` takes for it.

    Args:
        env_id: Its Gymnasium id, such as `"safety_sb3/Dubins-v0"`.
        num_envs: The number of copies.
        device: Where they run.
        max_episode_steps: The time limit; by default the registered one.
        parameters: The env's own. A reference env takes those of `DoubleIntegrator`, `Dubins` or `Air3D`, and
            `discrete=True` for three actions (lowest, none, highest) in place of a Box.
    """
    require_counts(max_episode_steps=max_episode_steps)
    offers = {name: offer for name, offer in REGISTRY.catalogue().offers[EnvSpec].items() if offer.spec.tensor_target}
    if env_id in REGISTRY.catalogue().offers[EnvSpec].keys() - offers.keys():
        raise ContractError(f"{env_id} has no tensor form, as its EnvSpec has no tensor_target. Use gymnasium.make.")
    if env_id not in offers:
        raise ContractError(
            f"No tensor env is named {env_id!r}.{did_you_mean(env_id, offers)} There are {list(offers)}."
        )
    spec, plugin = offers[env_id]
    steps = max_episode_steps or spec.max_episode_steps
    return plugin.resolve(spec.tensor_target)(num_envs=num_envs, device=device, max_episode_steps=steps, **parameters)


def _env(system: type[System], discrete: bool = False, **parameters: Any) -> SystemEnv:
    # SB3 asks every env that it builds from an id for a render mode, and tries again without on a TypeError.
    if parameters.pop("render_mode", None) is not None:
        raise TypeError(f"{system.__name__} has no rendering. Leave render_mode out.")
    return SystemEnv(system(**parameters), discrete)


def _tensor_env(
    system: type[System], num_envs: int, device: Any, max_episode_steps: int, discrete: bool = False, **parameters: Any
) -> "TensorVecEnv":
    from safety_sb3.envs.batched_env import SystemTensorEnv

    return SystemTensorEnv(system(**parameters), num_envs, device, discrete, max_episode_steps)


_cart, _cart_tensors = partial(_env, DoubleIntegrator), partial(_tensor_env, DoubleIntegrator)
_car, _car_tensors = partial(_env, Dubins), partial(_tensor_env, Dubins)
_planes, _planes_tensors = partial(_env, Air3D), partial(_tensor_env, Air3D)
