"""The episodes behind a certificate, in rounds: all envs are seeded and reset, and each plays one episode.

A round depends on its seed alone, so any process can play it. No episode starts from an env's automatic reset, which
in some simulators only returns to the first state.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3 import backups
from safety_sb3._observations import Obs, flat, parts, take_rows
from safety_sb3.errors import ContractError
from safety_sb3.questions import controls
from safety_sb3.registry import get_mode
from safety_sb3.shield.filter import SafetyFilter
from safety_sb3.stepping.arena import reseed
from safety_sb3.stepping.batching import attribute, declared_time_limit
from safety_sb3.stepping.episodes import Watcher, failed_late, refuse_early_end, run_episodes
from safety_sb3.stepping.game import Act
from safety_sb3.stepping.memory import newest
from safety_sb3.stepping.ports import BROKEN, Step
from safety_sb3.verify import independence
from safety_sb3.verify.adversaries import contenders, finalists
from safety_sb3.verify.contests import Contest, contest
from safety_sb3.verify.drivers import Driver

_LONGEST_HIDDEN_LIMIT = 5000
_SEEDS = 2**31
_TRIAL_EPISODES = 256
_MOST_WASTED = 200_000
"""The episodes that may be played in vain, where all copies of the env play the same ones."""


class Outcome(NamedTuple):
    """What a round yields."""

    values: np.ndarray
    flags: np.ndarray
    """For each start: whether it failed, failed late, was saved only by an early end, and was lost by the simulator."""
    steps: np.ndarray
    """The driver's steps in all, those that the filter changed, and those whose proposal was not finite."""
    totals: np.ndarray
    """The sum of each episode's margins; NaN if it was not played, or was lost."""


@dataclass(frozen=True)
class Setup:
    """All that a process needs to play rounds."""

    model: Any
    env: Any
    shield: SafetyFilter | None
    nominal: Any
    adversaries: tuple[Any, ...]
    """Each start is played against all of them, and fails if it fails against any."""
    horizon: int | None
    n_episodes: int
    seed: int
    early_end: str | None = None
    fixed_threshold: float | None = None
    """If the filter keeps to this one, a round's threshold only chooses the starts."""
    is_frugal: bool = False
    """Whether steps are scarce. The filter must then keep to its threshold."""
    is_capped: bool = False
    """Whether a budget leaves no steps for more rounds than the episodes need."""

    @contextmanager
    def opened(self) -> Iterator["Rounds"]:
        """Its rounds, on the env, which is given back as it was."""
        with contest("certify", self.model, self.env, self.n_episodes, self.seed) as match:
            yield Rounds(self, match)


class Rounds(Watcher):
    """Plays any round of a setup."""

    stops_on_arrival = True

    def __init__(self, setup: Setup, match: Contest) -> None:
        self.match, self._setup, self._threshold, env = match, setup, -math.inf, match.env
        self._driver = None if setup.shield is None else Driver(setup.nominal, setup.shield, env, setup.is_frugal)
        super().__init__(self._driver)
        self.seen_starts: list[Obs] = []
        self._first_steps: list[list[np.ndarray]] = []
        self.face(setup.adversaries)
        self._port = match.open_port(match.controller.mode if self._driver is None else get_mode(backups.AVOID))
        self.horizon = int(setup.horizon or declared_time_limit(env) or self._observed_time_limit())

    def face(self, adversaries: Sequence[Any]) -> None:
        """Play against these from now on."""
        control = self._control if self._driver is None else self._driver.act
        self._acts = [self.match.against(one, control, only_one=True)[0] for one in adversaries]

    def strongest(self, index: int, threshold: float | None) -> tuple[dict[str, Any], int, int]:
        """Try adversaries on rounds from `index` on. Returns those to face, how many were tried, and the rounds."""
        model, n_envs = self.match.controller, self._port.n_envs
        self._seed(index)
        named = contenders(model, self._port, get_action_dim(model.action_space))
        indices = range(index + 1, index + 1 + -(-(32 if self._setup.is_frugal else _TRIAL_EPISODES) // n_envs))
        if threshold is None:
            self._seed(index)
            starts = np.concatenate([self.match.value(self._port.reset()).cpu().numpy() for _ in indices])  # type: ignore[misc]
            # About where a search will end: low enough to fail often, among the starts that the model calls safe.
            threshold = float(np.quantile(starts[starts >= 0], 0.1)) if (starts >= 0).any() else -math.inf
        self.face([*named.values()])
        table = np.array(
            [np.concatenate([self._episodes(act, i, n_envs, threshold) for i in indices]) for act in self._acts]
        )
        # An env that ignores its seed cannot show one start to several.
        is_repeatable = np.allclose(table["start_value"], table["start_value"][0], equal_nan=True)
        played = table["length"] > 0
        chosen = finalists(played & ~table["won"], np.where(played, table["lowest"], 0))[: None if is_repeatable else 1]
        faced = dict([*named.items()][i] for i in chosen)
        self.face([*faced.values()])
        return faced, len(named), len(indices) + 1

    def _observed_time_limit(self) -> int:
        """For an env that cuts its episodes without saying when."""
        (act,) = self.match.against(self._setup.adversaries[0])
        port, steps = self.match.open_port(get_mode(backups.AVOID)), 0
        while steps < 4 * _LONGEST_HIDDEN_LIMIT:
            episodes = run_episodes(port, act, None, port.n_envs, _LONGEST_HIDDEN_LIMIT)
            if episodes["timed_out"].any():
                return int(episodes["length"][episodes["timed_out"]].min())
            longest = int(episodes["length"].max())
            steps += 4 * longest if longest == _LONGEST_HIDDEN_LIMIT else max(longest, 500)
        raise ContractError("The env shows no time limit, and a certificate needs one. Pass horizon=, in steps.")

    def _control(self, obs: Obs) -> th.Tensor:
        """The model's own, computed only where an episode is being played."""
        model, rows, obs = self.match.controller, np.flatnonzero(self.playing), self.match.seen(obs)
        if model.needs_env or len(rows) == len(self.playing):
            return controls(model, obs)
        # The other envs get the first action.
        places = np.zeros(len(self.playing), int)
        places[rows] = np.arange(len(rows))
        return take_rows(controls(model, take_rows(obs, rows)), places)

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        return super().starts(envs, values) & (values >= self._threshold)

    def stepped(self, obs: Obs, step: Step, envs: np.ndarray) -> None:
        super().stepped(obs, step, envs)
        self._ended |= envs & step.dones & ~step.timeouts

    def _seed(self, index: int) -> None:
        # A batch gives its copies consecutive seeds, so the rounds' lie that far apart.
        seed = (self._setup.seed + index * self._port.n_envs) % _SEEDS
        # With the env's own seed, a random driver would draw the very numbers that made its start.
        reseed(self.match.env, seed, globally=seed + _SEEDS)

    def _driven(self) -> np.ndarray:
        driver = self._driver
        return np.array([0] * 3 if driver is None else [driver.n_steps, driver.n_interventions, driver.n_not_finite])

    def _episodes(self, act: Act, index: int, n: int, threshold: float) -> np.ndarray:
        self._threshold, self._ended = threshold, np.zeros(self._port.n_envs, bool)
        if self._driver is not None and self._driver.shield is not None:
            fixed = self._setup.fixed_threshold
            self._driver.shield.threshold = threshold if fixed is None else fixed
        self._seed(index)
        episodes = run_episodes(self._port, act, self.match.value, n, self.horizon, watcher=self)
        episodes = episodes[np.argsort(episodes["env"])]
        if self._setup.early_end == "failure":
            # Also on the horizon's last step.
            episodes["won"] &= ~self._ended[:n] | episodes["arrived"] & self._port.mode.ends_with_arrival
        return episodes

    def play(self, index: int, n: int, threshold: float) -> Outcome:
        """Draw the first `n` starts of a round, and play those that are valued at or above the threshold."""
        before, early_end = self._driven(), self._setup.early_end
        episodes = np.array([self._episodes(act, index, n, threshold) for act in self._acts])
        # These could still have been lost, had they gone on.
        is_open = ~(episodes["arrived"] & self._port.mode.ends_with_arrival)
        cut = episodes["length"][episodes["timed_out"] & is_open]
        if len(cut) and cut.min() < self.horizon:
            raise ContractError(
                f"The env cut an episode after {cut.min()} steps, so it cannot show what happens within "
                f"{self.horizon}. Pass horizon={cut.min()}, or give the env a longer time limit."
            )
        played = episodes["length"] > 0
        ended_early = played & episodes["won"] & is_open & (episodes["length"] < self.horizon)
        if early_end is None and ended_early.any():
            refuse_early_end(episodes["length"][ended_early][0])
        failed = played & ~episodes["won"]
        lost = episodes["lowest"] == BROKEN
        flags = [failed, failed_late(episodes, self.horizon) & ~lost, ended_early & (early_end == "safe"), lost]
        totals = np.where(played[0] & ~lost[0], episodes["total"][0], np.nan)
        return Outcome(episodes["start_value"][0].copy(), np.any(flags, 1).T, self._driven() - before, totals)

    def _marks(self, index: int) -> np.ndarray:
        """For each env, a number that tells its start, and one that tells where a step of the fallback took it."""
        (act,) = self.match.against(self._setup.adversaries[0])
        self._seed(index)
        obs = self._port.reset()
        self.seen_starts.append(newest(self.match.env.observation_space, obs))
        step = self._port.step(act(obs))
        self._first_steps.append(
            [_rows(obs), step.executed_action.cpu().numpy(), _rows(step.next_obs), step.g[:, None]]
        )
        return np.array([_mark(obs), _mark(step.next_obs) + step.g])

    def require_independence(self, is_shared: bool) -> tuple[int, int]:
        """Refuse an env whose first rounds repeat each other. Returns the rounds that took, and the copies to count."""
        if lasting := attribute(self._port.env, "lasting_draws"):
            raise ContractError(
                f"What this env draws through {lasting} lasts beyond an episode, so the episodes are not independent "
                "draws. Certify on an env that draws everything anew at each reset."
            )
        n_envs = n_counted = self._port.n_envs
        n_rounds = min(max(512 // n_envs, 4), 24)
        starts, steps = np.concatenate([self._marks(index) for index in range(n_rounds)], axis=1)
        rounds, envs = np.divmod(np.arange(len(starts)), n_envs)
        before, actions, *after = (np.concatenate(column) for column in zip(*self._first_steps, strict=True))
        causes = [independence.repeats(starts, envs, rounds, "starts")]
        causes += [independence.repeats(steps, envs, rounds, "random numbers")]
        causes += [independence.resemblance(starts, rounds, "starts")]
        noises: Any = independence.unexplained(np.hstack([before, actions]), np.hstack(after)) if n_envs > 1 else []
        causes += [independence.resemblance(noise, rounds, "random numbers") for noise in noises]
        if cause := next(filter(None, causes), None):
            if not independence.is_of_sharing(cause) or n_envs * self._setup.n_episodes > _MOST_WASTED:
                raise ContractError(cause)
            warnings.warn(f"{cause} Only the first copy is counted, which is slow.", stacklevel=3)
            n_counted = 1
        self.copies_differ = bool(n_counted > 1 and independence.resemblance(starts, envs, "starts"))
        if is_shared and not np.allclose(self._marks(0), [starts[:n_envs], steps[:n_envs]], rtol=1e-5):
            raise ContractError(
                "The env gives different episodes for the same seed, so the workers' copies of it might all draw the "
                "same episodes. Let its seed decide all its random numbers, or leave workers and address out."
            )
        return n_rounds, n_counted


def _rows(obs: Obs) -> np.ndarray:
    return th.cat([flat(part) for part in parts(obs).values()], 1).cpu().numpy()


def _mark(obs: Obs) -> np.ndarray:
    rows = _rows(obs).astype(float)
    return (rows * np.sin(np.arange(rows.shape[1]) + 1.0)).sum(1)
