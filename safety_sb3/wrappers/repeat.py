"""Hold each action for several steps, and combine their margins without adding them."""

from typing import Any

import numpy as np
import torch as th

from safety_sb3._arrays import Array, maximum, minimum, where
from safety_sb3._observations import choose_rows
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.stepping.batching import Wrapper
from safety_sb3.stepping.margins import as_column, as_number, as_row
from safety_sb3.tensor_env import TensorStep, TensorVecEnv, TensorWrapper
from safety_sb3.wrappers._kinds import Wrappable, arrived_in, described, flags, named_margins, names_of, opened


@described
def repeat_actions(env: Wrappable, times: int) -> Any:
    """Take each action for several steps. `g` is their lowest, and `l` their highest before any failure.

    Each named margin is the lowest of its own values, and so is `policy_mask`.
    The end of an episode cuts the repeats short. A tensor env must step all its rows, so a row that has ended is
    reset once more afterwards; without `reset_where`, its next episode begins up to `times - 1` steps after its start.
    `executed_action` is dropped, as no single action ran: put a filter outside this wrapper.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`, whose reward is already `g`.
        times: The steps for each action. The env's time limit goes on counting single steps.

    Returns:
        An env of the same kind.
    """
    require_counts(times=times)
    env = opened(env)
    return (TensorRepeatActions if isinstance(env, TensorVecEnv) else RepeatActions)(env, int(times))


class _Margins:
    """The margins of consecutive steps, combined. A NaN among them stays a NaN."""

    g: Array = None
    l: Array = None

    def add(self, g: Array, l: Array, running: Array = True) -> None:
        if self.g is None:
            self.g, self.l = g + 0, None if l is None else where(g < 0, minimum(l, g), l)
            return
        if (l is None) != (self.l is None):
            raise ContractError("The env gave l_x on some of the repeated steps only. Set it on every step.")
        self.g = where(running, minimum(self.g, g), self.g)
        if l is not None:
            self.l = where(running & (self.g >= 0), maximum(self.l, l), self.l)


class RepeatActions(Wrapper):
    """`repeat_actions` on a Gymnasium env."""

    repeats_actions = True

    def __init__(self, env: Any, times: int) -> None:
        super().__init__(env)
        self._times, self._names = times, names_of(env)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        margins, task_rewards, named, masks = _Margins(), [], [], []
        for _ in range(self._times):
            obs, g, terminated, truncated, info = self.env.step(action)
            l = None if info.get("l_x") is None else as_number("info['l_x']", info["l_x"])
            margins.add(as_number("The reward", g), l)
            if self._names:
                named.append(as_row("info['margins']", info.get("margins"), self._names).copy())
            task_rewards += [info["task_reward"]] if "task_reward" in info else []
            masks += [] if info.get("policy_mask") is None else [info["policy_mask"]]
            if terminated or truncated:
                break
        info = {key: value for key, value in info.items() if key != "executed_action"}
        if margins.l is not None:
            info["l_x"] = float(margins.l)
        if named:
            info["margins"] = np.min(named, axis=0)
        if masks:
            info["policy_mask"] = min(masks)
        if task_rewards:
            info["task_reward"] = sum(task_rewards)
        return obs, float(margins.g), terminated, truncated, info


class TensorRepeatActions(TensorWrapper):
    """`repeat_actions` on a tensor env."""

    repeats_actions = True
    policy_mask: th.Tensor | None = None

    def __init__(self, venv: Any, times: int) -> None:
        super().__init__(venv)
        self._times = times

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        margins, size, task_reward = _Margins(), (self.num_envs, self.device), 0
        has_final_obs, has_lost_one, self.policy_mask = False, False, None
        dones = timeouts = ended_early = th.zeros(self.num_envs, dtype=th.bool, device=self.device)
        for i in range(self._times):
            obs, g, raw_dones, raw_timeouts, l_x = self.venv.step_tensor(actions.clone())
            l = None if l_x is None else as_column("step_tensor's l_x", l_x, *size)
            margins.add(as_column("step_tensor's g", g, *size), l, ~dones)
            if (named := named_margins(self.venv)) is not None:
                self.margins: th.Tensor = (
                    where(dones[:, None], self.margins, minimum(self.margins, named)) if i else named
                )
            if hasattr(self.venv, "task_reward"):
                self.task_reward = task_reward = task_reward + self.venv.task_reward.reshape(-1) * ~dones
            if isinstance(mask := getattr(self.venv, "policy_mask", None), th.Tensor):
                drove = flags(self, "policy_mask", mask) | dones
                self.policy_mask = drove if self.policy_mask is None else drove & self.policy_mask
            ends = flags(self, "dones", raw_dones)
            # An env may set it only on steps that end an episode.
            has_final_obs |= self.venv.final_obs is not None
            has_lost_one |= self.venv.final_obs is None and bool((ends & ~dones).any())
            arrived = arrived_in(self.venv, obs, ends)
            self.final_obs = arrived if i == 0 else choose_rows(dones, self.final_obs, arrived)
            ended_early, timeouts = dones, timeouts | (flags(self, "timeouts", raw_timeouts) & ~dones)
            dones = dones | ends
        if has_lost_one or not has_final_obs:
            self.final_obs = None
        if self._resets_singly and ended_early.any():
            obs = self.venv.reset_where(ended_early)
        return obs, margins.g, dones, timeouts, margins.l


REPEATS = (RepeatActions, TensorRepeatActions)
