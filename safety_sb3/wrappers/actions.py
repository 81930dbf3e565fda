"""Other action spaces for an env: with a disturbance, flattened, or incremental."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3._observations import Obs
from safety_sb3.errors import ContractError, did_you_mean
from safety_sb3.stepping.actions import require_usable_actions
from safety_sb3.tensor_env import copied
from safety_sb3.wrappers._layer import Layer, Outcome, Wrappable, attribute, described, joined

HELD = "held_action"


@described
def with_disturbance(env: Wrappable, bound: Any) -> Any:
    """Make an env a game: a second player adds to each entry of the control.

    The action becomes the control followed by the disturbance, and `ctrl_action_dim` is set. The sum is clipped to
    the env's own box, so a disturbance can weaken a saturated control but not strengthen it.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`, with a Box action and one player.
        bound: The disturbance's largest magnitude in the action's units: one number, or one for each entry. An entry
            whose bound is 0 is left undisturbed, and gets no entry in the disturbance.

    Returns:
        An env of the same kind.
    """
    return Disturbed.around(env, bound)


@described
def flatten_actions(env: Wrappable, disturbance: Sequence[str] | str = ()) -> Any:
    """Turn a Dict or Tuple of Box actions, nested or not, into one flat Box, in the order of the space's keys.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`, whose `step_tensor` then gets a dict of tensors.
        disturbance: The keys that belong to a second player. They go last, and `ctrl_action_dim` is set.

    Returns:
        An env of the same kind.
    """
    return Flattened.around(env, [disturbance] if isinstance(disturbance, str) else list(disturbance))


@described
def incremental_actions(env: Wrappable, max_change: Any, initial: Any = None) -> Any:
    """Let the action be a change to the held control, as with an actuator whose rate is limited.

    The held control is part of the state, so it is added to the observation: at the end of a flat Box, and otherwise
    under the key `"held_action"` of a Dict, where an observation that was no Dict gets the key `"observation"`. In a
    game, the disturbance stays as it is.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`, with a Box action.
        max_change: The largest change in one step: one number, or one for each entry of the control.
        initial: The held control at each start; by default zero, or the nearest to it that the box allows.

    Returns:
        An env of the same kind.
    """
    return Incremental.around(env, max_change, initial)


def _box(low: Any, high: Any) -> spaces.Box:
    return spaces.Box(np.concatenate(low, dtype=np.float32), np.concatenate(high, dtype=np.float32))


def _bounds(space: spaces.Space, wrapper: str) -> tuple[np.ndarray, np.ndarray]:
    require_usable_actions(space)
    if not isinstance(space, spaces.Box) or space.dtype is None or space.dtype.kind != "f":
        raise ContractError(f"{wrapper} needs continuous Box actions, but the env has {space}. Pass an env with those.")
    return space.low.ravel(), space.high.ravel()


def _for_each_entry(name: str, values: Any, n: int) -> np.ndarray:
    array = np.ravel(values).astype(np.float64)
    if len(array) not in (1, n) or not np.isfinite(array).all():
        raise ContractError(f"{name}={values} does not fit a control of {n} entries. Pass 1 or {n} finite numbers.")
    return np.resize(array, n)


class _NewActions(Layer):
    """From a flat Box action to the env's own. What the env reports as executed is put back into these terms."""

    def _offer(self, low: Any, high: Any) -> None:
        self.action_space = _box(low, high)
        self._range = self._array(self.action_space.low), self._array(self.action_space.high)

    def _clipped(self, action: Any) -> Array:
        return self._flat(action).clip(*self._range)

    def _member(self, flat: Array, space: Any) -> Array:
        action = self._shaped(flat, space)
        # The float32 nearest to a bound can lie outside it.
        return action if self._rows else action.clip(space.low, space.high)


class Disturbed(_NewActions):
    """What `with_disturbance` returns."""

    def __init__(self, env: Any, bound: Any) -> None:
        super().__init__(env)
        if (dim := attribute(env, "ctrl_action_dim")) is not None:
            raise ContractError(f"The env is a game already (ctrl_action_dim={dim}). Use it as it is.")
        low, high = _bounds(env.action_space, "with_disturbance")
        bounds = _for_each_entry("bound", bound, len(low))
        if bounds.min() < 0 or bounds.max() == 0:
            raise ContractError(f"bound={bound} disturbs nothing. Pass magnitudes, at least one of them above 0.")
        self._offer([low, -bounds[bounds > 0]], [high, bounds[bounds > 0]])
        self.ctrl_action_dim, self._own = len(low), env.action_space
        self._limits, self._spread = (self._array(low), self._array(high)), self._array(np.eye(len(low))[bounds > 0])

    def _step(self, action: Any) -> Outcome:
        action = self._clipped(action)
        control, push = action[..., : self.ctrl_action_dim], action[..., self.ctrl_action_dim :]
        total = (control + push @ self._spread).clip(*self._limits)
        step = self._step_env(self._member(total, self._own))
        if (executed := step.info.get("executed_action")) is not None:
            step.info["executed_action"] = joined((control + self._flat(executed) - total).clip(*self._limits), push)
        return step


Path = tuple[str | int, ...]


def _children(space: Any) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in _children(space):
            yield from _leaves(child, (*path, key))
    else:
        yield path, space


class Flattened(_NewActions):
    """What `flatten_actions` returns."""

    def __init__(self, env: Any, disturbance: list[str]) -> None:
        super().__init__(env)
        keys = list(env.action_space) if isinstance(env.action_space, spaces.Dict) else []
        for key in disturbance:
            if key not in keys:
                raise ContractError(f"The action has no key {key!r}. Choose from {keys}.{did_you_mean(key, keys)}")
        if disturbance and set(disturbance) == set(keys):
            raise ContractError(f"disturbance={disturbance} leaves no control. Leave the control's keys out.")
        order = [key for key in keys if key not in disturbance] + disturbance
        leaves = sorted(_leaves(env.action_space), key=lambda leaf: order.index(leaf[0][0]) if keys else 0)  # type: ignore[arg-type]
        low, high = zip(*(_bounds(space, "flatten_actions") for _, space in leaves), strict=True)
        edges = np.cumsum([0, *map(len, low)]).tolist()
        self._offer(low, high)
        self._own = env.action_space
        self._columns = {path: slice(edges[i], edges[i + 1]) for i, (path, _) in enumerate(leaves)}
        if disturbance:
            self.ctrl_action_dim = min(part.start for path, part in self._columns.items() if path[0] in disturbance)

    def _part(self, action: Array, space: spaces.Space, path: Path) -> Any:
        if path in self._columns:
            return self._member(action[..., self._columns[path]], space)
        parts = {key: self._part(action, child, (*path, key)) for key, child in _children(space)}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())

    def _step(self, action: Any) -> Outcome:
        step = self._step_env(self._part(self._clipped(action), self._own, ()))
        if (ran := step.info.get("executed_action")) is not None:
            step.info["executed_action"] = joined(*(self._flat(reduce(getitem, path, ran)) for path in self._columns))
        return step


class Incremental(_NewActions):
    """What `incremental_actions` returns."""

    def __init__(self, env: Any, max_change: Any, initial: Any) -> None:
        super().__init__(env)
        low, high = _bounds(env.action_space, "incremental_actions")
        dim = self._dim = attribute(env, "ctrl_action_dim") or len(low)
        change = _for_each_entry("max_change", max_change, dim)
        if change.min() <= 0:
            raise ContractError(f"max_change={max_change} cannot move the control. Pass numbers above 0.")
        self._offer([-change, low[dim:]], [change, high[dim:]])
        low, high = low[:dim], high[:dim]
        first = np.zeros(dim).clip(low, high) if initial is None else _for_each_entry("initial", initial, dim)
        if not np.allclose(first, first.clip(low, high)):
            raise ContractError(f"initial={initial} is outside the env's box. Pass a control from {low} to {high}.")
        self._limits, self._own = (self._array(low), self._array(high)), env.action_space
        self._held = self._first = self._array(np.tile(first, (*self._rows, 1)))
        seen = env.observation_space
        if isinstance(seen, spaces.Box) and len(seen.shape) == 1:
            self.observation_space = _box([seen.low, low], [seen.high, high])
        else:
            subspaces = dict(seen.spaces) if isinstance(seen, spaces.Dict) else {"observation": seen}
            if HELD in subspaces:
                raise ContractError(f"The observation has a key {HELD!r} already. Rename it.")
            self.observation_space = spaces.Dict(subspaces | {HELD: _box([low], [high])})

    def _step(self, action: Any) -> Outcome:
        action, dim = self._clipped(action), self._dim
        self._held = sent = (self._held + action[..., :dim]).clip(*self._limits)
        step = self._step_env(self._member(joined(sent, action[..., dim:]), self._own))
        if (executed := step.info.get("executed_action")) is not None:
            ran = self._flat(copied(executed))
            self._held = ran[..., :dim]
            step.info["executed_action"] = joined(action[..., :dim] + self._held - sent, ran[..., dim:])
        return step

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        self._held = self._choose(envs, self._first, self._held)
        return obs

    def _observe(self, obs: Obs, envs: Array = None) -> Obs:
        if isinstance(space := self.observation_space, spaces.Box):
            return self._shaped(joined(self._flat(obs), self._held), space)
        held = self._shaped(copied(self._held), space[HELD])
        return {**(obs if isinstance(obs, dict) else {"observation": obs}), HELD: held}
