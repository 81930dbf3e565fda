"""A user's controller in an arena, with its memory, behind a filter or not."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from safety_sb3._observations import Obs, batch_length, device_of, from_user, take_rows, to_device, to_numpy
from safety_sb3.controller import Controller, memory_of
from safety_sb3.errors import ContractError
from safety_sb3.questions import as_observed, controls
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.shield.provenance import describe
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.episodes import Watcher
from safety_sb3.stepping.memory import forgotten
from safety_sb3.stepping.ports import Step
from safety_sb3.stepping.user_normalizer import Statistics, standardized, statistics_of
from safety_sb3.verify.hostile import Hostile

NAMED = "random", "hostile"


def statistics_behind(model: Any) -> Statistics | None:
    """Those of the normalising wrapper whose observations a learner's, or a stock SB3 model's, `predict` expects."""
    if hasattr(model, "as_controller"):
        return model.as_controller().statistics
    return statistics_of(model.get_vec_normalize_env()) if isinstance(model, BaseAlgorithm) else None


def require_driver(nominal: Any, has_filter: bool = True) -> None:
    """Refuse what cannot drive."""
    if isinstance(nominal, str) and nominal in NAMED and has_filter:
        return
    if not (callable(nominal) or hasattr(nominal, "predict")):
        given = repr(nominal) if isinstance(nominal, str) else f"A {type(nominal).__name__}"
        raise ContractError(
            f"{given} is not a controller. Pass a model, a function of observations, or behind a filter one of {NAMED}."
        )


class _Given:
    """A model or a function of NumPy observations. Its memory, if it has any, is cleared as episodes begin."""

    def __init__(self, nominal: Any, n_envs: int) -> None:
        self._nominal, self._statistics = nominal, statistics_behind(nominal)
        self._state: Any = None
        self._is_new, self._memory = np.ones(n_envs, bool), memory_of(nominal)
        if self._memory is not None:
            self._nominal = nominal.as_controller()
        self._reset: Callable[..., Any] | None = getattr(nominal, "reset", None)
        is_watched = self._reset is None and not hasattr(nominal, "predict")
        self._as_it_was, self._n_calls = describe(nominal) if is_watched else None, 0

    def reset(self, envs: np.ndarray) -> None:
        self._is_new |= envs
        if not callable(self._reset):
            return
        if inspect.signature(self._reset).parameters:
            self._reset(np.flatnonzero(envs))
        elif envs.all():
            self._reset()
        else:
            self._warn("has a reset that takes no indices, so its memory is carried from one episode into the next")

    def _warn(self, cause: str) -> None:
        name = getattr(self._nominal, "__name__", type(self._nominal).__name__)
        remedy = "If it has memory, give it a method reset(indices) that clears those rows of the batch."
        warnings.warn(f"The controller {name} {cause}. {remedy}", stacklevel=2)

    def remember(self, executed: th.Tensor) -> None:
        if self._memory is not None:
            self._state = self._memory.after(self._window, executed.to(device_of(self._window)))

    def __call__(self, obs: Obs) -> th.Tensor:
        if self._memory is not None:
            obs = self._window = self._memory.window(
                obs, None if self._state is None else forgotten(self._state, self._is_new)
            )
            self._is_new[:] = False
        if isinstance(self._nominal, Controller):
            return controls(self._nominal.eval(), obs)
        given, n = to_numpy(standardized(obs, self._statistics)), batch_length(obs)
        if hasattr(self._nominal, "predict"):
            memory: Any = {} if self._state is None else {"state": self._state, "episode_start": self._is_new.copy()}
            actions, *rest = self._nominal.predict(given, deterministic=True, **memory)
            self._state = rest[0] if rest else None
        else:
            actions = self._nominal(given)
        self._is_new[:], self._n_calls = False, self._n_calls + 1
        if self._n_calls == 2 and self._as_it_was is not None and describe(self._nominal) != self._as_it_was:
            self._warn("changes as it is called, and nothing resets it when an episode begins")
        if np.shape(actions := from_user(actions))[:1] != (n,):
            raise ContractError(f"{n} observations got actions of shape {np.shape(actions)}. Give a row for each.")
        return th.tensor(np.reshape(actions, (n, -1)), dtype=th.float32)


class _Random:
    """Draws uniformly at each step."""

    def __init__(self, space: spaces.Space) -> None:
        self._units = ActionUnits(space, th.device("cpu"))

    def reset(self, envs: np.ndarray) -> None:
        pass

    def __call__(self, obs: Obs) -> th.Tensor:
        return self._units.from_unit(self._units.uniform(batch_length(obs))).float()


class Driver(Watcher):
    """Plays `nominal`. When an episode begins, it clears that controller's memory and opens the filter's latch.

    Attributes:
        proposals: What `nominal` last asked for, as flat rows, which need not be in bounds.
        intervened: Where the filter changed that.
        n_steps: The steps that counted, in all envs.
        n_interventions: Those on which the filter changed the proposal.
        n_switches: Those on which it began or ceased to.
        n_not_finite: Those whose proposal was not finite.
    """

    def __init__(self, nominal: Any, shield: SafetyFilter | None, env: BatchedEnv) -> None:
        require_driver(nominal, shield is not None)
        self._propose: Any = _Given(nominal, env.num_envs)
        if isinstance(nominal, str) and shield is not None:
            is_random = nominal == "random"
            self._propose = _Random(shield.controller.action_space) if is_random else Hostile(shield, env.num_envs)
        self._raw, self.shield = as_observed(env), shield
        self.intervened, self._had_intervened, self._is_first = np.zeros((3, env.num_envs), bool)
        self.n_steps = self.n_interventions = self.n_switches = self.n_not_finite = 0

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self.intervened[envs], self._is_first[envs] = False, True
        self._propose.reset(envs | ~self.playing)
        return envs

    def act(self, obs: Obs) -> th.Tensor:
        """The controls that get through."""
        raw, shield = self._raw(obs), self.shield
        memory = None if shield is None else shield.controller._memory
        seen = raw if memory is None else memory.narrowed(obs)
        self.proposals = self._propose(seen if isinstance(self._propose, Hostile) else raw)
        if shield is None:
            return self.proposals
        proposals, rows = shield._rows(self.proposals, len(self.playing)), np.flatnonzero(self.playing)
        latched = th.as_tensor(self.intervened[rows], device=proposals.device) if shield.latch else None
        # Episodes that are over, or were left out, are not worth the filter's time.
        decision = shield._step(to_device(take_rows(seen, rows), proposals.device), take_rows(proposals, rows), latched)
        self.intervened[rows] = decision.intervened.cpu().numpy()
        return shield._emergency.repeat(len(proposals), 1).index_put([th.as_tensor(rows)], decision.actions)

    def remember(self, step: Step) -> None:
        """Tell `nominal` what really ran after the last `act`."""
        if isinstance(self._propose, _Given):
            self._propose.remember(step.executed_action)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        self.remember(step)
        self.n_steps += int(envs.sum())
        self.n_interventions += int(self.intervened[envs].sum())
        self.n_switches += int(((self.intervened != self._had_intervened) & envs & ~self._is_first).sum())
        self.n_not_finite += int((~self.proposals.isfinite().all(1).cpu().numpy() & envs).sum())
        self._had_intervened[:], self._is_first[:] = self.intervened, False
