"""An env behind a safety filter, so that a task policy can learn while it is shielded."""

import math
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from safety_sb3._observations import Obs, flat, map_parts, to_device
from safety_sb3.controller import observed_space, unread_keys
from safety_sb3.errors import ContractError
from safety_sb3.networks.privileged import without
from safety_sb3.shield.filter import Carried, SafetyFilter
from safety_sb3.shield.provenance import identify_env, simulator_name
from safety_sb3.stepping.batching import Wrapper, as_batch, layers
from safety_sb3.stepping.game import has_disturbance, split
from safety_sb3.stepping.user_normalizer import statistics_of
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorVecNormalize, TensorWrapper
from safety_sb3.wrappers._kinds import Wrappable, control_dim_of, described, flags, opened


@described
def with_filter(env: Wrappable, shield: SafetyFilter) -> Any:
    """Pass every action through a filter. The reward, which may be any task's, is left as it is.

    What ran is reported as `executed_action`, which this library's replay stores. Each env has a latch and a memory
    of its own, so many may share one filter, which then counts for all in its process. On a game, only the control is
    filtered.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`, which observes and acts as the filter's model was trained
            to. Put any normalising wrapper outside.
        shield: A filter of any kind. If its certificate was made on another env, you get a warning.

    Returns:
        An env of the same kind. A Gymnasium one sets `info["intervened"]`. A tensor one has the attribute
            `intervened`, and logs `env/intervention_rate`.
    """
    env = opened(env)
    if not isinstance(shield, SafetyFilter):
        raise ContractError(f"A {type(shield).__name__} is not a filter. Pass safety_sb3.BarrierFilter(model, ...).")
    model, own = shield.controller, shield.controller.action_space
    is_game = model.disturbance_space is not None and has_disturbance(own, env.action_space)
    dim = control_dim_of(env) or (spaces.flatdim(own) if is_game else None)
    control = env.action_space if dim is None else split(env.action_space, dim)[0]
    shapes = map_parts(
        lambda space: _channels_first(space, space.shape), without(env.observation_space, unread_keys(model))
    )
    if control != own or shapes != map_parts(lambda space: space.shape, observed_space(model)):
        raise ContractError(
            f"The filter's model observes {observed_space(model)} and controls {own}, but the env has "
            f"{env.observation_space} and {control}. Build the env as it was built for that model."
        )
    shield._warn_of_arrivals()
    _warn_of_another_env(env, shield)
    if not isinstance(env, TensorVecEnv):
        return Filtered(env, shield, dim)
    if any(isinstance(layer, TensorVecNormalize) and statistics_of(layer) for layer in layers(env)):
        raise ContractError(
            "A filter needs the env's own units. Apply with_filter first, and TensorVecNormalize after it."
        )
    return TensorFiltered(env, shield, dim)


def _warn_of_another_env(env: Any, shield: SafetyFilter) -> None:
    if (certificate := shield.certificate) is None:
        return
    batch = as_batch(env, monitor_wrapper=False)
    here = identify_env(batch)
    # Format 1 has only words for its env, which name a System with its parameters, and any other by its class.
    is_same = here == certificate.env if certificate.env else simulator_name(batch) in certificate.starts
    if not is_same:
        warnings.warn(
            f"The filter's certificate is for {certificate.env or certificate.starts}. It says nothing of this env, "
            f"{here}. Certify the filter on this one, or build it with threshold= in place of the certificate.",
            stacklevel=4,
        )


def _channels_first(space: spaces.Space, axes: tuple[int, ...]) -> tuple[int, ...]:
    is_last = is_image_space(space) and not is_image_space_channels_first(space)  # type: ignore[arg-type]
    return (axes[2], axes[0], axes[1]) if is_last else axes


class Filtered(Wrapper):
    """`with_filter` on a Gymnasium env."""

    def __init__(self, env: Any, shield: SafetyFilter, dim: int | None) -> None:
        super().__init__(env)
        self.shield, self._dim = shield, dim

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._obs, self._carried = map_parts(np.array, obs), Carried()
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        control = action if self._dim is None else np.asarray(action)[: self._dim]
        safe, intervened, self._carried = self.shield._filter(self._obs, control, self._carried)
        if self._dim is not None:
            safe = np.concatenate([safe, np.asarray(action, safe.dtype)[self._dim :]])
        obs, reward, terminated, truncated, info = self.env.step(safe)
        self._obs, executed = map_parts(np.array, obs), info.get("executed_action")
        if executed is None:
            executed = safe
        else:
            self._carried = self.shield._amended(self._carried, th.tensor(np.reshape(executed, (1, -1))))
        return obs, reward, terminated, truncated, info | {"executed_action": executed, "intervened": bool(intervened)}


class TensorFiltered(TensorWrapper):
    """`with_filter` on a tensor env."""

    def __init__(self, venv: TensorVecEnv, shield: SafetyFilter, dim: int | None) -> None:
        super().__init__(venv)
        self.shield, self._dim = shield, dim or math.prod(venv.action_space.shape or ())
        self.intervened = th.zeros(self.num_envs, dtype=th.bool, device=shield.controller.device)
        self._carried = Carried()

    def _on_obs(self, obs: Obs) -> None:
        def copy(space: spaces.Space, part: th.Tensor) -> th.Tensor:
            part = part.reshape(self.num_envs, *space.shape or ())
            return part.permute(0, *_channels_first(space, tuple(range(1, part.ndim)))).clone()

        self._obs = map_parts(copy, self.observation_space, to_device(obs, self.shield.controller.device))

    def reset(self) -> Obs:
        self._carried = Carried()
        return super().reset()

    def reset_where(self, envs: th.Tensor) -> Obs:
        self._carried = self._carried.cleared(envs)
        return super().reset_where(envs)

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        rows = flat(actions).to(self.intervened.device)
        decision, carried = self.shield._advance(self._obs, rows[:, : self._dim], self._carried)
        rows = th.cat([decision.actions, rows[:, self._dim :]], dim=1)
        dtype = th.float32 if isinstance(self.action_space, spaces.Box) else actions.dtype
        safe = rows.to(self.device, dtype).reshape(actions.shape)
        result = super().step_tensor(safe.clone())
        if self.executed_action is None:
            self.executed_action = safe
        else:
            carried = self.shield._amended(carried, flat(self.executed_action))
        self.intervened, self._carried = decision.intervened, carried.cleared(flags(self, "dones", result[2]))
        return result

    def metrics(self) -> dict[str, Any]:
        return {**super().metrics(), "intervention_rate": self.shield.intervention_rate}
