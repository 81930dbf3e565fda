"""A port turns either kind of batched env into one step record, and refuses what would be silently wrong."""

import math
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from safety_sb3._arrays import namespace, upload
from safety_sb3._observations import Obs, choose_rows, from_user, map_parts, parts, storage_dtype
from safety_sb3._torch import keep_freed_memory
from safety_sb3.errors import NO_MARGIN, ContractError
from safety_sb3.modes import Mode
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.allowance import CURRENT
from safety_sb3.stepping.batching import BatchedEnv, has_attribute, layers, margin_names_of
from safety_sb3.stepping.final_steps import keeping_final_steps
from safety_sb3.stepping.margins import as_column, as_number, as_row, as_table
from safety_sb3.stepping.memory import Memory, forgotten
from safety_sb3.stepping.precision import Digits, digits_of
from safety_sb3.stepping.reward_wrappers import refuse_reward_wrappers
from safety_sb3.tensor_env import Flags, TensorVecEnv

_FLOAT = np.dtype(np.float32)
_CPU = th.device("cpu")
_NUMBERS = frozenset({float, np.float32, np.float64})
BROKEN = np.float32(-(2.0**-100))
"""The margin of a step in which the simulator broke. Being negative, it is a failure to all that does not know it."""


@dataclass(slots=True)
class Step:
    """One step of every env. Nothing in it shares memory with the env.

    Observations and actions are tensors on the port's device. The scalars are NumPy arrays, which a tensor env
    yields in one read, so that bookkeeping never waits for the device again.
    """

    obs: Obs
    """Where the next step starts, after any reset."""
    next_obs: Obs
    """Where this step arrived, before any reset."""
    executed_action: th.Tensor
    """What ran, in the env's units, one flat row for each env."""
    g: np.ndarray
    signals: dict[str, np.ndarray]
    dones: np.ndarray
    timeouts: np.ndarray
    """Done only because of a time limit."""
    lost: np.ndarray
    """Done without a final observation, so that `next_obs` is the one after the reset."""
    infos: list[dict[str, Any]]
    margins: np.ndarray | None = None
    """A column for each of the port's `margin_names`, if there are any. Their minimum is `g`."""
    offered_l: Any = None
    """A tensor env's own `l_x`, whether or not the mode needs it. Unlike the rest, it is neither checked nor copied."""
    flags_on_device: Any = None
    """A tensor env's `dones` and `timeouts`, as two columns of numbers."""
    policy_mask: np.ndarray | None = None
    """False where another controller drove. None if the port does not read it, or the env gives none."""
    info_keys: Set[str] = frozenset()
    """Those of all `infos` as the env gave them, which spares a search through each."""

    @property
    def broken(self) -> np.ndarray:
        """Where the simulator lost the episode. The step's other numbers there say nothing about the env."""
        return self.g == BROKEN


class Port(ABC):
    """The part of stepping that both kinds of env share."""

    memory: Memory | None = None
    """With one, all observations that it gives are windows."""
    reads_policy_mask = False
    _digits: list[Digits] | None = None

    def __init__(self, env: BatchedEnv, mode: Mode, device: th.device) -> None:
        self.env, self.mode, self.device = env, mode, device
        self.n_envs = env.num_envs
        self.units = ActionUnits(env.action_space, device)
        self._action_shape = (self.n_envs, *(env.action_space.shape or ()))
        self.margin_names = margin_names_of(env) if mode.is_margin else ()
        self.n_steps, self._sum_of_g, self._allowance = 0, 0.0, CURRENT.get()

    def reset(self) -> Obs:
        """Start a new episode in every env."""
        return self.adopt(self.env.reset())

    def adopt(self, obs: Obs) -> Obs:
        """A checked copy of observations that the env returned from `reset`."""
        given, obs = obs, self.copy(obs)
        self._require_finite_obs(obs)
        if self._digits is None:
            self._digits = digits_of(self.env.observation_space, given)
        self._require_precision(given)
        self._window = obs if self.memory is None else self.memory.window(obs)
        return self._window

    def restarted(self, envs: np.ndarray, obs: Obs) -> Obs:
        """As `adopt`, where only the flagged envs begin an episode, and the others go on."""
        going_on = self._window if self.memory is not None else self.copy(obs)
        self._window = choose_rows(upload(envs, self.device), self.adopt(obs), going_on)
        return self._window

    def step(self, actions: th.Tensor) -> Step:
        """Step with actions in the env's units, which are clipped to its bounds."""
        if self._allowance is not None:
            self._allowance.spend(self.n_envs)
        self.n_steps += 1
        step, is_finite = self._step(self.units.clip(actions.to(self.device).reshape(self.n_envs, -1)))
        if self.mode.is_margin and self._gives_no_margin(step):
            raise ContractError(
                "with_filter gave back the task's reward, and a margin is needed. Pass reward='margin'."
            )
        if not is_finite:
            self._require_finite({"the reward": step.g, **step.signals, "executed_action": step.executed_action})
            self._require_finite_obs(step.next_obs)
            self._require_finite_obs(step.obs)
        if step.margins is not None:
            self._require_minimum(step.margins, step.g)
        if (memory := self.memory) is not None:
            state, obs = memory.after(self._window, step.executed_action), step.obs
            step.obs = step.next_obs = memory.window(step.next_obs, state)
            if step.dones.any():
                step.obs = memory.window(obs, forgotten(state, step.dones))
            self._window = step.obs
        return step

    def _gives_no_margin(self, step: Step) -> bool:
        return NO_MARGIN in step.info_keys and any(info.get(NO_MARGIN) for info in step.infos)

    def _require_precision(self, given: Obs, g: Any = None, dones: Any = None) -> None:
        self._digits = [one for one in self._digits or () if len(one.entries)]
        for one in self._digits:
            one.see(given, g, dones)

    def _as_mask(self, column: np.ndarray) -> np.ndarray:
        if (wrong := (column != 0) & (column != 1)).any():
            remedy = "Give 1 where the learner's action ran, and 0 where another controller drove."
            raise self._refusal(f"policy_mask is {column[wrong][0]}", int(wrong.argmax()), remedy)
        return column != 0

    def _require_minimum(self, margins: np.ndarray, g: np.ndarray) -> None:
        if not np.isfinite(margins).all():
            self._require_finite({f"the margin {name!r}": margins[:, i] for i, name in enumerate(self.margin_names)})
        lowest, self._sum_of_g = margins.min(1), self._sum_of_g + float(np.abs(g).mean())
        # An env may compute the two in different precisions.
        if (differs := np.abs(lowest - g) > 1e-4 * np.abs(g) + 1e-5 * self._sum_of_g / self.n_steps).any():
            i = int(differs.argmax())
            name = self.margin_names[margins[i].argmin()]
            cause = f"the reward is {g[i]:.6g}, but the lowest named margin, {name!r}, is {lowest[i]:.6g}"
            raise self._refusal(cause, i, "Name every limit, and return their minimum as the reward.")

    @abstractmethod
    def _step(self, actions: th.Tensor) -> tuple[Step, bool]:
        """The record, and whether its numbers add up to a finite sum, which is a quick test that all are finite."""

    def _require_finite(self, columns: dict[str, Any], remedy: str = "Return a finite number.") -> None:
        for name, column in columns.items():
            if not (finite := namespace(column).isfinite(column).reshape(self.n_envs, -1).all(1)).all():
                i = int(from_user(finite).argmin())
                raise self._refusal(f"{name} is {from_user(column)[i]}", i, remedy)

    def native(self, obs: Obs) -> Obs:
        """Tensors in the form that this kind of env returns, which is what SB3's callbacks expect."""
        return obs

    def endings(self, step: Step) -> dict[str, Any]:
        """Where episodes ended, for callbacks."""
        return {"dones": step.dones}

    def copy(self, obs: Obs) -> Obs:
        """A batch of observations as fresh tensors on the port's device."""

        def convert(space: Any, part: Any) -> th.Tensor:
            shape = (self.n_envs, *space.shape)
            if type(part) is np.ndarray and part.shape == shape and part.dtype == space.dtype == _FLOAT:
                # The usual case, which needs no conversion.
                tensor = th.from_numpy(part.copy())
                return tensor if self.device is _CPU else tensor.to(self.device)
            tensor = part.detach() if isinstance(part, th.Tensor) else th.from_numpy(np.array(part))
            if tensor.shape[:1] != (self.n_envs,) or _axes(tensor.shape[1:]) != _axes(space.shape):
                raise ContractError(
                    f"The env returned observations of shape {tuple(tensor.shape)}. With {self.n_envs} envs and "
                    f"{space}, return the shape {(self.n_envs, *space.shape)}."
                )
            return tensor.to(self.device, storage_dtype(space), copy=True).reshape(shape)

        return map_parts(convert, self.env.observation_space, obs)

    def _require_finite_obs(self, obs: Obs) -> None:
        named = {f"observation[{key!r}]" if key else "the observation": part for key, part in parts(obs).items()}
        self._require_finite(named, "Return finite numbers.")

    def _refusal(self, cause: str, env_index: int, remedy: str) -> ContractError:
        return ContractError(f"In env {env_index} at step {self.n_steps}, {cause}. {remedy}")


class NumpyPort(Port):
    """For an SB3 `VecEnv`."""

    env: VecEnv

    def __init__(self, env: VecEnv, mode: Mode) -> None:
        super().__init__(env, mode, _CPU)
        self._step_env = keeping_final_steps(env)

    def native(self, obs: Obs) -> Obs:
        return map_parts(th.Tensor.numpy, obs)

    def _step(self, actions: th.Tensor) -> tuple[Step, bool]:
        space = self.env.action_space
        sent = actions.numpy().astype(space.dtype).reshape(self._action_shape)
        if isinstance(space, spaces.Box) and space.dtype != np.float32:
            # The float32 nearest to a bound can lie outside it.
            sent = sent.clip(space.low, space.high)
        raw_obs, rewards, raw_dones, infos = self._step_env(sent)
        dones = np.array(raw_dones, bool).reshape(self.n_envs)
        timeouts, lost = np.zeros(self.n_envs, bool), np.zeros(self.n_envs, bool)
        obs, ended = self.copy(raw_obs), dones.nonzero()[0].tolist()
        next_obs = self.copy(raw_obs) if ended else obs
        arrivals = parts(self.native(next_obs)) if ended else {}
        for i in ended:
            timeouts[i] = infos[i].get("TimeLimit.truncated", False)
            final_obs = infos[i].get("terminal_observation")
            lost[i] = final_obs is None
            if final_obs is not None:
                for key, part in arrivals.items():
                    part[i] = np.asarray(parts(final_obs)[key]).reshape(part.shape[1:])
        keys = set().union(*infos)
        offered = enumerate(infos) if "executed_action" in keys else ()
        replaced = [i for i, info in offered if info.get("executed_action") is not None]
        for i in replaced:
            actions.numpy()[i] = np.ravel(infos[i]["executed_action"])
        g = np.array(rewards, np.float32).reshape(self.n_envs)
        signals = {name: self._signal(infos, name) for name in self.mode.signals}
        step = Step(obs, next_obs, actions, g, signals, dones, timeouts, lost, infos, self._margins(infos))
        step.info_keys = keys
        if self._digits:
            self._require_precision(raw_obs, g, dones)
        if self.reads_policy_mask and "policy_mask" in keys:
            step.policy_mask = self._as_mask(np.array([self._flag(info.get("policy_mask")) for info in infos]))
        elif self.reads_policy_mask and self.n_steps == 1:
            self._refuse_private_mask()
        tensors = _float_parts(obs, next_obs, *[actions] * bool(replaced))
        arrays = (g, *signals.values(), *map(th.Tensor.numpy, tensors))
        # The sum of squares, since NumPy has no quicker reduction for small arrays.
        return step, math.isfinite(sum(map(np.vdot, arrays, arrays)))

    def _refuse_private_mask(self) -> None:
        """An env that has ended is reset before its attribute could be read. A tensor env's is honoured."""
        name, stack = "_policy_mask", layers(self.env)
        is_tensor = isinstance(stack[-1], TensorVecEnv)
        if any(name in vars(one) for one in stack if isinstance(one, VecEnv)) or (
            not is_tensor and self.env.has_attr(name)
        ):
            raise ContractError(
                f"The env has {name}, which is read only on a TensorVecEnv. Give it on every step as "
                "info['policy_mask']: 1 where the learner's action ran, and 0 where another controller drove."
            )

    def _flag(self, given: Any) -> float:
        if given is None or isinstance(given, bool | np.bool_):
            return float(given is None or given)
        return as_number(f"At step {self.n_steps}, info['policy_mask']", given)

    def _margins(self, infos: list[dict[str, Any]]) -> np.ndarray | None:
        if not (names := self.margin_names):
            return None
        rows: list[Any] = [info.get("margins") for info in infos]
        shape = (len(names),)
        for i, row in enumerate(rows):
            if type(row) is not np.ndarray or row.shape != shape or row.dtype.kind != "f":
                rows[i] = as_row(f"In env {i} at step {self.n_steps}, info['margins']", row, names)
        return np.array(rows, np.float32)

    def _signal(self, infos: list[dict[str, Any]], name: str) -> np.ndarray:
        values: list[Any] = [info.get(name) for info in infos]
        for i, value in () if _NUMBERS.issuperset(map(type, values)) else enumerate(values):
            if value is None:
                raise self._refusal(
                    f"info has no {name!r} (its keys are {list(infos[i])}), which the {self.mode.name} mode needs",
                    i,
                    f"Set info[{name!r}] on every step, or use a Safety learner if there is no target.",
                )
            values[i] = as_number(f"In env {i} at step {self.n_steps}, info[{name!r}]", value)
        return np.array(values, np.float32)


class TensorPort(Port):
    """For a `TensorVecEnv`."""

    env: TensorVecEnv

    def __init__(self, env: TensorVecEnv, mode: Mode) -> None:
        super().__init__(env, mode, env.device)
        self._infos: list[dict[str, Any]] = [{} for _ in range(self.n_envs)]

    def _gives_no_margin(self, step: Step) -> bool:
        return getattr(self.env, NO_MARGIN, False)

    def endings(self, step: Step) -> dict[str, Any]:
        dones, timeouts = ((column != 0).as_subclass(Flags) for column in step.flags_on_device)
        return {"dones": dones, "timeouts": timeouts}

    def _step(self, actions: th.Tensor) -> tuple[Step, bool]:
        env = self.env
        raw_obs, g, dones, timeouts, l_x = env.step_tensor(actions.reshape(self._action_shape).clone())
        offered = {"g": g, "dones": dones, "timeouts": timeouts, "l_x": l_x}
        names = ("g", "dones", "timeouts", *self.mode.signals)
        columns = [self._column(name, offered[name] if name in offered else getattr(env, name, None)) for name in names]
        obs = next_obs = self.copy(raw_obs)
        if env.final_obs is not None:
            next_obs = choose_rows(columns[1] != 0, self.copy(env.final_obs), obs)
        if (executed := env.executed_action) is not None:
            if not isinstance(executed, th.Tensor) or _axes(executed.shape) != _axes(self._action_shape):
                raise ContractError(
                    f"At step {self.n_steps}, executed_action is a {type(executed).__name__} of shape "
                    f"{tuple(np.shape(executed))}. Set it to a tensor of shape {self._action_shape}, or to None."
                )
            actions = executed.detach().to(actions, copy=True).reshape(actions.shape)
        total = self._total(obs, next_obs, *[actions] * (executed is not None))
        if (mask := getattr(env, "policy_mask", None) if self.reads_policy_mask else None) is not None:
            columns.append(self._column("policy_mask", mask))
        stacked, margins = th.stack([*columns, total]), None
        if self.margin_names:
            given = f"At step {self.n_steps}, the attribute margins", getattr(env, "margins", None), self.margin_names
            stacked = th.cat([stacked, as_table(*given, self.n_envs, self.device).T])
        table = stacked.cpu().numpy()
        host = list(table[: len(columns)])
        if self.margin_names:
            margins = np.ascontiguousarray(table[len(columns) + 1 :].T)
        ended, timed_out = host[1] != 0, host[2] != 0
        if (timed_out & ~ended).any():
            i = int(np.argmax(timed_out & ~ended))
            raise self._refusal("timeouts is set but dones is not", i, "Return dones = terminated | timeouts.")
        lost = ended & (env.final_obs is None)
        driven = None if mask is None else self._as_mask(host.pop())
        signals = dict(zip(self.mode.signals, host[3:], strict=True))
        step = Step(
            obs, next_obs, actions, host[0], signals, ended, timed_out, lost, self._infos, margins, l_x, columns[1:3]
        )
        step.policy_mask = driven
        if self._digits:
            self._require_precision(raw_obs, step.g, ended)
        return step, math.isfinite(np.vdot(table, table))

    def _column(self, name: str, value: Any) -> th.Tensor:
        if value is None and name in self.mode.signals:
            raise ContractError(
                f"At step {self.n_steps}, step_tensor returned None as {name}, which the {self.mode.name} mode needs. "
                "Return it on every step, or use a Safety learner if there is no target."
            )
        is_margin = self.mode.is_margin and name not in ("dones", "timeouts", "policy_mask")
        return as_column(f"At step {self.n_steps}, step_tensor's {name}", value, self.n_envs, self.device, is_margin)

    def _total(self, *batches: Obs) -> th.Tensor:
        """A column that is finite if all entries are, to travel to the host with the others."""
        first, *others = [part.sum() for part in _float_parts(*batches)] or [th.zeros((), device=self.device)]
        return sum(others, first).expand(self.n_envs)


def _float_parts(*batches: Obs) -> list[th.Tensor]:
    distinct = {id(part): part for batch in batches for part in parts(batch).values()}
    return [part for part in distinct.values() if part.is_floating_point()]


def _axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def open_port(env: BatchedEnv, mode: Mode, memory: Memory | None = None) -> Port:
    """The port for this kind of env, reading the signals that `mode` needs."""
    if mode.is_margin:
        refuse_reward_wrappers(env)
    if (others := set(mode.signals) - {"l_x"}) and has_attribute(env, "repeats_actions"):
        raise ContractError(f"repeat_actions cannot combine the signals {sorted(others)}. Repeat actions in the env.")
    keep_freed_memory()
    port = TensorPort(env, mode) if isinstance(env, TensorVecEnv) else NumpyPort(env, mode)
    port.memory = memory
    return port
