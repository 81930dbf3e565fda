"""An env behind a safety filter, so that a task policy can learn while it is shielded."""

import math
from typing import Any, Literal

import torch as th
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3._observations import Obs, map_parts, settled, to_device
from safety_sb3._parameters import require_ranges
from safety_sb3.controller import observed_space, unread_keys
from safety_sb3.errors import NO_MARGIN, ContractError
from safety_sb3.networks.privileged import without
from safety_sb3.shield.counts import warn_of
from safety_sb3.shield.decision import FilterState
from safety_sb3.shield.filter import SafetyFilter, step_on_tensors
from safety_sb3.shield.provenance import identify_env, simulator_name
from safety_sb3.stepping.batching import as_batch, channels_first
from safety_sb3.stepping.game import has_disturbance, split
from safety_sb3.stepping.reward_wrappers import RUNNING_NORMALIZERS
from safety_sb3.tensor_env import TensorVecNormalize, copied
from safety_sb3.wrappers._layer import Layer, Outcome, Wrappable, attribute, described, joined, wrappers_of


@described
def with_filter(
    env: Wrappable,
    shield: SafetyFilter,
    penalty: float = 0.0,
    *,
    intervention_penalty: float = 0.0,
    reward: Literal["task", "margin"] = "task",
) -> Any:
    """An env for any library's learner: every action passes through a filter, and the reward is the task's.

    What ran is reported as `executed_action`, which this library's replay stores. Each env has a latch and a memory
    of its own, so many may share one filter, which then counts for all in its process. On a game, only the control is
    filtered.

    Args:
        env: A Gymnasium env, its id, or a `TensorVecEnv`, which observes and acts as the filter's model was trained
            to. Put any normalising wrapper outside.
        shield: A filter of any kind. Its certificate, if it has one, must have been made on this env.
        penalty: What is subtracted from the reward of a step that fails.
        intervention_penalty: The same for a step in which the filter acts, so that the policy does not lean on it.
        reward: `"task"` gives back the one that `with_margins` put aside, and leaves any other as it is. `"margin"`
            keeps the margin, for a Safety or ReachAvoid learner and for `evaluate`.

    Returns:
        An env of the same kind. A Gymnasium one sets `info["intervened"]`, and where it gives back a reward, `g` and
            `failed`. A tensor one has those as attributes, and logs `env/intervention_rate`.
    """
    if reward not in ("task", "margin"):
        raise ContractError(f"reward={reward!r} is unknown. Pass 'task' or 'margin'.")
    if not (0 <= penalty < math.inf and 0 <= intervention_penalty < math.inf):
        raise ContractError(f"Pass penalties of 0 or more, not {penalty} and {intervention_penalty}.")
    if reward == "margin" and (penalty or intervention_penalty):
        raise ContractError("A penalty on a margin would move its zero level. Leave it out, or pass reward='task'.")
    if not isinstance(shield, SafetyFilter):
        raise ContractError(f"A {type(shield).__name__} is not a filter. Pass safety_sb3.BarrierFilter(model, ...).")
    filtered = Filtered.around(env, shield, reward == "task", penalty, intervention_penalty)
    shield.require_ready()
    _refuse_another_env(filtered, shield)
    return filtered


def _refuse_another_env(env: Any, shield: SafetyFilter) -> None:
    if (certificate := shield.certificate) is None:
        return
    batch = as_batch(env, monitor_wrapper=False)
    here = identify_env(batch)
    # Format 1 has only words for its env, which name a System with its parameters, and any other by its class.
    is_same = here == certificate.env if certificate.env else simulator_name(batch) in certificate.starts
    if not is_same:
        raise ContractError(
            f"The filter's certificate is for {certificate.env or certificate.starts}. It says nothing of this env, "
            f"{here}. Certify the filter on this one, or build it with threshold= in place of the certificate."
        )


class TaskReward(Layer):
    """Gives back the reward that was put aside for the margin, less the penalties."""

    def __init__(self, env: Any, penalty: float, intervention_penalty: float = 0.0) -> None:
        super().__init__(env)
        self._penalty, self._intervention_penalty = penalty, intervention_penalty

    def _step(self, action: Any) -> Outcome:
        return self._rewarded(self._step_env(action))

    def _rewarded(self, step: Outcome) -> Outcome:
        if (kept := step.info.get("task_reward")) is not None and not step.info.get(NO_MARGIN):
            step.info |= {"g": step.reward, "failed": (failed := step.reward < 0), NO_MARGIN: True}
            step.reward = self._margin("task_reward", kept) - self._penalty * failed
        elif self._penalty:
            raise ContractError("Without margins no step fails, so penalty= is of no use. Apply with_margins first.")
        if self._intervention_penalty:
            step.info[NO_MARGIN] = True
            step.reward = step.reward - self._intervention_penalty * step.info["intervened"]
        return step


class Filtered(TaskReward):
    """What `with_filter` returns."""

    def __init__(self, env: Any, shield: SafetyFilter, gives_task: bool, *penalties: float) -> None:
        super().__init__(env, *penalties)
        self._gives_task = gives_task
        model, own = shield.controller, shield.controller.action_space
        is_game = model.disturbance_space is not None and has_disturbance(own, env.action_space)
        self.shield, self._dim = shield, attribute(env, "ctrl_action_dim") or (spaces.flatdim(own) if is_game else None)
        control = env.action_space if self._dim is None else split(env.action_space, self._dim)[0]
        self._seen_as = channels_first(env.observation_space)
        require_ranges(observed_space(model), env.observation_space)
        shapes = map_parts(lambda part: part.shape, without(self._seen_as, unread_keys(model)))
        wanted = settled(observed_space(model), self._seen_as.shape)
        if control != own or shapes != map_parts(lambda part: part.shape, wanted):
            raise ContractError(
                f"The filter's model observes {observed_space(model)} and controls {own}, but the env has "
                f"{env.observation_space} and {control}. Build the env as it was built for that model."
            )
        for inner in wrappers_of(env):
            if isinstance(inner, RUNNING_NORMALIZERS) or (isinstance(inner, TensorVecNormalize) and inner.norm_obs):
                raise ContractError(
                    f"A filter needs the env's own units. Apply with_filter first, and {type(inner).__name__} after it."
                )
        self._state = FilterState()
        if self._rows:
            self.intervened = th.zeros(self._rows, dtype=th.bool, device=model.device)

    def _observe(self, obs: Obs, envs: Array = None) -> Obs:
        self._obs = copied(obs)
        return obs

    def _as_seen(self, own: Any, seen: Any, part: th.Tensor) -> th.Tensor:
        part = part.reshape(*self._rows, *own.shape)
        return part if own.shape == seen.shape else part.permute(0, 3, 1, 2)

    def _step(self, action: Any) -> Outcome:
        rows = self._flat(action)
        control, intervened = self._decide(proposal := rows[..., : self._dim])
        safe = self._shaped(joined(self._flat(control), rows[..., proposal.shape[-1] :]), self.action_space)
        step = self._step_env(safe)
        if (executed := step.info.get("executed_action")) is not None:
            self._state = self.shield.remember(self._state, copied(self._flat(executed)))
        step.info |= {"executed_action": safe if executed is None else executed, "intervened": intervened}
        return self._rewarded(step) if self._gives_task else step

    def _metrics(self) -> dict[str, Any]:
        return {"intervention_rate": self.shield.intervention_rate}

    def _decide(self, proposal: Array) -> tuple[Array, Array]:
        shield, device = self.shield, self.shield.controller.device
        if self._rows:
            obs = map_parts(self._as_seen, self.observation_space, self._seen_as, to_device(self._obs, device))
            decision, self._state = step_on_tensors(shield, self._state, obs, proposal.to(device))
        else:
            decision, self._state = shield.step(self._state, self._obs, proposal)
            warn_of(shield, decision, self._state, self._obs)
        shield.counts.add(decision)
        return decision.action, decision.intervened if self._rows else bool(decision.intervened)

    def _begin(self, obs: Obs, envs: Array) -> Obs:
        self._state = self.shield.restarted(self._state, envs) if self._rows else FilterState()
        return obs
