"""Hold each action for several steps, and combine their margins without adding them."""

import math
from operator import add
from typing import Any

from safety_sb3._arrays import maximum, minimum
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.tensor_env import copied
from safety_sb3.wrappers._layer import Layer, Outcome, Wrappable, described

_COMBINED: dict[str, tuple[Any, Any]] = {
    "lowest_l_x": (minimum, math.inf),
    "policy_mask": (minimum, True),
    "task_reward": (add, 0),
}
"""How the entries of two steps' infos become one, and the value that changes nothing."""


@described
def repeat_actions(env: Wrappable, times: int) -> Any:
    """Take each action for several steps. `g` is their lowest, and `l` their highest before any failure.

    Each named margin is the lowest of its own values, and so is `policy_mask`. The lowest `l` is in `lowest_l_x`.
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
    return RepeatActions.around(env, int(times))


class RepeatActions(Layer):
    """What `repeat_actions` returns. A NaN among the margins stays a NaN."""

    repeats_actions = True

    def __init__(self, env: Any, times: int) -> None:
        super().__init__(env)
        self._times, self._combined = times, _COMBINED | ({"margins": (minimum, math.inf)} if self._names else {})

    def _once(self, action: Any) -> Outcome:
        step = self._step_env(action)
        step.reward, info = self._margin("The reward", step.reward), step.info
        info.pop("executed_action", None)
        if info.get("l_x") is not None:
            info["l_x"] = self._margin("l_x", info["l_x"])
            info.setdefault("lowest_l_x", info["l_x"])
        if self._names:
            info["margins"] = self._named_margins(step)
        info |= {key: copied(info[key]) for key in self._combined if key in info}
        return step

    def _step(self, action: Any) -> Outcome:
        total = self._once(action)
        g, l, ended = total.reward, total.info.get("l_x"), None
        if l is not None:
            total.info["l_x"] = self._choose(g < 0, minimum(l, g), l)
        for _ in range(1, self._times):
            if not self._rows and total.dones:
                break
            ended, total = total.dones, self._followed_by(total, self._once(action))
        if ended is not None:
            self._restart(ended)
        return total

    def _followed_by(self, before: Outcome, step: Outcome) -> Outcome:
        """The two as one step. An env that had ended before counts with what it had then."""
        running, info = ~before.dones, step.info
        g = self._choose(running, minimum(before.reward, step.reward), before.reward)
        if ((l := before.info.get("l_x")) is None) != (info.get("l_x") is None):
            raise ContractError("The env gave l_x on some of the repeated steps only. Set it on every step.")
        if l is not None:
            info["l_x"] = self._choose(running & (g >= 0), maximum(l, info["l_x"]), l)
        for key, (combine, neutral) in self._combined.items():
            if (earlier := before.info.get(key)) is not None or info.get(key) is not None:
                now = neutral if info.get(key) is None else self._choose(running, info[key], neutral)
                info[key] = now if earlier is None else combine(earlier, now)
        # An env may set final_obs only on steps that end an episode.
        is_known = before.has_final_obs or not before.dones.any()
        is_known &= step.has_final_obs or not (step.dones & running).any()
        obs, timeouts = self._choose(running, step.obs, before.obs), before.timeouts | (step.timeouts & running)
        return Outcome(obs, g, before.dones | step.dones, timeouts, info, is_known)
