"""Replay that pretends that an episode was after a goal which it happened to reach."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from safety_sb3._arrays import Array
from safety_sb3._observations import Obs, to_numpy
from safety_sb3.buffers_replay import ReachAvoidReplayBuffer, ReplayChains
from safety_sb3.errors import ContractError
from safety_sb3.stepping.batching import BatchedEnv, has_attribute
from safety_sb3.stepping.ports import Step
from safety_sb3.stepping.user_normalizer import find_normalizer, statistics_of
from safety_sb3.tensor_env import TensorVecEnv

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_METHOD = "compute_target_margin"


class HindsightReplayBuffer(ReachAvoidReplayBuffer):
    """Hindsight experience replay (Andrychowicz et al., NeurIPS 2017) for ReachAvoid SAC and DQN.

    Pass it as `replay_buffer_class`. The env observes a Dict with `achieved_goal` and `desired_goal`, and has a method
    `compute_target_margin(achieved, desired)` that gives `l` for a batch: of arrays, or on a tensor env of tensors.
    A relabelled step gets another goal, its `l` for that goal, and the ending that the goal would have caused. `g`
    stays, so it must not depend on the goal, and no other key of the observation may either.

    Args:
        args: As for `ReachAvoidReplayBuffer`.
        relabel_share: The share of each batch that is relabelled.
        goal_selection: `"future"` takes what the episode achieved at that step or a later one, and `"final"` what it
            achieved last.
        ends_at_goal: Whether the env terminates an episode at `l >= 0`. By default that is assumed until it is seen to
            run on. Any other ending, and every failure, stays.
        kwargs: As for `ReachAvoidReplayBuffer`.
    """

    _ALSO_STORED = "_steps_left", "_runs_on"
    _differed: Any = False
    _margin: Callable[[th.Tensor, th.Tensor], Any] | None = None

    def __init__(
        self,
        *args: Any,
        relabel_share: float = 0.8,
        goal_selection: str = "future",
        ends_at_goal: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= relabel_share <= 1 or goal_selection not in ("future", "final"):
            raise ContractError(
                f"Pass a relabel_share from 0 to 1, and 'future' or 'final' as goal_selection, not {relabel_share} and "
                f"{goal_selection!r}."
            )
        self.relabel_share, self.goal_selection, self.ends_at_goal = relabel_share, goal_selection, ends_at_goal
        super().__init__(*args, **kwargs)
        space = self.observation_space
        goals = [space.spaces.get(key) for key in (ACHIEVED, DESIRED)] if isinstance(space, spaces.Dict) else [None]
        if None in goals or goals[0].shape != goals[1].shape:  # type: ignore[union-attr]
            raise ContractError(
                f"Hindsight needs a Dict observation with {ACHIEVED} and {DESIRED} of one shape, not {space}."
            )
        if set(self.signals) != {"l_x"}:
            raise ContractError(f"Hindsight relabels the target, which the {self.mode} mode lacks. Use ReachAvoid.")

    def reset(self) -> None:
        super().reset()
        self._open = np.zeros(self.n_envs, np.int64)
        # For each step, how many more its episode has; -1 until it has ended.
        self._steps_left = np.full((self.buffer_size, self.n_envs), -1, np.int32)
        self._runs_on = np.zeros(1, bool)

    def restore(self, path: Path) -> None:
        super().restore(path)
        # The steps without an end are each env's newest.
        self._open = (self._steps_left[: self.size()] < 0).sum(0)

    def __getstate__(self) -> dict[str, Any]:
        # The env is no part of the data. A learner that loads the buffer gives it its own.
        return {**vars(self), "_margin": None}

    def attach(self, env: BatchedEnv | None) -> None:
        if env is None:
            return
        if not has_attribute(env, _METHOD):
            raise ContractError(
                "Hindsight needs the env's method compute_target_margin(achieved, desired), which gives l for a batch "
                "of goals. Add it."
            )
        if statistics_of(find_normalizer(env)) is not None:
            raise ContractError(
                "A normalising wrapper has not seen the goals that hindsight puts in, and would distort them. Remove "
                "it; learners standardise observations themselves."
            )
        self._margin = getattr(env, _METHOD) if isinstance(env, TensorVecEnv) else partial(_on_arrays, env)

    def _target_margin(self, achieved: th.Tensor, desired: th.Tensor) -> th.Tensor:
        if self._margin is None:
            raise ContractError("This buffer has no env to ask for margins. Pass its class as replay_buffer_class.")
        l = th.as_tensor(self._margin(achieved, desired))
        if l.dtype == th.bool or l.numel() != len(achieved) or not l.isfinite().all():
            raise ContractError(
                f"compute_target_margin gave {l.dtype} of shape {tuple(l.shape)} for {len(achieved)} pairs of goals. "
                "Give a finite signed distance for each pair."
            )
        return l.to(achieved.device, th.float32).flatten()

    def in_hindsight(self, step: Step) -> tuple[Obs, np.ndarray]:
        """A step's arrival as if it had been the goal, and its `l` then.

        Args:
            step: A step of every env. Its own `l` is checked on the way.
        """
        obs, l = step.next_obs, step.signals["l_x"]
        if step.lost.any():
            raise ContractError("Hindsight needs what an episode's last step achieved. Let the env set final_obs.")
        both = self._target_margin(
            obs[ACHIEVED].repeat_interleave(2, 0), th.stack([obs[DESIRED], obs[ACHIEVED]], 1).flatten(0, 1)
        )
        own, best = to_numpy(both).reshape(-1, 2).T
        differs = np.abs(own - l) > 1e-2 * (np.abs(l) + np.abs(best))
        # Rounding may flip a margin with a step in it, but not twice in a row.
        self._differed, differs = differs, differs & self._differed
        if differs.any():
            raise ContractError(
                f"The env's l_x is {l[differs][0]:.4g} where compute_target_margin gives {own[differs][0]:.4g}. "
                "Make them the same function of the two goals."
            )
        return {**obs, DESIRED: obs[ACHIEVED]}, best

    def add(
        self, obs: Obs, next_obs: Obs, action: Array, reward: Array, done: Array, *args: Any, **kwargs: Any
    ) -> None:
        row = self.pos
        super().add(obs, next_obs, action, reward, done, *args, **kwargs)
        for env in np.flatnonzero(~self._continues[row - 1]):
            left = np.arange(min(self._open[env], self.buffer_size - 1))
            self._steps_left[row - 1 - left, env], self._open[env] = left, 0
        self._steps_left[row], self._open = -1, self._open + 1
        self._runs_on |= ((self.signals["l_x"][row] >= 0) & ~self.dones[row]).any()

    def _chains(self, chain: np.ndarray) -> ReplayChains:
        batch = super()._chains(chain)
        if not (n := round(self.relabel_share * len(chain))):
            return batch
        # The batch is in random order, so its first rows are a random share.
        steps, rows = chain[:n], slice(n)
        goals = self._gather(self.next_observations[ACHIEVED], self._index(self._goal_steps(steps[:, 0])))
        achieved = self._gather(self.next_observations[ACHIEVED], self._index(steps.ravel()))
        l = self._target_margin(achieved, goals.repeat_interleave(self.n_steps, 0)).reshape(steps.shape)
        if not self._runs_on[0] if self.ends_at_goal is None else self.ends_at_goal:
            by_goal = (batch.signals["l_x"][rows] >= 0) & (batch.rewards[rows] >= 0)
            batch.dones[rows] = ((batch.dones[rows] != 0) & ~by_goal | (l >= 0)).float()
        batch.signals["l_x"][rows] = l
        batch.observations[DESIRED][rows] = batch.next_observations[DESIRED][rows] = goals
        return batch

    def _goal_steps(self, steps: np.ndarray) -> np.ndarray:
        """For each step, one of its episode that is no earlier."""
        row, env = np.divmod(steps, self.n_envs)
        left = self._steps_left[row, env]
        left = np.where(left < 0, (self.pos - 1 - row) % self.buffer_size, left)
        ahead = left if self.goal_selection == "final" else np.random.randint(left + 1)
        return (row + ahead) % self.buffer_size * self.n_envs + env


def _on_arrays(env: Any, achieved: th.Tensor, desired: th.Tensor) -> Any:
    return np.asarray(env.env_method(_METHOD, to_numpy(achieved), to_numpy(desired), indices=0)[0])
