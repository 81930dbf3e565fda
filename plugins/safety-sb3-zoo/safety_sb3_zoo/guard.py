"""The env as a guarded learner's policy meets it: behind a filter that is learned as it goes, and with its costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3_zoo.keeper import Stepped, new_keeper

_FIRST, _HIGHEST, _RISE = 0.1, 0.5, 0.002
"""The threshold's start and its bound, and what a failure adds to it, in units of the margin's typical size."""
_MEASURED, _REMEMBERED = 10_000, 50_000
"""The first steps, over which that size is taken, and the latest, over which the reward's is."""
_HANDOVER = 0.25
_KAPPA = 0.0
"""Where an action moves a margin at once, as with a speed limit, any more would keep the policy far from the limit."""


@dataclass(frozen=True)
class Terms:
    """The keywords of `Guarded`."""

    intervention_cost: float
    failure_cost: float
    failure_rate: float
    filter_kwargs: dict[str, Any]


class Spaces(s3.TensorVecEnv):
    """Stands for the env of a model that was loaded without one."""

    margin_names: tuple[str, ...] = ()

    def reset(self) -> Any:
        raise s3.ContractError("This model has no env to learn from. Pass env= to load, or call set_env.")

    def step_tensor(self, actions: th.Tensor) -> Any:
        return self.reset()


def _on(device: th.device, obs: Any) -> Any:
    if isinstance(obs, dict):
        return {key: _on(device, part) for key, part in obs.items()}
    return th.as_tensor(obs, device=device)


class Guard(s3.TensorVecEnv):
    """It reports no `executed_action`, so the policy learns what its own proposals lead to, costs included.

    Attributes:
        figures: What it has counted and measured.
        certificate: That of the filter as it stands, if it has one.
        helper: A finished filter, which has the last word early in the run.
    """

    def __init__(self, env: Any, terms: Terms, device: th.device) -> None:
        super().__init__(env.num_envs, env.observation_space, env.action_space, device)
        self.venv, self._terms = env, terms
        self.figures = {"steps": 0, "failures": 0, "interventions": 0, "level": _FIRST, "margin": 0.0, "reward": 0.0}
        self.certificate: s3.Certificate | None = None
        self.helper: s3.SafetyFilter | None = None
        self._logged = dict(self.figures)

    def renew_keeper(self) -> None:
        """Give it an untrained safety learner."""
        self.keeper = new_keeper(self.venv, device=self.device, **self._terms.filter_kwargs)

    @property
    def threshold(self) -> float:
        """The filter's, in the margins' units."""
        return self.figures["level"] * self.figures["margin"]

    def filter(self) -> s3.BarrierFilter:
        """As it stands."""
        if self.certificate is not None:
            return s3.BarrierFilter(self.keeper, certificate=self.certificate)
        return s3.BarrierFilter(self.keeper, self.threshold, _KAPPA)

    def seed(self, seed: int | None = None) -> None:
        self.venv.seed(seed)

    def close(self) -> None:
        self.venv.close()

    def reset(self) -> Any:
        self._obs, self._helper_state = _on(self.device, self.keeper.begin()), s3.FilterState()
        self._filter = s3.BarrierFilter(self.keeper, 0.0, _KAPPA)
        return self._obs

    def step_tensor(self, actions: th.Tensor) -> Any:
        self.certificate, proposals = None, actions
        intervened = th.zeros(self.num_envs, dtype=th.bool, device=self.device)
        if self.keeper.has_learned:
            self._filter.threshold = self.threshold
            actions, intervened, *_ = self._filter.step(s3.FilterState(), self._obs, actions)[0]
        if (helper := self.helper if self.keeper.progress < _HANDOVER else None) is not None:
            decision, self._helper_state = helper.step(self._helper_state, self._obs, actions)
            actions, intervened = decision.action, intervened | decision.intervened
        step, stepped_in = self.keeper.follow(actions), intervened.numpy(force=True)
        if helper is not None:
            self._helper_state = helper.restarted(self._helper_state, step.dones)
        self._count(step, stepped_in)
        changes = stepped_in * self._distance(proposals, actions)
        costs = self._terms.intervention_cost * changes + self._terms.failure_cost * (step.g < 0)
        reward = (step.task_reward - self.figures["reward"] * costs).astype(np.float32)
        self._obs, self.final_obs = _on(self.device, step.obs), _on(self.device, step.arrived)
        return self._obs, *(_on(self.device, one) for one in (reward, step.dones, step.timeouts)), None

    def _distance(self, proposals: th.Tensor, actions: th.Tensor) -> np.ndarray | float:
        """In the unit box, up to 1. A critic would blur a flat price, and the policy would keep far from the limit."""
        if not isinstance(space := self.action_space, spaces.Box):
            return 1.0
        gaps = (actions.flatten(1) - proposals.flatten(1)).numpy(force=True) * 2 / (space.high - space.low).ravel()
        return np.fmin(np.linalg.norm(gaps, axis=1), 1)

    def _count(self, step: Stepped, intervened: np.ndarray) -> None:
        figures, n, n_failed = self.figures, self.num_envs, int((step.g < 0).sum())
        if figures["steps"] < _MEASURED:
            figures["margin"] += (float(abs(step.g).mean()) - figures["margin"]) * n / (figures["steps"] + n)
        figures["steps"] += n
        share = min(n / min(figures["steps"], _REMEMBERED), 1)
        figures["reward"] += (float(abs(step.task_reward).mean()) - figures["reward"]) * share
        figures["failures"] += n_failed
        figures["interventions"] += int(intervened.sum())
        if self.keeper.has_learned:
            # As in adaptive conformal inference (Gibbs and Candès, 2021), the rate of failures follows this goal.
            goal = 3 * (1 - self.keeper.progress) ** 2 * self._terms.failure_rate
            level = figures["level"] + _RISE * (n_failed - n * goal)
            figures["level"] = min(max(level, 0.0), _HIGHEST)

    def metrics(self) -> dict[str, Any]:
        now, before, self._logged = self.figures, self._logged, dict(self.figures)
        return (self.venv.metrics() if isinstance(self.venv, s3.TensorVecEnv) else {}) | {
            "failures": now["failures"],
            "intervention_rate": (now["interventions"] - before["interventions"])
            / max(now["steps"] - before["steps"], 1),
            "threshold": self.threshold,
        }

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        text = self.certificate and self.certificate.to_json()
        return {"keeper": self.keeper.state_dict(), "figures": dict(self.figures), "certificate": text}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """The inverse of `state_dict`."""
        if isinstance(self.venv, Spaces):
            self.venv.margin_names = tuple(state["keeper"]["names"])
            self.renew_keeper()
        self.keeper.load_state_dict(state["keeper"])
        self.figures, self._logged = dict(state["figures"]), dict(state["figures"])
        self.certificate = state["certificate"] and s3.Certificate.from_json(state["certificate"])
