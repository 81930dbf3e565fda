"""The envs on which the two stages of a problem are learned."""

import math
from typing import Any

import torch as th

from safety_sb3 import backups
from safety_sb3._arrays import minimum
from safety_sb3._observations import to_numpy
from safety_sb3.engine.learner import Learner
from safety_sb3.errors import ContractError
from safety_sb3.registry import get_mode
from safety_sb3.stepping.episodes import require_running_on
from safety_sb3.tensor_env import TensorStep, TensorVecEnv
from safety_sb3.wrappers._kinds import Wrappable, described, names_of, opened
from safety_sb3.wrappers.margins import Margins, Rewrite, TensorMargins, WithMargins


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
    return _rewritten(env, {"inside the target": lambda _obs, l: _given(l)}, None, terminate=True)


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

    def target(obs: Any, l: Any) -> Any:
        if isinstance(_given(l), th.Tensor) and l.ndim:
            return th.minimum(l.flatten(), th.as_tensor(first.value(to_numpy(obs)), device=l.device) - threshold)
        return minimum(l, first.value(obs) - threshold)

    return _rewritten(env, {}, target, terminate=False)


def running_on(env: Wrappable) -> Any:
    """For the first stage of reach-always-avoid: the env as it is, unless it ends episodes in its target."""
    return _rewritten(env, {}, None, terminate=False)


def require_stage(model: Any, mode: str, threshold: float) -> None:
    """Refuse what cannot be a stage."""
    if not isinstance(model, Learner) or model.mode != mode:
        raise ContractError(f"This stage needs a {get_mode(mode).prefix} learner, not a {type(model).__name__}.")
    if model.as_controller().statistics is not None:
        raise ContractError("A stage must see the env's own units. Train it with normalize_obs, not behind a wrapper.")
    if model._memory or model.critic_only:
        raise ContractError("A stage cannot use history or critic_only. Train it without them.")
    if not 0 <= threshold < math.inf:
        raise ContractError(f"threshold={threshold} would hand over where the first stage fails. Pass 0 or more.")


def _given(l: Any) -> Any:
    if l is None:
        raise ContractError("A two-stage problem needs a target, and the env gives no l_x. Give it on every step.")
    return l


def _rewritten(env: Wrappable, limits: dict[str, Rewrite], l: Rewrite | None, terminate: bool) -> Any:
    names = names_of(env := opened(env))
    margins = Margins(limits, l, (*names, *limits) if names else (), keeps_g=True)
    return (TensorStageMargins if isinstance(env, TensorVecEnv) else StageMargins)(env, margins, False, terminate)


class StageMargins(WithMargins):
    """The env's reward is still the margin, so what changes it underneath must still be refused."""

    supplies_margin = False

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        _, g, terminated, _, info = result = super().step(action)
        require_running_on(terminated and g >= 0 and _given(info.get("l_x")) >= 0)
        return result


class TensorStageMargins(TensorMargins):
    """The same on a tensor env."""

    supplies_margin = False

    def step_tensor(self, actions: th.Tensor) -> TensorStep:
        _, g, dones, timeouts, l = result = super().step_tensor(actions)
        require_running_on((dones & ~timeouts & (g >= 0) & (_given(l).flatten() >= 0)).any())
        return result
