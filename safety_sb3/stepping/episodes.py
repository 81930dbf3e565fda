"""Episode bookkeeping for training logs and evaluation, and the one runner that plays whole episodes."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch as th

from safety_sb3._observations import Obs, from_user
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.stepping.batching import declared_time_limit
from safety_sb3.stepping.ports import Port, Step

EPISODE = np.dtype(
    [
        ("length", np.int64),
        ("total", np.float64),
        ("lowest", np.float32),
        ("arrived", bool),
        ("safe", bool),
        ("won", bool),
        ("start_value", np.float32),
        ("timed_out", bool),
        ("ended_early", bool),
        ("arrival", np.int64),
        ("env", np.int64),
        ("limit", np.int64),
    ],
    align=True,
)
"""One episode, up to its first failure.

`total` and `lowest` are the sum and the minimum of its rewards. If it has `arrived`, `arrival` is the step of that.
With named margins, `limit` is the index of the lowest one at its last step.
"""

_FRESH = np.zeros((), EPISODE)
_FRESH["lowest"] = np.inf

USUAL_EPISODE = 100
"""The time limit that the defaults were chosen for, roughly."""
ENDLESS = 100_000
"""An episode of this many steps, with no `max_ep_steps` given, is taken as a missing time limit."""


def require_running_on(has_ended_in_target: Any) -> None:
    """For a two-stage problem."""
    if has_ended_in_target:
        raise ContractError(
            "The env ended an episode in its target, so nothing shows what follows an arrival, which is what two "
            "stages are about. Let its episodes run on there."
        )


def require_meaning(early_end: str | None) -> None:
    """Check the argument of that name."""
    if early_end not in (None, "safe", "failure"):
        raise ContractError(f"early_end={early_end!r} is unknown. Pass 'safe' or 'failure'.")


def refuse_early_end(length: int) -> NoReturn:
    """For an episode that the env ended with `g >= 0`, if the user has not said what that means."""
    raise ContractError(
        f"The env ended an episode after {length} steps, with g >= 0 and before any time limit. Say what that means: "
        "pass early_end='safe' if it is a landing or a finished job, or early_end='failure' if it is a crash. If it "
        "is a time limit, let the env report it as truncated. A recipe for training takes it as evaluation.early_end."
    )


def ends_early(step: Step, mode: Mode) -> np.ndarray:
    """Where the env ended an episode, and no failure, time limit or arrival says why."""
    ends = step.dones & ~step.timeouts & (step.g >= 0) & mode.is_margin
    if mode.arrived is not None:
        return ends & ~mode.arrived(**step.signals)
    if ends.any():
        # The env may have a target all the same. One that has none often gives zeros.
        given = [info.get("l_x") for info in step.infos] if step.offered_l is None else from_user(step.offered_l)
        ends &= ~(np.array(given, float).ravel() > 0)
    return ends


def blame_nearest_limit(margins: np.ndarray, crashed: np.ndarray) -> None:
    """In the rows of steps that ended as failures with no limit broken, put the lowest margin below 0."""
    margins[crashed, margins[crashed].argmin(1)] = -0.05 * np.abs(margins).mean() - 1e-6


def _judge_early_ends(episodes: np.ndarray, early_end: str | None, horizon: int) -> None:
    if early_end is None:
        # A win that hangs on such an end needs the user's word, unless the time was up anyway.
        episodes["ended_early"] &= episodes["length"] < horizon
        if (is_unclear := episodes["ended_early"] & episodes["won"]).any():
            refuse_early_end(episodes["length"][is_unclear][0])
    for name in ("safe", "won") * (early_end != "safe"):
        episodes[name] &= ~episodes["ended_early"]


class Tally:
    """The episodes now running, one in each env."""

    def __init__(self, n_envs: int, mode: Mode) -> None:
        self.mode = mode
        self.running = np.zeros(n_envs, EPISODE)
        self.failed = np.zeros(n_envs, bool)
        self.restart(np.ones(n_envs, bool))

    def restart(self, envs: np.ndarray) -> None:
        """Begin new episodes in `envs`, a mask or indices."""
        self.running[envs] = _FRESH
        self.failed[envs] = False

    def add(self, step: Step) -> None:
        """Count a step. What an env does after a failure does not count."""
        running, live = self.running, ~self.failed
        running["length"] += live
        running["total"] += step.g * live
        running["lowest"] = np.minimum(running["lowest"], np.where(live, step.g, np.inf))
        if step.margins is not None:
            np.copyto(running["limit"], step.margins.argmin(1), where=live)
        self.failed |= self.mode.failed(step.g)
        if self.mode.arrived is not None:
            inside = self.mode.arrived(**step.signals) & ~self.failed
            if not self.mode.ends_with_arrival:
                require_running_on((inside & step.dones & ~step.timeouts).any())
            np.copyto(running["arrival"], running["length"], where=~running["arrived"])
            running["arrived"] = inside if self.mode.must_stay else inside | running["arrived"]

    def verdicts(self, envs: np.ndarray) -> np.ndarray:
        """The finished records of the episodes where `envs` is true."""
        return self.judged(self.running[envs])

    def judged(self, episodes: np.ndarray) -> np.ndarray:
        """The records, with `safe` and `won` filled in."""
        episodes["safe"] = episodes["lowest"] >= 0
        # Passing through the target as the time runs out is no stay.
        has_lasted = 2 * episodes["arrival"] <= episodes["length"] + 1 if self.mode.must_stay else True
        episodes["won"] = self.mode.won(episodes["safe"], episodes["arrived"] & has_lasted)
        return episodes


def failed_late(episodes: np.ndarray, horizon: int) -> np.ndarray:
    """Which records reached `g < 0` in the second half of the horizon."""
    return ~episodes["safe"] & (2 * episodes["length"] > horizon)


class Watcher:
    """Follows `run_episodes`, and may spare it work. It passes all that it is told on to `inner`."""

    stops_on_arrival = False
    """Whether an episode that has met its goal is played no further."""
    in_rounds = False
    """Whether all envs must begin their episodes together."""
    playing: np.ndarray
    """The envs whose steps count. The runner keeps it up to date."""
    _inner: "Watcher | None" = None

    def __init__(self, inner: "Watcher | None" = None) -> None:
        self._inner, self.in_rounds = inner, inner is not None and inner.in_rounds

    def follow(self, playing: np.ndarray) -> None:
        """A run begins."""
        self.playing = playing
        if self._inner is not None:
            self._inner.follow(playing)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Episodes begin in `envs`. Returns those to play; the others are recorded with no steps."""
        return envs if self._inner is None else self._inner.starts(envs, values)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        """A step from `obs` counts in `envs`."""
        if self._inner is not None:
            self._inner.stepped(obs, step, envs)


def run_episodes(
    port: Port,
    act: Callable[[Obs], th.Tensor],
    value: Callable[[Obs], th.Tensor] | None,
    n_episodes: int,
    max_steps: int | None = None,
    new_round: Callable[[int], Obs] | None = None,
    watcher: Watcher | None = None,
    early_end: str | None = "safe",
) -> np.ndarray:
    """Play exactly `n_episodes`, and return their `EPISODE` records.

    Each env plays a share that is fixed in advance. Taking the first episodes to finish would favour short ones, and
    the short ones are the crashes. Without `value`, the start values are NaN.

    `new_round`, if given, resets all envs and is told how many episodes have been played. Every episode then starts
    from it, since an env's own resets depend on how the earlier episodes went.

    `early_end` is as in `evaluate`. A tool that judges such episodes itself leaves it out.
    """
    require_meaning(early_end)
    n_envs, horizon = port.n_envs, min(max_steps or ENDLESS, declared_time_limit(port.env) or ENDLESS)
    owed = n_episodes // n_envs + (np.arange(n_envs) < n_episodes % n_envs)
    tally, records = Tally(n_envs, port.mode), []
    playing, watcher = np.zeros(n_envs, bool), watcher or Watcher()
    watcher.follow(playing)

    def settle(envs: np.ndarray) -> None:
        if envs.any():
            records.append(tally.verdicts(envs))
            records[-1]["env"] = np.flatnonzero(envs)
            _judge_early_ends(records[-1], early_end, horizon)
            owed[envs] -= 1
            playing[envs] = False

    while owed.any():
        # One env cannot be reset alone. If its episode is settled but runs on, it waits until all of them are.
        if not playing.any():
            obs = port.reset() if new_round is None else new_round(n_episodes - int(owed.sum()))
            starting = owed > 0
        if starting.any():
            tally.restart(starting)
            tally.running["start_value"][starting] = np.nan if value is None else value(obs).cpu().numpy()[starting]
            playing |= starting
            settle(starting & ~watcher.starts(starting, tally.running["start_value"]))
            if not playing.any():
                continue
        step = port.step(act(obs))
        tally.add(step)
        tally.running["timed_out"] = step.timeouts & ~tally.failed
        has_won = tally.running["arrived"] & port.mode.ends_with_arrival
        tally.running["ended_early"] = ends_early(step, port.mode) & ~has_won
        watcher.stepped(obs, step, playing)
        out_of_time = playing & ~step.dones & (tally.running["length"] >= (max_steps or ENDLESS))
        if max_steps is None and out_of_time.any():
            raise ContractError(f"An episode has run {ENDLESS} steps. Give the env a time limit, or pass max_ep_steps.")
        settle(playing & (step.dones | tally.failed | out_of_time | has_won & watcher.stops_on_arrival))
        obs, starting = step.obs, step.dones & (owed > 0) & (new_round is None and not watcher.in_rounds)
        playing |= starting
    return np.concatenate(records)
