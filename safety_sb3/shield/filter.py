"""The one step that every filter takes, and the rule that reads the value."""

import math
import os
from abc import ABCMeta, abstractmethod
from copy import copy
from numbers import Real
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import (
    Obs,
    batch_length,
    choose_rows,
    flat,
    from_user,
    is_batch_of_tensors,
    to_device,
    to_numpy,
)
from safety_sb3._parameters import joined, masked, parameters_of
from safety_sb3._torch import making_float32
from safety_sb3.controller import Controller, as_controller, ends_at_target, observed_space
from safety_sb3.errors import ContractError, require_counts
from safety_sb3.modes import TWO_STAGE_GOALS
from safety_sb3.questions import answer, as_observations, controls, familiar, known_values, q_values, values
from safety_sb3.shield import decision as why, vouching
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.counts import Counts, warn_of
from safety_sb3.shield.decision import Case, Decision, FilterState, as_floats, as_given, is_finite, readable
from safety_sb3.shield.filter_file import write_filter
from safety_sb3.shield.provenance import describe
from safety_sb3.shield.quick import Quick
from safety_sb3.stepping.actions import as_actions, clipped, inside, members

_HOLD = 5
_SHARED = {"model", "threshold", "certificate", "latch", "emergency_action", "hold_steps", "report"}


class _Checked(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # Only now has a subclass made all its settings.
        (shield := super().__call__(*args, **kwargs)).check_certificate()
        return shield


class SafetyFilter(metaclass=_Checked):
    """Lets a proposed action through or replaces it. Call it as `action, intervened = shield(obs, proposal)`.

    Observations are in the env's own units, also for a model that was trained behind a normalising wrapper. A
    proposal is first clipped to its Box. One that is not finite is replaced by the fallback, which is the model's
    deterministic controller. So is one whose check gives NaN, and every one at an observation far outside the training
    range. Call the filter once for each step, with the same envs in the same order, and `reset` as an episode begins.

    A new kind of filter implements `judge`.

    Args:
        model: A learner or a `Controller`, in Safety, ReachAvoid or another margin mode. With two players, the
            proposal is the control alone.
        threshold: The level of the value to stay at or above; by default the certificate's. With neither, the filter
            is only good for `certify`, which finds one.
        certificate: What `certify` returned for this kind of filter. It supplies the settings that are left out, and is
            refused for other settings or another model. The filter then keeps a frozen copy of the model.
        latch: Whether the fallback keeps control after an intervention, until `reset`. By default as certified, and
            otherwise not.
        release: With it, the fallback keeps control only until it has brought the value up to this level. A machine
            then recovers in full, where a driver would keep it at the threshold. By default as certified.
        emergency_action: What is returned once the observation has not been finite for more than `hold_steps` steps
            in a row. Without one, calling the filter then raises a `ContractError`.
        hold_steps: Until then, the last action is held. By default 5, or 0 if there is an `emergency_action`.

    Attributes:
        report: What `protect` measured, for a filter that it made; otherwise None.
    """

    model: Any
    threshold: Any
    certificate: Certificate | None
    latch: bool
    release: float | None = None
    report: Any
    _state: FilterState
    _is_on_trial = False

    def __init__(
        self,
        model: Any,
        threshold: float | None = None,
        *,
        certificate: Certificate | None = None,
        latch: bool | None = None,
        release: float | None = None,
        emergency_action: Any = None,
        hold_steps: int | None = None,
    ) -> None:
        name = type(self).__name__
        controller = as_controller(model, name, claims=True, alone=True, observed=True)
        if controller.mode in TWO_STAGE_GOALS.values():
            raise ContractError(f"{name} judges by one value. Pass the two-stage controller's `first` or `second`.")
        require_counts(0, hold_steps=hold_steps)
        if threshold is None and certificate is not None:
            threshold = certificate.threshold
        is_number = isinstance(threshold, Real | np.ndarray) and np.ndim(threshold) == 0 and math.isfinite(threshold)
        if not (threshold is None or is_number):
            raise ContractError(
                f"threshold must be a finite number, not {threshold!r:.60}. A certificate goes in certificate=."
            )
        self.model, self.certificate, self.report = model, certificate, None
        self.threshold = None if threshold is None else float(threshold)
        certified = vouching.settings_of(certificate, space := controller.action_space)
        release = certified.get("release") if release is None else release
        self.latch = bool(certificate and certificate.latch) or release is not None if latch is None else latch
        if release is not None:
            if not (self.latch and isinstance(release, Real) and math.isfinite(release)):
                raise ContractError(f"release={release!r} is not usable. Pass a finite number, and leave latch out.")
            self.release = float(release)
        if (given := certified.get("emergency_action") if emergency_action is None else emergency_action) is not None:
            given = as_floats(space, as_given(space, given, 1))
            if not members(space, th.as_tensor(given)).all():
                raise ContractError(f"emergency_action={emergency_action} is outside {space}. Pass an action of it.")
        self.emergency_action = None if given is None else given[0].tolist()
        self.hold_steps = (
            certified.get("hold_steps", _HOLD * (given is None)) if hold_steps is None else int(hold_steps)
        )
        self._pinned: Controller | None = None
        self._vouched: Any = None
        self._quick = Quick()
        self.reset()
        self.reset_counts()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__call__ is not SafetyFilter.__call__:
            raise ContractError(
                f"{cls.__name__} overrides __call__, which certify and the exports never run. Put the change into "
                "`judge`, or into `step`."
            )

    @abstractmethod
    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """The rule: which proposals pass, the figure that says so, and the flat actions that replace the others.

        It must store nothing. To export or save it, use only torch operations, and `torch.where` in place of `if`.

        Args:
            case: The observations, the proposals, and the fallback's actions.
        """

    def clears(self, value: th.Tensor, level: Any = None) -> th.Tensor:
        """Where a value is high enough. It is not if it is NaN, nor at the level itself in a strict mode.

        Args:
            value: A batch of values.
            level: By default the threshold.
        """
        return self.controller.mode.certifies(value - (self.threshold if level is None else level))

    @property
    def controller(self) -> Controller:
        """The model as a `Controller`. With a certificate it is a frozen copy, and without it follows the model."""
        return self.model.as_controller() if self._pinned is None else self._pinned

    @property
    def kind(self) -> str:
        """The filter's class, as certificates name it."""
        return type(self).__name__ if vouching.is_built_in(self) else vouching.own_kind(self)

    @property
    def parameters(self) -> dict[str, tuple[float, float]]:
        """The numbers that each call must be given by name, with their ranges, as `with_margins` declared them."""
        return parameters_of(observed_space(self.controller))

    def settings(self) -> dict[str, Any]:
        """As plain data, all that decides an action besides the model, the threshold and the latch.

        It has a subclass's public attributes.
        """
        own = {name: one for name, one in vars(self).items() if name[0] != "_" and name not in _SHARED}
        plain = {name: one if type(one) in (bool, int, float, str) else describe(one) for name, one in own.items()}
        return plain | {"emergency_action": self.emergency_action, "hold_steps": self.hold_steps}

    @property
    def is_certified(self) -> bool:
        """Whether it has a certificate."""
        return self.certificate is not None

    @property
    def start_level(self) -> float | None:
        """The lowest value of the starts that `certify` tests it on: the certificate's, and otherwise the threshold."""
        return self.threshold if self.certificate is None else self.certificate.start_level

    def check_certificate(self) -> None:
        """Raise a `ContractError` if it has a certificate that was made for anything else. Each step does this."""
        if (certificate := self.certificate) is None:
            return
        vouching.require_settings(certificate, self)
        # Hashing is too slow for every step, so it waits for a sign that the weights were written to.
        if self._pinned is None or self._vouched != self._stamp():
            certificate.check(model := self.controller)
            self._pinned = model.snapshot().to(model.device) if self._pinned is None else model
            vouching.require_behaviour(certificate, self.on_trial(checked=False))
            self._vouched = self._stamp()

    def _stamp(self) -> Any:
        own = vouching.own_data(self, "_pinned", "_vouched", "_quick", "_state", "_counts")
        return self.certificate, self.controller.revision(), own

    def on_trial(self, checked: bool = True) -> Self:
        """A copy for a tool that measures it. It has no certificate, keeps to the present controller, and counts here.

        Args:
            checked: Whether to check the certificate first.
        """
        if checked:
            self.check_certificate()
        vars(twin := copy(self)).update(certificate=None, _pinned=self.controller, _is_on_trial=True, _quick=Quick())
        return twin

    def require_ready(self) -> None:
        """Raise a `ContractError` unless it is fit to be used. Each step does this."""
        if self.threshold is None:
            raise ContractError(
                "This filter has no threshold, and at 0 it would let the system crash. Build it with "
                "certificate=certify(shield, env, nominal=driver), or with threshold=, or let protect do it all."
            )
        if self.certificate is not None:
            self.check_certificate()
        # It follows the model, which may since have lost what `refine` fitted.
        elif not self._is_on_trial and ends_at_target(as_controller(self.controller, self.kind, observed=True)):
            raise ContractError(
                "A reach-avoid value says nothing of what follows an arrival, so this filter may crash after the "
                "target. Fit one that covers that too, with refine(model, env, nominal=driver), or certify the filter."
            )

    def covers(self, obs: Any, **parameters: Any) -> np.ndarray:
        """Whether the certificate speaks of an episode that starts here. Without a certificate, it is false.

        Args:
            obs: One observation or a batch.
            parameters: As in `step`.
        """
        self.check_certificate()
        obs = joined(space := observed_space(self.controller), obs, parameters)
        model, level = self.controller.eval(), np.inf if self.certificate is None else self.certificate.start_level

        def value(batch: Obs) -> th.Tensor:
            clean, rows = readable(model.observation_space, masked(space, batch))
            return th.where(rows, known_values(model, clean), th.nan)

        return np.asarray(answer(model, obs, value) >= level)[()]

    def initial_state(self, n: int = 1) -> FilterState:
        """The state for `step` as episodes begin.

        Args:
            n: The number of envs.
        """
        model, memory = self.controller, self.controller.traits.memory
        zeros = th.zeros(n, dtype=th.int64, device=model.device)
        blank = None if memory is None else th.zeros(n, memory.size, dtype=th.float32, device=model.device)
        return FilterState(zeros > 0 if self.latch else None, blank, self._last_resort().repeat(n, 1), zeros)

    def _last_resort(self) -> th.Tensor:
        row = self.emergency_action or vouching.idle_action(self.controller.action_space)
        return th.tensor([row], dtype=th.float32, device=self.controller.device)

    def step(self, state: FilterState, obs: Any, proposal: Any, **parameters: Any) -> tuple[Decision, FilterState]:
        """Filter a proposal, and change nothing. Calling the filter, and every tool that takes one, comes down to this.

        Args:
            state: From `initial_state`, or from the last step.
            obs: One observation or a batch.
            proposal: An action for each, in the env's units.
            parameters: The value of each of `parameters`, for all observations or for each. One outside its range is
                refused. Leave them out if the observation ends with them, as that of the env does.

        Returns:
            The decision, and the state for the next step. If both inputs are batches of tensors, the decision is of
                tensors too. If they are on the controller's device, nothing is read back from it.
        """
        if (model := self.controller).training:
            model.eval()
        obs = joined(observed := observed_space(model), obs, parameters)
        if isinstance(proposal, th.Tensor) and is_batch_of_tensors(observed, obs):
            self.require_ready()
            if proposal.device == model.device:
                return self._advance(state, obs, flat(proposal))
            # As when a filter from a file, which is on the CPU, meets an env on a GPU.
            decision, state = self._advance(state, to_device(obs, model.device), flat(proposal).to(model.device))
            return Decision(*(field.to(proposal.device) for field in decision)), state
        batch, is_batch = as_observations(model, obs)
        n, space = batch_length(batch), model.action_space
        if (held := next((len(rows) for rows in state if rows is not None), None)) != n:
            if held is not None and (self.latch or model.traits.memory):
                what = "latch" if self.latch else "memory"
                raise ContractError(f"The {what} holds {held} envs, and this batch {n}. Call reset() first.")
            state = self.initial_state(n)
        rows = as_floats(space, given := as_given(space, proposal, n))
        if (result := self._quick.step(self, model, state, batch, rows)) is None:
            self.require_ready()
            decision, state = self._advance(state, batch, th.as_tensor(rows, device=model.device))
            result = Decision(*(field.numpy(force=True) for field in decision)), state
        decision, state = result
        # What passes keeps its digits, which float32 would not.
        action, intervened, value, code = decision
        action = np.where(intervened[:, None], action.reshape(n, -1), given).reshape(n, *space.shape)
        action = inside(space, action).astype(space.dtype)
        if is_batch:
            return Decision(action, intervened, value, code), state
        return Decision(action[0], intervened[0], value[0], code[0]), state

    @th.no_grad()
    @making_float32()
    def _advance(self, state: FilterState, obs: Obs, proposals: th.Tensor) -> tuple[Decision, FilterState]:
        model, memory, space = self.controller, self.controller.traits.memory, self.controller.action_space
        obs = masked(observed_space(model), obs)
        window = obs if memory is None else memory.window(obs, state.memory)
        obs, is_readable = readable(model.observation_space, window)
        fallback, plan = self._fallback(obs, state.plan)
        sees = is_readable & members(space, fallback)
        blind = self._last_resort()
        if state.last_action is not None and (self.hold_steps or not self.emergency_action):
            holds = state.n_blind < (self.hold_steps if self.emergency_action else math.inf)
            blind = th.where(holds[:, None], state.last_action, blind)
        fallback = th.where(sees[:, None], fallback, blind)
        is_box, is_familiar = isinstance(space, spaces.Box), familiar(model, obs)
        is_sound = sees & (is_finite(proposals) if is_box else members(space, proposals))
        usable = is_sound & is_familiar
        proposals = th.where(usable[:, None], clipped(space, proposals) if is_box else proposals, fallback)
        passes, value, replacement = self._checked(self.judge(Case(obs, proposals, fallback, plan)), fallback)
        if (held := state.latched) is not None and self.release is not None:
            held = held & ~self.clears(values(model, obs), self.release)
        is_open = usable if held is None else usable & ~held
        actions = th.where(is_open[:, None], th.where(passes[:, None], proposals, replacement), fallback)
        intervened = ~(passes & is_open)
        code = th.where(is_open, th.where(passes, why.PASSED, self._cause(obs)), why.LATCH)
        code = th.where(is_sound, th.where(is_familiar, code, why.RANGE), why.BAD_INPUT)
        n_blind = th.where(sees, 0, 1 if state.n_blind is None else state.n_blind + 1)
        remembered = None if memory is None else memory.after(window, actions)
        decision = Decision(as_actions(space, actions), intervened, th.where(usable, value, math.nan), code)
        latched = intervened.clone() if self.latch else None
        return decision, FilterState(latched, remembered, actions.clone(), n_blind, plan)

    def _fallback(self, obs: Obs, plan: Any) -> tuple[th.Tensor, Any]:
        """The actions that stand in for a proposal, and what is left of a plan."""
        return controls(self.controller, obs), None

    def _cause(self, obs: Obs) -> Any:
        """Of a proposal's failing. Only a change of parameters can put a state outside the safe set at a stroke."""
        return th.where(values(self.controller, obs) < 0, why.OUTSIDE, why.VALUE) if self.parameters else why.VALUE

    def _checked(self, verdict: Any, fallback: th.Tensor) -> Any:
        """A user's verdict. Where its replacement is no action, the fallback acts."""
        if vouching.is_built_in(self):
            return verdict
        passes, value, replacement = vouching.require_verdict(self, verdict, fallback)
        replacement = clipped(space := self.controller.action_space, replacement)
        return passes, value, th.where(members(space, replacement)[:, None], replacement, fallback)

    def restarted(self, state: FilterState, envs: Any) -> FilterState:
        """The state with new episodes in some envs.

        Args:
            state: From the last step.
            envs: A flag for each env, such as `dones`.
        """
        if (n := next((len(rows) for rows in state if rows is not None), None)) is None:
            return state
        if not (isinstance(envs, th.Tensor) and envs.dtype == th.bool and envs.shape == (n,)):
            if (flags := np.ravel(from_user(envs))).shape != (n,) or not np.isin(flags, (0, 1)).all():
                raise ContractError(f"reset got {flags}. Pass a flag for each of the {n} envs, or nothing.")
            envs = th.tensor(flags != 0)
        envs, pairs = envs.to(self.controller.device), zip(self.initial_state(n), state, strict=True)
        return FilterState(*(new if old is None else choose_rows(envs, new, old) for new, old in pairs))

    def remember(self, state: FilterState, executed_action: Any) -> FilterState:
        """The state with the action that really ran in the model's memory, in place of the filter's.

        Args:
            state: From the last step.
            executed_action: One for each env.
        """
        if (memory := self.controller.traits.memory) is None or state.memory is None:
            return state
        rows = th.as_tensor(executed_action, device=state.memory.device).reshape(len(state.memory), -1)
        return state._replace(memory=memory.amended(state.memory, rows))

    def __call__(self, obs: Any, proposal: Any, **parameters: Any) -> tuple[np.ndarray, np.ndarray]:
        """`step`, with a state that the filter keeps, and with its counts and warnings.

        Args:
            obs: One observation or a batch.
            proposal: An action for each, in the env's units.
            parameters: As in `step`.

        Returns:
            The action to take, and whether it is another than the proposal's, for one observation or for each.
        """
        decision, self._state = self.step(self._state, obs, from_user(proposal), **parameters)
        self.counts.add(decision)
        warn_of(self, decision, self._state, obs, **parameters)
        return decision.action, decision.intervened

    def reset(self, envs: Any = None) -> None:
        """Open the latch and clear the memory, as a new episode begins.

        Args:
            envs: The rows of the batch to do so for, as a flag for each (such as `dones`); by default all.
        """
        self._state = FilterState() if envs is None else self.restarted(self._state, envs)

    def reset_counts(self) -> None:
        """Count from zero again, which `reset` does not."""
        self._counts = Counts()

    @property
    def counts(self) -> Counts:
        """The decisions so far. `counts.by_cause()` says why it stepped in."""
        return self._counts

    @property
    def n_decisions(self) -> int:
        """The proposals seen."""
        return self._counts.n_decisions

    @property
    def n_interventions(self) -> int:
        """The proposals that were replaced."""
        return sum(self._counts.by_cause().values())

    @property
    def intervention_rate(self) -> float:
        """Their share of all proposals; 0 before the first."""
        return self.n_interventions / max(self.n_decisions, 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the networks, the settings and the certificate, which `load_filter` opens.

        Args:
            path: The file to write, under exactly this name.
        """
        self.require_ready()
        write_filter(self, path)


class ValueFilter(SafetyFilter):
    """Switches to the fallback when the value falls below the threshold. Its parameters are `SafetyFilter`'s.

    With a Q-function (SAC, DQN) it judges the proposal, by `Q(s, a) >= threshold`. Without (PPO, A2C) it judges the
    state, by `V(s) >= threshold`, and so acts one step later: the threshold must then leave room for one bad step.
    """

    def judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        model = self.controller
        value = q_values(model, case.obs, case.proposals) if model.has_q else values(model, case.obs)
        return self.clears(value), value, case.fallback


def step_on_tensors(shield: SafetyFilter, state: FilterState, obs: Obs, proposals: th.Tensor) -> Any:
    """`step` for a tool. A subclass's own gets NumPy, as it does when the filter is called."""
    if type(shield).step is SafetyFilter.step:
        return shield.step(state, obs, proposals)
    given = to_numpy(proposals).reshape(-1, *shield.controller.action_space.shape)
    decision, state = shield.step(state, to_numpy(obs), given)
    return Decision(*(th.as_tensor(field, device=proposals.device) for field in decision)), state
