"""Join the two stages of a problem, and teach the result to recognise an arrival."""

import warnings
from typing import Any

import numpy as np
import torch as th

from safety_sb3 import backups
from safety_sb3._observations import Obs, take_rows, to_device
from safety_sb3.engine.learner import Learner
from safety_sb3.errors import ContractError, did_you_mean, require_counts
from safety_sb3.modes import TWO_STAGE_GOALS
from safety_sb3.stepping.arena import arena
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.episodes import Watcher, run_episodes
from safety_sb3.stepping.ports import Step, open_port
from safety_sb3.two_stage import Arrival, TwoStageController
from safety_sb3.verify.contests import Contest
from safety_sb3.wrappers.stages import require_stage

_UPDATES, _BATCH, _LONGEST_EPISODE = 1000, 256, 1000


def compose_stages(
    first: Learner,
    second: Learner,
    env: AnyEnv,
    goal: str,
    *,
    threshold: float = 0.0,
    steps: int = 60_000,
    seed: int | None = 0,
) -> TwoStageController:
    """Make one controller of a Safety learner and a ReachAvoid learner that was trained `with_handover` to it.

    The controller sees only observations, so a small network learns from episodes on `env` where `l >= 0`. Its level
    is set so that it takes none of the recorded steps outside the target for an arrival.

    Args:
        first: The Safety learner: trained `within_target` to stay, and on the bare env to avoid for ever.
        second: The ReachAvoid learner.
        env: The bare env, of any kind, or its id.
        goal: `"reach-and-stay"` or `"reach-always-avoid"`.
        threshold: The one that `with_handover` was given.
        steps: The fewest env steps to record.
        seed: Makes the result repeatable.
    """
    if goal not in TWO_STAGE_GOALS:
        raise ContractError(
            f"goal={goal!r} is unknown.{did_you_mean(str(goal), TWO_STAGE_GOALS)} Pass one of {list(TWO_STAGE_GOALS)}."
        )
    require_counts(steps=steps)
    require_stage(first, backups.AVOID, threshold)
    require_stage(second, backups.REACH_AVOID, threshold)
    if (first.observation_space, first.action_space) != (second.observation_space, second.action_space):
        raise ContractError("The two stages differ in their observations or actions. Train both on one kind of env.")
    with arena(env, 256, None, seed) as batch:
        controller = TwoStageController(first, second, goal, float(threshold))
        samples = _Samples(controller.arrival)
        # The second stage with its noise finds the target's edge, and the whole then shows where it goes itself.
        for player, deterministic in ((second, False), (controller, True)):
            samples.record(player, deterministic, batch, steps / 2)
            _fit(controller.arrival, th.cat(samples.features), th.cat(samples.inside))
    if controller.arrival.level.isinf():
        warnings.warn("The target was never reached, so the controller never hands over. Train longer.", stacklevel=2)
    return controller


class _Samples(Watcher):
    """Observations that steps arrived in, and whether they are in the target."""

    def __init__(self, arrival: Arrival) -> None:
        self._arrival = arrival
        self.features: list[th.Tensor] = []
        self.inside: list[th.Tensor] = []

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        if len(rows := np.flatnonzero(envs & ~step.lost)):
            device = self._arrival.level.device
            self.features.append(self._arrival.features(to_device(take_rows(step.next_obs, rows), device)))
            self.inside.append(th.as_tensor(step.signals["l_x"][rows] >= 0, device=device))

    def record(self, player: Any, deterministic: bool, env: BatchedEnv, steps: float) -> None:
        (act,), port = (
            Contest(player, env, deterministic).against("auto"),
            open_port(env, TWO_STAGE_GOALS["reach-and-stay"]),
        )
        while steps > 0:
            steps -= run_episodes(port, act, None, env.num_envs, _LONGEST_EPISODE, watcher=self)["length"].sum()


def _fit(arrival: Arrival, features: th.Tensor, inside: th.Tensor) -> None:
    if not inside.any():
        return
    # On the scale of the target, which may be a speck among all states.
    spread, centre = th.std_mean(features[inside], dim=0, correction=0)
    arrival.centre.copy_(centre)
    arrival.gain.copy_(1 / (2 * spread + 0.1 * features.std(0, correction=0) + 1e-12))
    sides = [rows for rows in (features[inside], features[~inside]) if len(rows)]
    signs = th.tensor([1.0, -1.0], device=features.device)[: len(sides)].repeat_interleave(_BATCH // 2)
    optimizer = th.optim.Adam(arrival.parameters(), fused=True)
    for update in range(_UPDATES):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - update / _UPDATES)
        batch = th.cat([rows[th.randint(len(rows), (_BATCH // 2,))] for rows in sides])
        optimizer.zero_grad()
        th.nn.functional.softplus(-signs * arrival.score(batch)).mean().backward()
        optimizer.step()
    with th.no_grad():
        scores = arrival.score(features)
        arrival.level.copy_(th.where(inside, 0.0, scores).max().clamp(min=0))
        if (scores[inside] > arrival.level).float().mean() < 0.5:
            warnings.warn(
                "Most steps in the target cannot be told from steps outside it, so the handover will be late or never. "
                "Make l a function of the observation.",
                stacklevel=3,
            )
