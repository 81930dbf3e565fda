"""Reference problems. Importing `safety_sb3` registers them with Gymnasium."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from safety_sb3.envs.air3d import Air3D
from safety_sb3.envs.bicycle import Bicycle5D
from safety_sb3.envs.double_integrator import DoubleIntegrator
from safety_sb3.envs.dubins import Dubins
from safety_sb3.envs.set_point import SetPointCart
from safety_sb3.envs.system import System, SystemEnv
from safety_sb3.errors import ContractError, did_you_mean, require_counts
from safety_sb3.registry import REGISTRY, EnvSpec

if TYPE_CHECKING:
    import torch as th

    from safety_sb3.tensor_env import TensorVecEnv

__all__ = ["Air3D", "Bicycle5D", "DoubleIntegrator", "Dubins", "SetPointCart", "System", "make_tensor_env"]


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
        parameters: The env's own. A reference env takes those of its class in `safety_sb3.envs`, and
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


def _env(
    system: Callable[..., System], discrete: bool = False, render_mode: str | None = None, **parameters: Any
) -> SystemEnv:
    return system(**parameters).as_env(discrete, render_mode)


def _tensor_env(
    system: Callable[..., System],
    num_envs: int,
    device: Any,
    max_episode_steps: int,
    discrete: bool = False,
    **parameters: Any,
) -> "TensorVecEnv":
    return system(**parameters).as_tensor_env(num_envs, device, max_episode_steps, discrete)


def _any_cart(goal_conditioned: bool = False, **parameters: Any) -> System:
    return (SetPointCart if goal_conditioned else DoubleIntegrator)(**parameters)


_cart, _cart_tensors = partial(_env, _any_cart), partial(_tensor_env, _any_cart)
_car, _car_tensors = partial(_env, Dubins), partial(_tensor_env, Dubins)
_planes, _planes_tensors = partial(_env, Air3D), partial(_tensor_env, Air3D)
_bicycle, _bicycle_tensors = partial(_env, Bicycle5D), partial(_tensor_env, Bicycle5D)
