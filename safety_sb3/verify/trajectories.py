"""Whole episodes, kept step by step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from safety_sb3 import backups
from safety_sb3._observations import Obs, choose_rows, device_of, from_user, map_parts, to_numpy
from safety_sb3.errors import require_counts
from safety_sb3.registry import get_mode
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.arena import arena
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.episodes import run_episodes
from safety_sb3.stepping.memory import newest
from safety_sb3.stepping.ports import Step
from safety_sb3.verify.contests import BareContest, Contest
from safety_sb3.verify.drivers import Driver


@dataclass(frozen=True)
class Trajectory:
    """One episode of `n` steps, up to its first failure.

    Attributes:
        observations: `n + 1` rows in the env's units, or a dict of such. If the env gives no final observation, the
            last row repeats the one before.
        actions: `n` flat rows of what ran, with any disturbance.
        g: The margin after each step.
        intervened: Whether the filter replaced each step's proposal.
        l: The target margin after each step; None unless the env gives it on every one.
        terminated: Whether the env ended it, other than by a time limit.
        proposals: `n` flat rows of what the controller asked for, before any filter.
    """

    observations: Any
    actions: np.ndarray
    g: np.ndarray
    intervened: np.ndarray
    l: np.ndarray | None = None
    terminated: bool = False
    proposals: np.ndarray | None = None

    @property
    def failed(self) -> bool:
        """Whether it ended in failure."""
        return bool(self.g[-1] < 0)


class _Recorder(Driver):
    def __init__(self, controller: Any, shield: SafetyFilter | None, env: BatchedEnv) -> None:
        super().__init__(controller, shield, env)
        self._steps: list[tuple[Any, ...]] = []
        self._beginnings: list[tuple[int, int]] = []

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._beginnings += [(len(self._steps), i) for i in np.flatnonzero(envs).tolist()]
        return super().starts(envs, values)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        super().stepped(obs, step, envs)
        lost, obs = th.as_tensor(step.lost, device=device_of(obs)), newest(self._space, obs)
        tensors = obs, choose_rows(lost, obs, newest(self._space, step.next_obs)), step.executed_action, self.proposals
        self._steps.append(
            (
                *map(to_numpy, tensors),
                step.g,
                self.intervened.copy(),
                _target(step),
                step.dones & ~step.timeouts,
                envs.copy(),
            )
        )

    def trajectories(self) -> list[Trajectory]:
        """The steps of all envs, cut into episodes."""
        before, after, *columns, l, terminated, playing = (
            map_parts(lambda *rows: np.stack(rows), *column) for column in zip(*self._steps, strict=True)
        )
        episodes, ends = [], np.full(playing.shape[1], len(playing))
        for t, i in reversed(self._beginnings):
            span, ends[i] = slice(t, t + playing[t : ends[i], i].sum()), t
            path = map_parts(lambda a, b, span=span, i=i: np.concatenate([a[span, i][:1], b[span, i]]), before, after)
            own_l = None if np.isnan(l[span, i]).any() else l[span, i].copy()
            actions, proposals, g, intervened = (column[span, i].copy() for column in columns)
            episodes.append(Trajectory(path, actions, g, intervened, own_l, bool(terminated[span, i].any()), proposals))
        return episodes[::-1]


def _target(step: Step) -> np.ndarray:
    """`l_x`, with NaN where there is none. An env without a target may give a placeholder of any form."""
    if isinstance(step.offered_l, th.Tensor) and step.offered_l.numel() == len(step.g):
        return to_numpy(step.offered_l.float().flatten())
    given = (np.ravel(from_user(info.get("l_x"))) for info in step.infos)
    return np.array([l[0] if l.size == 1 and l.dtype.kind in "iuf" else np.nan for l in given], np.float32)


def record_trajectories(
    controller: Any,
    env: AnyEnv,
    n_episodes: int = 10,
    seed: int | None = None,
    *,
    shield: SafetyFilter | None = None,
    adversary: Any = "auto",
    max_ep_steps: int | None = None,
) -> list[Trajectory]:
    """Play a controller, behind a filter or not, and keep every step. The episodes come in the order they began in.

    Args:
        controller: What drives, as `nominal` in `certify`.
        env: An env of any kind whose reward is the margin, or its id. A normalising wrapper is bypassed.
        n_episodes: The number of episodes.
        seed: Seeds the env. With an env for each episode, the same seed gives every controller the same starts.
        shield: The filter, whose counts go on.
        adversary: On a game, who plays the disturbance, as in `evaluate` but for `"worst"`. `"learned"` and `"auto"`
            look to the filter's model, and without a filter to the controller.
        max_ep_steps: Ends episodes earlier than the env would.
    """
    require_counts(n_episodes=n_episodes, max_ep_steps=max_ep_steps)
    model, mode = controller if shield is None else shield.controller, get_mode(backups.AVOID)
    with arena(env, n_episodes, None, seed) as batch:
        recorder = _Recorder(controller, shield, batch)
        match = Contest(model, batch) if hasattr(model, "as_controller") else BareContest(batch)
        (act,) = match.against(adversary, recorder.act, only_one=True)
        run_episodes(match.open_port(mode), act, None, n_episodes, max_ep_steps, watcher=recorder)
    return recorder.trajectories()
