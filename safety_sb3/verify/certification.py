"""Find the lowest threshold of a learned value that rollouts prove."""

import warnings
from typing import Any

import numpy as np

from safety_sb3 import backups
from safety_sb3.controller import as_controller
from safety_sb3.errors import CertificationError, ContractError, require_counts
from safety_sb3.modes import Mode
from safety_sb3.registry import get_mode
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import ValueFilter
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.episodes import Watcher, run_episodes
from safety_sb3.stepping.ports import open_port
from safety_sb3.verify import provenance
from safety_sb3.verify.binomial import trials_needed
from safety_sb3.verify.contests import Contest, Driver, contest
from safety_sb3.verify.thresholds import RISK_SHARES, Goal, lowest_for_closed_loop, lowest_for_fixed_play

_LONGEST_HIDDEN_LIMIT = 5000


def certify(
    model: Any,
    env: AnyEnv,
    epsilon: float = 0.01,
    confidence: float = 0.999,
    seed: int | None = None,
    *,
    horizon: int | None = None,
    nominal: Any = None,
    latch: bool = False,
    adversary: Any = "auto",
    n_episodes: int | None = None,
    starts: str | None = None,
) -> Certificate:
    """Find a threshold for which, with `confidence`, at most `epsilon` of the starts valued at or above it fail.

    Without `nominal`, the model's own deterministic controller drives, and to fail is not to win: in reach-avoid,
    that includes not arriving within the horizon. With `nominal`, that controller drives behind a `ValueFilter` at
    the threshold, and to fail is to reach `g < 0`. Only the second says anything about a filter.

    Args:
        model: A learner or a `Controller` in a margin mode, or without `nominal` a `TwoStageController`.
        env: An env of any kind, or its id. Its resets must be independent draws of the starts that matter to you.
        epsilon: The highest share of the certified starts that may fail.
        confidence: The probability that the result is not a wrong certificate. It holds for one call, and not for
            the best of several.
        seed: Makes the result repeatable.
        horizon: The steps within which failures count; by default the env's time limit, which it may not exceed.
        nominal: The controller to be deployed: a model, `"random"`, or a function from a batch of NumPy observations
            to a batch of controls, in the env's units. It must keep no memory between steps.
        latch: Whether the filter in front of `nominal` latches.
        adversary: On a game, who plays the disturbance, as in `evaluate` but for `"worst"`. The certificate holds
            against this one only; `best_response_attack` trains a strong one.
        n_episodes: The starts drawn for a proof. More prove a lower threshold. By default eight times what would do if
            all were certified and none failed, and at least 1,000. Choosing the threshold draws others.
        starts: Your own description of the start distribution, which is recorded beside the env's.

    Raises:
        CertificationError: If no threshold can be proved. It says what would suffice.
    """
    controller = as_controller(model, "certify", claims=True)
    require_counts(horizon=horizon, n_episodes=n_episodes)
    if latch and nominal is None:
        raise ContractError("latch=True concerns the filter in front of a controller. Pass that as nominal=.")
    goal = _goal(epsilon, confidence, n_episodes, is_closed_loop=nominal is not None)
    # Not the seed itself, which training may have drawn its first starts with.
    stream = None if seed is None else derived_seed(seed, 1)
    with contest("certify", model, env, goal.n, stream) as match:
        driver = None if nominal is None else Driver(nominal, ValueFilter(model, latch=latch), match.env)
        described, trials = provenance.describe_env(match.env), _Trials(match, adversary, driver, horizon)
        if nominal is None:
            proof = lowest_for_fixed_play(trials.play, goal)
        else:
            proof = lowest_for_closed_loop(trials.play, goal, match.env.num_envs)
    if ended_early := trials.n_ended_early(proof.threshold):
        warnings.warn(
            f"The env ended {ended_early:,} of {proof.n_certified:,} certified episodes before step "
            f"{trials.horizon}, with no failure and no time limit, so they count as safe. If those were failures, make "
            "the reward a margin that is negative there. If they were time limits, report them as truncated.",
            stacklevel=2,
        )
    if isinstance(adversary, str) and adversary == "auto":
        adversary = "learned" if controller.disturbance_space and match.has_disturbance else "none"
    return Certificate(
        **proof._asdict(),
        coverage=proof.n_certified / goal.n,
        epsilon=float(epsilon),
        confidence=float(confidence),
        horizon=trials.horizon,
        failure="g < 0" if nominal is not None else _failure_in(controller.mode),
        nominal=None if nominal is None else provenance.describe_player(nominal),
        latch=bool(latch),
        adversary=provenance.describe_player(adversary),
        starts=described if starts is None else f"{starts} ({described})",
        n_episodes=goal.n,
        n_ended_early=ended_early,
        n_selection=trials.n_drawn - goal.n,
        seed=None if seed is None else int(seed),
        learner=type(model).__name__,
        weights_sha256=controller.fingerprint(),
    )


def _failure_in(mode: Mode) -> str:
    if mode.arrived is None:
        return "g < 0"
    if mode._ends_with_arrival:
        return "g < 0 before the target is reached, or not reaching it"
    return "g < 0, or " + (
        "being outside the target in the horizon's second half" if mode._must_stay else "not arriving"
    )


def _goal(epsilon: float, confidence: float, n_episodes: int | None, is_closed_loop: bool) -> Goal:
    if not (0 < epsilon < 1 and 0 < confidence < 1):
        raise ContractError(f"Pass shares between 0 and 1 as epsilon and confidence, not {epsilon} and {confidence}.")
    fewest = trials_needed(epsilon, (1 - confidence) * (RISK_SHARES[0] if is_closed_loop else 1))
    if n_episodes is not None and n_episodes < fewest:
        raise CertificationError(
            f"n_episodes={n_episodes} is too small a sample. epsilon={epsilon:g} at confidence={confidence:g} needs "
            f"{fewest:,} certified starts even if none fails. Pass more; n_episodes={8 * fewest:_} usually suffices."
        )
    return Goal(float(epsilon), 1 - confidence, int(n_episodes or max(8 * fewest, 1000)))


class _Trials(Watcher):
    """Plays the episodes that the searches ask for."""

    stops_on_arrival = True

    def __init__(self, match: Contest, adversary: Any, driver: Driver | None, horizon: int | None) -> None:
        self._match, self._driver, self._threshold, self.n_drawn, env = match, driver, -np.inf, 0, match.env
        (self._act,) = match.against(adversary, None if driver is None else driver.act, only_one=True)
        self._port = open_port(env, match.controller.mode if driver is None else get_mode(backups.AVOID))
        self.horizon = int(horizon or provenance.declared_time_limit(env) or self._observed_time_limit(env, adversary))

    def _observed_time_limit(self, env: BatchedEnv, adversary: Any) -> int:
        """For an env that cuts its episodes without saying when."""
        (act,) = self._match.against(adversary)
        port, steps = open_port(env, get_mode(backups.AVOID)), 0
        while steps < 4 * _LONGEST_HIDDEN_LIMIT:
            episodes = run_episodes(port, act, None, env.num_envs, _LONGEST_HIDDEN_LIMIT)
            if episodes["timed_out"].any():
                return int(episodes["length"][episodes["timed_out"]].min())
            longest = int(episodes["length"].max())
            steps += 4 * longest if longest == _LONGEST_HIDDEN_LIMIT else max(longest, 500)
        raise ContractError("The env shows no time limit, and a certificate needs one. Pass horizon=, in steps.")

    def starts(self, envs: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self._driver is not None:
            self._driver.starts(envs, values)
        return envs & (values >= self._threshold)

    def n_ended_early(self, threshold: float) -> int:
        """Of the latest episodes at or above the threshold, those that won only because the env ended them."""
        episodes = self._latest[self._latest["start_value"] >= threshold]
        return int((episodes["won"] & self._is_open(episodes) & (episodes["length"] < self.horizon)).sum())

    def _is_open(self, episodes: np.ndarray) -> np.ndarray:
        """Which could still have been lost, had they gone on."""
        return ~(episodes["arrived"] & self._port.mode._ends_with_arrival)

    def play(self, n: int, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """A `thresholds.Play`."""
        self._threshold, self.n_drawn = threshold, self.n_drawn + n
        if self._driver is not None and self._driver.shield is not None:
            self._driver.shield.threshold = threshold
        self._latest = episodes = run_episodes(self._port, self._act, self._match.value, n, self.horizon, watcher=self)
        cut = episodes["length"][episodes["timed_out"] & self._is_open(episodes)]
        if len(cut) and cut.min() < self.horizon:
            raise ContractError(
                f"The env cut an episode after {cut.min()} steps, so it cannot show what happens within "
                f"{self.horizon}. Pass horizon={cut.min()}, or give the env a longer time limit."
            )
        return episodes["start_value"], (episodes["length"] > 0) & ~episodes["won"]
