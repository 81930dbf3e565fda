"""The envs on which the two stages of a problem are learned."""

import math
from typing import Any

from safety_sb3 import backups
from safety_sb3._arrays import minimum, where
from safety_sb3._observations import to_numpy
from safety_sb3.engine.learner import Learner
from safety_sb3.errors import ContractError
from safety_sb3.registry import get_mode
from safety_sb3.stepping.episodes import require_running_on
from safety_sb3.wrappers._layer import Outcome, Wrappable, described, joined
from safety_sb3.wrappers.margins import NewMargins

_JUST_OUTSIDE = 1e-6


@described
def within_target(env: Wrappable) -> Any:
    """For the first stage of reach-and-stay: the safety margin becomes `min(g, l)`, so leaving the target is failing.

    Start its episodes in the target, with `with_starts` under this wrapper; from elsewhere they end at once. If the
    margins have names, they gain one: `"inside the target"`.

    Args:
        env: A Gymnasium env with a target, its id, or a `TensorVecEnv` that sets `final_obs` and has `reset_where`.

    Returns:
        An env of the same kind.
    """
    return StageMargins.around(env, True)


@described
def with_handover(env: Wrappable, first: Learner, threshold: float = 0.0) -> Any:
    """For the second stage: the target margin becomes `min(l, V - threshold)`, where `V` is the first stage's value.

    Args:
        env: A Gymnasium env with a target, its id, or a `TensorVecEnv` that sets `final_obs`.
        first: The trained Safety learner.
        threshold: How far above 0 its value must be, as a reserve against its errors.

    Returns:
        An env of the same kind.
    """
    require_stage(first, backups.AVOID, threshold)
    return StageMargins.around(env, False, first, threshold)


def running_on(env: Wrappable) -> Any:
    """For the first stage of reach-always-avoid: the env as it is, unless it ends episodes in its target."""
    return StageMargins.around(env, False)


def require_stage(model: Any, mode: str, threshold: float) -> None:
    """Refuse what cannot be a stage."""
    if not isinstance(model, Learner) or model.mode != mode:
        raise ContractError(f"This stage needs a {get_mode(mode).prefix} learner, not a {type(model).__name__}.")
    if model.as_controller().statistics is not None:
        raise ContractError("A stage must see the env's own units. Train it with normalize_obs, not behind a wrapper.")
    if model.as_controller().traits.memory or model.critic_only:
        raise ContractError("A stage cannot use history or critic_only. Train it without them.")
    if not 0 <= threshold < math.inf:
        raise ContractError(f"threshold={threshold} would hand over where the first stage fails. Pass 0 or more.")


class StageMargins(NewMargins):
    """A stage's env. The env's reward is still the margin, so what changes it underneath must still be refused."""

    supplies_margin = False

    def __init__(self, env: Any, stays: bool, first: Learner | None = None, threshold: float = 0.0) -> None:
        super().__init__(env, terminate=stays)
        self._stays, self._first, self._threshold = stays, first, threshold
        self.margin_names = (*self._names, "inside the target") if stays and self._names else self._names

    def _step(self, action: Any) -> Outcome:
        step = self._step_env(action)
        self._require_arrivals(step, step.has_final_obs)
        if (info := step.info).get("l_x") is None:
            raise ContractError("A two-stage problem needs a target, and the env gives no l_x. Give it on every step.")
        g, l = self._margin("The reward", step.reward), self._margin("l_x", info["l_x"])
        info.setdefault("task_reward", step.reward)
        if self._stays:
            # Behind repeat_actions, l_x is the highest of several steps, any of which may have left the target.
            g = minimum(g, inside := minimum(l, info.get("lowest_l_x", l)))
            if self._names:
                info["margins"] = joined(self._named_margins(step), inside[..., None])
        if self._first is not None:
            value = self._first.value(to_numpy(step.obs) if self._rows else step.obs)
            room = self._margin("The first stage's value", self._array(value)) - self._threshold
            # It is NaN where the first stage has never been, and that is no place to hand over.
            l = info["l_x"] = where(abs(room) < math.inf, minimum(l, room), minimum(-abs(l), -_JUST_OUTSIDE))
        require_running_on((step.dones & ~step.timeouts & (g >= 0) & (l >= 0)).any())
        return self._with_g(step, g)
