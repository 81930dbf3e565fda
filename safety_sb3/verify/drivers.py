"""A user's controller in an arena, with its memory, behind a filter or not."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from safety_sb3._observations import Obs, batch_length, device_of, flat, from_user, take_rows, to_device, to_numpy
from safety_sb3.controller import Controller, memory_of, shown_to, statistics_behind
from safety_sb3.errors import ContractError
from safety_sb3.questions import controls
from safety_sb3.shield.decision import Decision, FilterState, as_floats, as_given
from safety_sb3.shield.filter import SafetyFilter, step_on_tensors
from safety_sb3.shield.quick import FEW
from safety_sb3.stepping.batching import BatchedEnv
from safety_sb3.stepping.episodes import Watcher
from safety_sb3.stepping.game import scripted
from safety_sb3.stepping.memory import forgotten, newest
from safety_sb3.stepping.ports import Step
from safety_sb3.stepping.user_normalizer import standardized
from safety_sb3.verify.clocks import Memoryless
from safety_sb3.verify.hostile import Hostile

NAMED = "random", "hostile"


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

    def __init__(self, nominal: Any, n_envs: int, space: spaces.Space) -> None:
        self._nominal, self._statistics, self._space = nominal, statistics_behind(nominal), space
        self._state: Any = None
        self._is_new, self._memory = np.ones(n_envs, bool), memory_of(nominal)
        if hasattr(nominal, "as_controller"):
            self._nominal = nominal.as_controller()
        self._reset: Callable[..., Any] | None = reset if callable(reset := getattr(nominal, "reset", None)) else None
        self.in_rounds = self._reset is not None and not inspect.signature(self._reset).parameters
        self._ask: Callable[[Obs], Any] = self._predict if hasattr(nominal, "predict") else nominal
        self._watched: Memoryless | None = None
        if self._reset is None and not isinstance(self._nominal, Controller | BaseAlgorithm):
            remedy = "Give it a method reset(indices), which clears those rows of the batch as their episodes begin."
            self._watched = Memoryless(self._ask, nominal, remedy)

    def reset(self, envs: np.ndarray) -> None:
        self._is_new |= envs
        if self._reset is not None:
            self._reset(*[] if self.in_rounds else [np.flatnonzero(envs)])

    def _predict(self, obs: Obs) -> Any:
        memory: Any = {} if self._state is None else {"state": self._state, "episode_start": self._is_new.copy()}
        actions, *rest = self._nominal.predict(obs, deterministic=True, **memory)
        self._state = rest[0] if rest else None
        return actions

    def remember(self, executed: th.Tensor) -> None:
        if self._memory is not None:
            self._state = self._memory.after(self._window, executed.to(device_of(self._window)))

    def __call__(self, obs: Obs) -> th.Tensor:
        obs = shown_to(self._nominal, self._space, obs)
        if self._memory is not None:
            obs = self._window = self._memory.window(
                obs, None if self._state is None else forgotten(self._state, self._is_new)
            )
            self._is_new[:] = False
        if isinstance(self._nominal, Controller):
            return controls(self._nominal.eval(), obs)
        given, n = to_numpy(standardized(obs, self._statistics)), batch_length(obs)
        # One that hands its state back is reset through that.
        try:
            actions = (self._watched if self._watched and self._state is None else self._ask)(given)
        except (TypeError, ValueError, IndexError) as error:
            error.add_note(f"The driver was given a batch of {n} observations. It must return a row for each.")
            raise
        self._is_new[:] = False
        if np.shape(actions := from_user(actions))[:1] != (n,):
            raise ContractError(f"{n} observations got actions of shape {np.shape(actions)}. Give a row for each.")
        return th.tensor(np.reshape(actions, (n, -1)), dtype=th.float32)


class Driver(Watcher):
    """Plays `nominal`. When an episode begins, it clears that controller's memory and opens the filter's latch.

    If it `is_quick`, the filter keeps its settings, and on a few envs is compiled as it is for a control loop.

    Attributes:
        proposals: What `nominal` last asked for, as flat rows, which need not be in bounds.
        intervened: Where the filter changed that.
        n_steps: The steps that counted, in all envs.
        n_interventions: Those on which the filter changed the proposal.
        n_switches: Those on which it began or ceased to.
        n_not_finite: Those whose proposal was not finite.
    """

    def __init__(self, nominal: Any, shield: SafetyFilter | None, env: BatchedEnv, is_quick: bool = False) -> None:
        self._is_quick = is_quick and env.num_envs <= FEW
        require_driver(nominal, shield is not None)
        self._propose: Any = _Given(nominal, env.num_envs, env.observation_space)
        self.in_rounds = self._propose.in_rounds
        self.shield, self._space = None if shield is None else shield.on_trial(), env.observation_space
        if isinstance(nominal, str) and self.shield is not None:
            space = self.shield.controller.action_space
            self._propose = scripted(nominal, space) if nominal == "random" else Hostile(self.shield, env.num_envs)
        self._state = FilterState() if shield is None else shield.initial_state(env.num_envs)
        self.intervened, self._had_intervened, self._is_first = np.zeros((3, env.num_envs), bool)
        self.n_steps = self.n_interventions = self.n_switches = self.n_not_finite = 0

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self.intervened[envs], self._is_first[envs] = False, True
        if hasattr(self._propose, "reset"):
            self._propose.reset(envs | ~self.playing)
        if self.shield is not None:
            self._state = self.shield.restarted(self._state, th.tensor(envs))
        return envs

    def act(self, obs: Obs) -> th.Tensor:
        """The controls that get through."""
        now, shield = newest(self._space, obs), self.shield
        memory = None if shield is None else shield.controller.traits.memory
        is_hostile = isinstance(self._propose, Hostile)
        self.proposals = self._propose(memory.narrowed(obs) if is_hostile and memory is not None else now).float()
        if shield is None:
            return self.proposals
        space, device, rows = shield.controller.action_space, shield.controller.device, np.flatnonzero(self.playing)
        proposals = th.as_tensor(as_floats(space, as_given(space, self.proposals, len(self.playing))), device=device)
        if self._is_quick:
            given = to_numpy(proposals).reshape(-1, *space.shape)
            decision, self._state = shield.step(self._state, to_numpy(now), given)
            shield.counts.add(Decision(*(field[rows] for field in decision)))
            self.intervened[rows] = decision.intervened[rows]
            return flat(th.as_tensor(decision.action, device=device))
        # Episodes that are over, or were left out, are not worth the filter's time.
        state = FilterState(*(None if held is None else take_rows(held, rows) for held in self._state))
        decision, state = step_on_tensors(
            shield, state, to_device(take_rows(now, rows), device), take_rows(proposals, rows)
        )
        shield.counts.add(decision)
        places, pairs = [th.as_tensor(rows)], zip(self._state, state, strict=True)
        self._state = FilterState(*(None if old is None else old.index_put(places, new) for old, new in pairs))
        self.intervened[rows] = decision.intervened.cpu().numpy()
        return self._state.last_action.index_put(places, flat(decision.action))

    def remember(self, step: Step) -> None:
        """Tell `nominal` and the filter what really ran after the last `act`."""
        if isinstance(self._propose, _Given):
            self._propose.remember(step.executed_action)
        if self.shield is not None:
            self._state = self.shield.remember(self._state, step.executed_action)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        self.remember(step)
        self.n_steps += int(envs.sum())
        self.n_interventions += int(self.intervened[envs].sum())
        self.n_switches += int(((self.intervened != self._had_intervened) & envs & ~self._is_first).sum())
        self.n_not_finite += int((~self.proposals.isfinite().all(1).cpu().numpy() & envs).sum())
        self._had_intervened[:], self._is_first[:] = self.intervened, False
