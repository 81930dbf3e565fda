"""What all adapters share. A simulator only steps; episodes, resets and margins are handled here."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces

import safety_sb3 as s3

Margin = Callable[[Any], Any]
Margins = Margin | Mapping[str, Margin]


def require_kind(env: Any, kind: type, user: str, remedy: str) -> None:
    """Refuse what is not the simulator that the adapter named `user` is for."""
    if not isinstance(env, kind):
        raise s3.ContractError(f"{user} got a {type(env).__name__}. {remedy}")


def as_tensor(array: Any) -> th.Tensor:
    """A tensor on the array's own device, which shares its memory."""
    if isinstance(array, th.Tensor | np.ndarray) or not hasattr(array, "__dlpack__"):
        return th.as_tensor(array)
    return th.from_dlpack(array)


class Adapter(s3.TensorVecEnv):
    """A simulator that never resets by itself. Each `from_...` function passes these keywords on.

    Args:
        task: What certificates call the simulator.
        num_envs: The number of copies.
        actions: The simulator's space for one action.
        own_limit: The simulator's time limit, if it has one.
        max_episode_steps: The time limit. It may be shorter than the simulator's own, and is needed if that has none.
        action_bound: The actions lie within plus and minus this: a number, or one for each entry. It is needed if the
            simulator's actions are unbounded.
        groups: Which groups of a dict observation to keep; by default all. A name gives that group alone, as a Box,
            and a list gives a Dict. Nested groups are named `outer/inner`.
    """

    simulator: Any
    """What margins are given with `of="simulator"`."""

    def __init__(
        self,
        task: str,
        num_envs: int,
        actions: Any,
        own_limit: int | None,
        max_episode_steps: int | None = None,
        action_bound: Any = None,
        groups: str | Sequence[str] | None = None,
    ) -> None:
        self.task, self.num_envs, self._groups = task, num_envs, groups
        self._seed: int | None = None
        self.max_episode_steps = _time_limit(task, own_limit, max_episode_steps)
        actions, self._obs = _bounded(task, actions, action_bound), self._parts(self._start(None))
        boxes: dict[str, Any] = {key: _space_of(part) for key, part in self._obs.items()}
        observations = boxes[""] if "" in boxes else spaces.Dict(boxes)
        super().__init__(num_envs, observations, actions, next(iter(self._obs.values())).device)
        self._age = th.zeros(num_envs, dtype=th.int64, device=self.device)

    @abstractmethod
    def _start(self, seed: int | None) -> Any:
        """Begin a new episode in every copy, and return the simulator's observations."""

    @abstractmethod
    def _restart(self, envs: th.Tensor) -> Any:
        """The same for the copies whose flags are set. Only their rows of the result are read."""

    @abstractmethod
    def _step(self, actions: th.Tensor) -> tuple[Any, Any, Any, Any]:
        """The observations, rewards, terminations and truncations of a step, with no reset."""

    def _parts(self, obs: Any) -> dict[str, th.Tensor]:
        """Copies, since a simulator may overwrite its buffers. A Box has the key ""."""
        found = flattened(obs)
        chosen = [self._groups] if isinstance(self._groups, str) else self._groups
        if chosen is not None and not (chosen and set(chosen) <= set(found)):
            known = "has no groups. Leave it out" if "" in found else f"has {list(found)}. Name some of these"
            raise s3.ContractError(f"groups={self._groups!r}, but {self.task} {known}.")
        kept = {"" if isinstance(self._groups, str) else key: as_tensor(found[key]) for key in chosen or found}
        if any(part.shape[:1] != (self.num_envs,) for part in kept.values()):
            raise s3.ContractError(
                f"{self.task} has {self.num_envs} copies, but not a row of observations for each. Remove the wrapper "
                "that takes its batches apart."
            )
        return {
            key: (part if part.ndim > 1 else part[:, None]).to(
                th.uint8 if part.dtype == th.uint8 else th.float32, copy=True
            )
            for key, part in kept.items()
        }

    def _observed(self) -> Any:
        return self._obs.get("", self._obs)

    def seed(self, seed: int | None = None) -> None:
        self._seed = seed

    def reset(self) -> Any:
        seed, self._seed = self._seed, None
        self._obs, self._age = self._parts(self._start(seed)), th.zeros_like(self._age)
        return self._observed()

    def reset_where(self, envs: th.Tensor) -> Any:
        if envs.any():
            # The other copies keep their reading, which a second one with fresh noise would replace.
            self._obs = {
                key: th.where(envs.reshape(-1, *[1] * (part.ndim - 1)), part, self._obs[key])
                for key, part in self._parts(self._restart(envs)).items()
            }
            self._age = self._age * ~envs
        return self._observed()

    def step_tensor(self, actions: th.Tensor) -> Any:
        obs, *columns = self._step(actions)
        self._obs, self._age = self._parts(obs), self._age + 1
        self.final_obs = self._observed()
        reward, ended, cut = (as_tensor(one).to(self.device).expand(self.num_envs).clone() for one in columns)
        dones = ended.bool() | cut.bool() | (self._age >= self.max_episode_steps)
        return self.reset_where(dones), reward, dones, dones & ~ended.bool(), None


def adapted(
    make: Callable[..., Adapter],
    g: Margins,
    l: Margin | None,
    of: Literal["observation", "simulator"] = "observation",
    **settings: Any,
) -> s3.TensorVecEnv:
    """The adapter with its margins, which never pass through the simulator's reward."""
    if of not in ("observation", "simulator"):
        raise s3.ContractError(f"of={of!r} is unknown. Pass 'observation' or 'simulator'.")
    if of == "observation":
        return s3.with_margins(make(**settings), g, l)

    def reading(margin: Any) -> Any:
        return partial(_of_simulator, margin) if callable(margin) else margin

    limits = {name: reading(margin) for name, margin in g.items()} if isinstance(g, Mapping) else reading(g)
    return s3.with_margins(make(**settings), limits, reading(l), of="env")


def _of_simulator(margin: Margin, adapter: Adapter) -> th.Tensor:
    return as_tensor(margin(adapter.simulator)).clone()


def flattened(obs: Any, name: str = "") -> dict[str, Any]:
    """The arrays in nested dicts, by their paths."""
    if not isinstance(obs, Mapping):
        return {name: obs}
    return {key: part for own, one in obs.items() for key, part in flattened(one, f"{name}/{own}".lstrip("/")).items()}


def _space_of(part: th.Tensor) -> spaces.Box:
    shape = tuple(part.shape[1:])
    return spaces.Box(0, 255, shape, np.uint8) if part.dtype == th.uint8 else spaces.Box(-np.inf, np.inf, shape)


def _time_limit(task: str, own: int | None, given: Any) -> int:
    if given is None and own is None:
        raise s3.ContractError(f"{task} has no time limit. Pass max_episode_steps.")
    limit: Any = own if given is None else given
    if isinstance(limit, bool) or not isinstance(limit, Integral) or int(limit) < 1:
        raise s3.ContractError(f"max_episode_steps={limit!r} is no time limit. Pass a whole number, 1 or more.")
    if own is not None and int(limit) > own:
        raise s3.ContractError(f"{task} cuts episodes after {own} steps. For {limit}, raise its own limit too.")
    return int(limit)


def _bounded(task: str, space: Any, bound: Any) -> spaces.Space:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and bound is None:
        return space
    if not hasattr(space, "low"):
        raise s3.ContractError(f"{task} has the actions {space}. Give it a Box, or discrete ones and no action_bound.")
    sizes = np.asarray(np.inf if bound is None else bound, np.float32)
    if sizes.shape not in ((), tuple(space.shape)) or not (sizes > 0).all():
        raise s3.ContractError(f"action_bound={bound!r} is not usable. Pass one positive number, or {space.shape}.")
    low, high = (np.broadcast_to(np.float32(one), space.shape).clip(-sizes, sizes) for one in (space.low, space.high))
    if not np.isfinite([low, high]).all():
        raise s3.ContractError(
            f"{task}'s actions are unbounded, and what is safe depends on how large they may be. Pass action_bound, "
            "such as 1.0."
        )
    return spaces.Box(low, high)
