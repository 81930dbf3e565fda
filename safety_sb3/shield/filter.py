"""What every filter shares, and the one that reads the value."""

import math
import warnings
from abc import ABC, abstractmethod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._observations import Obs, batch_length, flat, from_user, map_parts, parts
from safety_sb3.controller import Controller, as_controller
from safety_sb3.errors import ContractError
from safety_sb3.modes import TWO_STAGE_GOALS
from safety_sb3.questions import as_tensors, controls, familiar, q_values, values
from safety_sb3.shield.certificate import Certificate
from safety_sb3.stepping.actions import ActionUnits, inside, members
from safety_sb3.stepping.memory import forgotten, newest


class Decision(NamedTuple):
    """For a batch, as tensors. Actions are flat rows of floats."""

    actions: th.Tensor
    intervened: th.Tensor
    value: th.Tensor
    """What the proposal was judged by. NaN where the observation was unfamiliar, or either was unusable."""
    blind: th.Tensor
    """Where not even the fallback could be computed."""
    is_familiar: th.Tensor


class Carried(NamedTuple):
    """What a filter keeps from one step to the next, with a row for each env. It has neither as episodes begin."""

    latched: th.Tensor | None = None
    state: th.Tensor | None = None

    @property
    def n_envs(self) -> int | None:
        """How many rows it holds, if any."""
        return next((len(rows) for rows in self if rows is not None), None)

    def cleared(self, envs: th.Tensor) -> "Carried":
        """With new episodes where `envs` is true."""
        latched = None if self.latched is None else self.latched & ~envs.to(self.latched.device)
        return Carried(latched, None if self.state is None else forgotten(self.state, envs))


class DefaultFloat(float):
    """A setting that was left out, so that a certificate's takes its place."""


class DefaultInt(int):
    """The same for a count."""


class Case(NamedTuple):
    """What a filter judges. Unreadable observations are zeroed, and unusable proposals replaced by the fallback."""

    obs: Obs
    proposals: th.Tensor
    fallback: th.Tensor


def readable(space: spaces.Space, obs: Obs) -> tuple[Obs, th.Tensor]:
    """The observations with each unreadable row zeroed, so that it breaks no other, and which rows are readable."""
    checks = [
        (flat(part).abs() < math.inf).all(1) if isinstance(own, spaces.Box) else members(own, flat(part))
        for own, part in ((own, parts(obs)[key]) for key, own in parts(space).items())
    ]
    rows = th.stack(checks).all(0) if len(checks) > 1 else checks[0]

    def clean(own: spaces.Space, part: th.Tensor) -> th.Tensor:
        if part.dtype == th.uint8 and isinstance(own, spaces.Box):
            return part
        return th.where(rows.reshape(-1, *[1] * (part.ndim - 1)), part, 0)

    return map_parts(clean, space, obs), rows


class SafetyFilter(ABC):
    """Lets a proposed action through or replaces it. Call it as `action, intervened = shield(obs, proposal)`.

    Observations are in the env's own units, also for a model that was trained behind a normalising wrapper. A
    proposal that is NaN or outside the action space is replaced by the fallback, which is the model's deterministic
    controller. So is one whose check gives NaN, and every one at an observation far outside the training range. An
    exception in the check is raised.

    If the model has `history`, the filter remembers what it saw and returned. Call it once for each step, with the same
    envs in the same order, and call `reset` as an episode begins.

    Args:
        model: A learner or a `Controller`, in Safety, ReachAvoid or another margin mode. With two players, the
            proposal is the control alone.
        threshold: The level of the value to stay at or above; by default the certificate's, and otherwise 0.
        certificate: What `certify` returned for this kind of filter. It supplies the settings that are left out. It is
            refused for other settings or another model, also if the model trains on later.
        latch: Whether the fallback keeps control after an intervention, until `reset`. By default as certified, and
            otherwise not.
        emergency_action: What is returned, with a warning, when the observation is not finite, so that there is no
            fallback either. By default as certified, or zero, or the nearest to it. Nothing says that it is safe.

    Attributes:
        controller: The model as a `Controller`.
        n_decisions: The proposals seen. `reset` does not clear the counts.
    """

    _can_be_traced = True
    _has_warned = False
    model: Any
    controller: Controller
    threshold: float
    certificate: Certificate | None
    latch: bool
    _emergency: th.Tensor
    _emergency_action: list[float]
    _units: ActionUnits
    _checked: tuple[Any, ...]

    def __init__(
        self,
        model: Any,
        threshold: float | None = None,
        *,
        certificate: Certificate | None = None,
        latch: bool | None = None,
        emergency_action: Any = None,
    ) -> None:
        name = type(self).__name__
        self.controller = as_controller(model, name, claims=True, alone=True, observed=True)
        if self.controller.mode in TWO_STAGE_GOALS.values():
            raise ContractError(f"{name} judges by one value. Pass the two-stage controller's `first` or `second`.")
        self._has_own_threshold = threshold is not None or certificate is not None
        if threshold is None:
            threshold = 0.0 if certificate is None else certificate.threshold
        if not (isinstance(threshold, Real | np.ndarray) and np.ndim(threshold) == 0 and math.isfinite(threshold)):
            raise ContractError(
                f"threshold must be a finite number, not {threshold!r:.60}. A certificate goes in certificate=."
            )
        self.model, self.threshold, self.certificate = model, float(threshold), certificate
        self.latch = bool(certificate and certificate.latch) if latch is None else latch
        self._checked, self._units = (), ActionUnits(self.controller.action_space, self.controller.device)
        self._emergency = self._emergency_row(self._certified("emergency_action", emergency_action, certificate))
        self._emergency_action = self._emergency[0].tolist()
        self._check_certificate()
        self._warn_of_gaps()
        self.reset()
        self.reset_counts()

    @staticmethod
    def _certified(name: str, given: Any, certificate: Certificate | None) -> Any:
        """A setting as it was given, or if it was left out, as it was certified."""
        is_left_out = given is None or isinstance(given, DefaultFloat | DefaultInt)
        return certificate.settings.get(name, given) if is_left_out and certificate is not None else given

    def _settings(self) -> dict[str, Any]:
        """As plain data, all that decides an action besides the model, the threshold and the latch."""
        return {"emergency_action": self._emergency_action}

    @property
    def is_certified(self) -> bool:
        """Whether it has a certificate for a driver behind it, and not only for the model's own controller."""
        return self.certificate is not None and self.certificate.filter is not None

    def _warn_of_gaps(self) -> None:
        if self.certificate is not None and not self.is_certified:
            warnings.warn(
                "This certificate was made without nominal=, so it covers the model's own controller and not this "
                "filter, which only borrows its threshold. A driver behind it may crash every time. Use "
                "certify(shield, env, nominal=driver).",
                stacklevel=3,
            )

    def _warn_of_arrivals(self) -> None:
        """Said where the filter is first put to use, and not where it is only being certified or evaluated."""
        if self.controller._ends_at_target and not self.is_certified and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A reach-avoid value says nothing of what follows an arrival, so this filter may let the system crash "
                "after the target. refine(model, env, nominal=driver) fits a value that covers that too.",
                stacklevel=3,
            )

    def _kind(self) -> str:
        """The filter's class, as certificates name it."""
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("safety_sb3."))

    def _emergency_row(self, action: Any) -> th.Tensor:
        space = self.controller.action_space
        row = self._rows(inside(space, np.zeros(space.shape)) if action is None else action, 1)
        if not members(space, row).all():
            raise ContractError(f"emergency_action={action} is outside {space}. Pass an action of that space.")
        return row

    def _check_certificate(self) -> None:
        if (certificate := self.certificate) is None:
            return
        if self.threshold != certificate.threshold or (certificate.nominal and self.latch != certificate.latch):
            raise ContractError(
                f"The certificate is for threshold={certificate.threshold} and latch={certificate.latch}, not "
                f"{self.threshold} and {self.latch}. Leave those out, or leave the certificate out."
            )
        if (certificate.filter or "ValueFilter") != self._kind():
            covered = f"a {certificate.filter}" if certificate.filter else "the model's own controller"
            raise ContractError(
                f"The certificate covers no {self._kind()}, but {covered}. Pass this filter to certify, or to borrow "
                "the level, pass threshold=."
            )
        own = self._settings()
        if others := {name: value for name, value in certificate.settings.items() if own.get(name) != value}:
            raise ContractError(
                f"The certificate is for {others}, not { ({name: own.get(name) for name in others}) }. Leave those "
                "settings out, or certify this filter."
            )
        # Hashing is too slow for every step, so it waits for a sign that the weights were written to.
        if (stamp := (certificate, self.controller.revision())) != self._checked:
            certificate.check(self.controller)
            self._checked = stamp

    @property
    def n_interventions(self) -> int:
        """The proposals that were replaced."""
        return int(self._n_interventions)

    @property
    def intervention_rate(self) -> float:
        """Their share of all proposals; 0 before the first."""
        return self.n_interventions / max(self.n_decisions, 1)

    def reset_counts(self) -> None:
        """Count from zero again."""
        self.n_decisions = 0
        self._n_interventions: Any = 0

    def reset(self, envs: Any = None) -> None:
        """Open the latch and clear the memory, as a new episode begins.

        Args:
            envs: The rows of the batch to do so for, as a flag for each (such as `dones`); by default all.
        """
        if envs is None:
            self._carried = Carried()
        elif (n := self._carried.n_envs) is not None:
            flags = np.ravel(from_user(envs))
            if flags.shape != (n,) or not np.isin(flags, (0, 1)).all():
                raise ContractError(f"reset got {flags}. Pass a flag for each of the {n} envs, or nothing.")
            self._carried = self._carried.cleared(th.tensor(flags != 0, device=self.controller.device))

    def __call__(self, obs: Any, proposal: Any) -> tuple[np.ndarray, np.ndarray]:
        """Filter a proposal.

        Args:
            obs: One observation or a batch.
            proposal: An action for each, in the env's units.

        Returns:
            The action to take, and whether it is another than the proposal's, for one observation or for each.
        """
        self._warn_of_arrivals()
        action, intervened, self._carried = self._filter(obs, proposal, self._carried)
        return action, intervened

    def _filter(self, obs: Any, proposal: Any, carried: Carried) -> tuple[np.ndarray, np.ndarray, Carried]:
        """`__call__` with the caller's latch and memory."""
        batch, is_batch = as_tensors(self.controller, obs)
        n, space = batch_length(batch), self.controller.action_space
        if carried.n_envs not in (None, n):
            held = "latch" if carried.state is None else "memory"
            raise ContractError(f"The {held} holds {carried.n_envs} envs, and this batch {n}. Call reset() first.")
        given = self._as_given(proposal, n)
        on_device, carried = self._advance(batch, self._rows(given, n), carried)
        decision: Any = Decision(*(field.numpy(force=True) for field in on_device))  # type: ignore[arg-type]
        if np.count_nonzero(decision.blind):
            warnings.warn("An observation or the fallback is not finite. Using emergency_action.", stacklevel=3)
        elif np.count_nonzero(decision.is_familiar) < n:
            warnings.warn("An observation is far outside the training range. The fallback acts there.", stacklevel=3)
        # What passes keeps its digits, which float32 would not.
        rows = np.where((intervened := decision.intervened)[:, None], decision.actions, given)
        actions = inside(space, rows.reshape(n, *space.shape).astype(space.dtype))
        return (actions, intervened, carried) if is_batch else (actions[0], intervened[0], carried)

    def _advance(self, obs: Obs, proposals: th.Tensor, carried: Carried) -> tuple[Decision, Carried]:
        """`_step` for an episode's next observations, and what the step after it needs."""
        return self._advance_by(self._step, obs, proposals, carried)

    def _advance_by(self, decide: Any, obs: Obs, proposals: th.Tensor, carried: Carried) -> tuple[Decision, Carried]:
        if (memory := self.controller._memory) is not None:
            obs = memory.window(newest(memory.space, obs), carried.state)
        decision = decide(obs, proposals, carried.latched)
        state = None if memory is None else memory.after(obs, decision.actions)
        return decision, Carried(decision.intervened.clone() if self.latch else None, state)

    def _amended(self, carried: Carried, executed: th.Tensor) -> Carried:
        """For an env that ran other actions than the filter's."""
        if (memory := self.controller._memory) is None or carried.state is None:
            return carried
        return carried._replace(state=memory.amended(carried.state, executed.to(carried.state.device)))

    def _as_given(self, actions: Any, n: int) -> np.ndarray:
        """Flat rows, with all their digits."""
        space, given = self.controller.action_space, np.asarray(from_user(actions), np.float64)
        width = math.prod(space.shape)
        if given.size != n * width or (n > 1 and len(given) != n):
            raise ContractError(f"{n} observations got actions of shape {given.shape}. Pass one of {space} for each.")
        return given.reshape(n, width)

    @np.errstate(over="ignore")
    def _as_floats(self, given: np.ndarray) -> np.ndarray:
        is_box = isinstance(self.controller.action_space, spaces.Box)
        # Rounding must not turn 1 + 1e-9 into a category.
        return (given if is_box else np.where(given == np.floor(given), given, np.nan)).astype(np.float32)

    def _rows(self, actions: Any, n: int) -> th.Tensor:
        return th.as_tensor(self._as_floats(self._as_given(actions, n)), device=self.controller.device)

    @th.no_grad()
    def _step(self, obs: Obs, proposals: th.Tensor, latched: th.Tensor | None) -> Decision:
        """A counted decision on tensors, which reads nothing back from their device."""
        self._check_certificate()
        if self.controller.training:
            self.controller.eval()
        decision = self._decide(obs, proposals, latched)
        self.n_decisions += len(proposals)
        self._n_interventions = self._n_interventions + decision.intervened.sum()
        return decision

    def _decide(self, obs: Obs, proposals: th.Tensor, latched: th.Tensor | None) -> Decision:
        space = self.controller.action_space
        obs, is_readable = readable(self.controller.observation_space, obs)
        fallback = controls(self.controller, obs)
        sees = is_readable & members(space, fallback)
        fallback = th.where(sees[:, None], fallback, self._emergency)
        is_familiar = familiar(self.controller, obs)
        usable = members(space, proposals) & is_familiar & sees
        proposals = th.where(usable[:, None], proposals, fallback)
        passes, value, replacement = self._judge(Case(obs, proposals, fallback))
        is_open = usable if latched is None else usable & ~latched
        actions = th.where(is_open[:, None], th.where(passes[:, None], proposals, replacement), fallback)
        return Decision(actions, ~(passes & is_open), th.where(usable, value, math.nan), ~sees, is_familiar)

    def _clears(self, value: th.Tensor, level: Any) -> th.Tensor:
        """False for NaN, and at the level itself in a strict mode."""
        return self.controller.mode.certifies(value - level)

    @abstractmethod
    def _judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Which proposals pass, the figure that says so, and what replaces the others."""


class ValueFilter(SafetyFilter):
    """Switches to the fallback when the value falls below the threshold. Its parameters are `SafetyFilter`'s.

    With a Q-function (SAC, DQN) it judges the proposal, by `Q(s, a) >= threshold`. Without (PPO, A2C) it judges the
    state, by `V(s) >= threshold`, and so acts one step later: the threshold must then leave room for one bad step.
    """

    def _judge(self, case: Case) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        model = self.controller
        value = q_values(model, case.obs, case.proposals) if model.has_q else values(model, case.obs)
        return self._clears(value, self.threshold), value, case.fallback
