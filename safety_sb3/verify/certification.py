"""Find the lowest threshold of a learned value that rollouts prove."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np
import torch as th
from tqdm.auto import tqdm

from safety_sb3._observations import map_parts
from safety_sb3._parameters import require_ranges
from safety_sb3._percent import exact_percent, percent
from safety_sb3.controller import as_controller, design_fingerprint, name_of, observed_space
from safety_sb3.errors import CertificationError, ContractError, require_counts, require_extra
from safety_sb3.modes import Mode
from safety_sb3.shield import provenance
from safety_sb3.shield.certificate import Certificate
from safety_sb3.shield.filter import SafetyFilter, ValueFilter
from safety_sb3.shield.vouching import witness_of
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import AnyEnv
from safety_sb3.stepping.episodes import require_meaning
from safety_sb3.tensor_env import TensorVecEnv
from safety_sb3.verify import independence
from safety_sb3.verify.binomial import trials_needed
from safety_sb3.verify.rounds import Outcome, Setup
from safety_sb3.verify.thresholds import (
    RISK_SHARES,
    Goal,
    Play,
    Proof,
    lowest_for_closed_loop,
    lowest_for_fixed_play,
    proof_at,
)

_FEWEST_ROUNDS, _MOST_COMPARED = 3, 200_000
_MOST_EPISODES = 250_000_000
"""With more, the seeds of the rounds would repeat."""


def certify(
    model: Any,
    env: AnyEnv | Callable[[], AnyEnv],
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
    early_end: str | None = None,
    workers: int | None = None,
    address: str | None = None,
    progress_bar: bool | None = None,
) -> Certificate:
    """Find a threshold for which, with `confidence`, at most `epsilon` of the starts valued at or above it fail.

    With a filter, `nominal` drives behind it, and an episode fails if `g < 0`. The filter is not changed. Build the one
    to deploy with `certificate=`.

    With a model and no `nominal`, the model's own controller drives. In reach-avoid, an episode then also fails if it
    does not arrive within the horizon. Such a certificate says nothing about a filter.

    Args:
        model: A filter of any kind. If it was given a threshold, that one alone is tested, on the starts from its
            `start_level` up. Or a learner, a `Controller` or a `TwoStageController`; with `nominal`, a model stands for
            its `ValueFilter`.
        env: An env of any kind, its id, or a function that builds it. Its resets must be independent draws of the
            starts that matter to you.
        epsilon: The highest share of the certified starts that may fail.
        confidence: The probability that the result is not a wrong certificate. It holds for one call, and not for
            the best of several.
        seed: Makes the result repeatable, with any number of workers.
        horizon: The steps within which failures count; by default the env's time limit, which it may not exceed.
        nominal: The controller to be deployed: a model, or a function from a batch of NumPy observations to a batch of
            controls, in the env's units. One with memory needs a method `reset(indices)`, which is called with the rows
            whose episodes begin. Also `"random"`, or `"hostile"`, which tries to crash.
        latch: Whether the `ValueFilter` that a model stands for latches.
        adversary: On a game, who plays the disturbance, as in `evaluate` but for `"worst"`. By default several are
            tried: the model's own, random gusts, constant pushes, and one that descends the value. Each start must then
            hold against the strongest, of which there are up to three. `best_response_attack` trains another.
        n_episodes: The starts drawn for a proof, up to 250 million. More prove a lower threshold. If none failed, about
            `7 / epsilon` would do at the default confidence. The default is eight times that, and at least 1,000. Past
            two million, the factor falls to two. Further starts are drawn to choose the threshold.
        starts: Your own description of the start distribution, which is recorded beside the env's.
        early_end: What it means when the env ends an episode with `g >= 0` before its time limit: `"safe"`, as for a
            landing, or `"failure"`. If that happens and this is not given, it refuses.
        workers: Play on this many Ray workers, each with a copy of the env. It needs the `tune` extra.
        address: A running Ray cluster to play on. By default `workers` starts a local one.
        progress_bar: Whether to show progress; by default only on a terminal.

    Raises:
        CertificationError: If no threshold can be proved. It says what would suffice.
    """
    require_counts(horizon=horizon, n_episodes=n_episodes, workers=workers)
    require_meaning(early_end)
    shield = _filter_of(model, nominal, latch)
    fixed, level = (model.threshold, model.start_level) if isinstance(model, SafetyFilter) else (None, None)
    controller = as_controller(model if shield is None else shield.controller, "certify", claims=True)
    goal = _goal(epsilon, confidence, n_episodes, is_closed_loop=shield is not None and level is None)

    def search(play: Play, n_envs: int) -> Proof:
        if shield is None:
            return lowest_for_fixed_play(play, goal)
        return lowest_for_closed_loop(play, goal, n_envs) if level is None else proof_at(level, play, goal)

    # Not the seed itself, which training may have drawn its first starts with.
    stream = derived_seed(np.random.randint(2**31) if seed is None else seed, 1)
    setup = Setup(controller, env, shield, nominal, (adversary,), horizon, goal.n, stream, early_end, fixed)
    certificate = prove(setup, search, level, epsilon, confidence, workers, address, progress_bar)
    described = certificate.starts if starts is None else f"{starts} ({certificate.starts})"
    return replace(certificate, seed=None if seed is None else int(seed), starts=described)


def prove(
    setup: Setup,
    search: Callable[[Play, int], Proof],
    level: float | None,
    epsilon: float,
    confidence: float,
    workers: int | None = None,
    address: str | None = None,
    progress_bar: bool | None = False,
) -> Certificate:
    """The certificate for what a search proves, given how to play and the size of a round. It may know its `level`."""
    controller, shield, fixed = setup.model, setup.shield, setup.fixed_threshold
    # Described before they play, since a controller's memory is no part of what it is.
    players = [provenance.describe_player(player) for player in (setup.nominal, *setup.adversaries)]
    with ExitStack() as stack:
        rounds, is_shared = stack.enter_context(setup.opened()), workers is not None or address is not None
        require_ranges(observed_space(controller), rounds.match.env.observation_space, whole=True)
        batch, (first, n_envs) = rounds.match.env, rounds.require_independence(is_shared)
        described, identity = provenance.describe_env(batch), provenance.identify_env(batch)
        described += "; each of its copies keeps to starts of its own" * rounds.copies_differ
        if players[1] == "auto":
            players[1] = "none"
            if rounds.match.is_game:
                faced, n_tried, n_rounds = rounds.strongest(first, level)
                setup, first = replace(setup, adversaries=(*faced.values(),)), first + n_rounds
                players[1] = f"{' and '.join(faced)}: the strongest of {n_tried} that were tried"
        if not setup.is_capped:
            # One round alone could not show what its episodes share.
            n_envs = min(n_envs, -(-setup.n_episodes // _FEWEST_ROUNDS))
        play: Any = lambda jobs: starmap(rounds.play, jobs)  # noqa: E731
        if is_shared:
            require_extra("Playing on workers", "tune", "ray")
            from safety_sb3.verify.workers import on_ray

            devices = [rounds.match.controller.device, *([batch.device] if isinstance(batch, TensorVecEnv) else [])]
            play = stack.enter_context(on_ray(replace(setup, horizon=rounds.horizon), workers, address, devices))
        hidden = None if progress_bar is None else not progress_bar
        bar = stack.enter_context(tqdm(disable=hidden, leave=False, unit=" starts", unit_scale=True))
        trials = _Trials(play, first, n_envs, bar)
        try:
            proof = search(trials.play, n_envs)
        except CertificationError:
            # If the copies share their luck, that is the cause, and more training would not help.
            trials.require_own_luck()
            raise
        trials.require_own_luck()
    n_late, n_ended_early, _ = proof.others
    threshold = proof.threshold if fixed is None else fixed
    if shield is not None:
        shield.threshold = threshold
    return Certificate(
        threshold,
        proof.failure_bound,
        start_level=proof.threshold,
        coverage=proof.n_certified / trials.n_last,
        epsilon=float(epsilon),
        confidence=float(confidence),
        horizon=rounds.horizon,
        failure=_failure_in(controller.mode) if shield is None else "g < 0",
        nominal=None if shield is None else players[0],
        latch=bool(shield and shield.latch),
        adversary=players[1],
        starts=described,
        n_episodes=trials.n_last,
        n_certified=proof.n_certified,
        n_failures=proof.n_failures,
        n_ended_early=n_ended_early,
        n_selection=trials.n_drawn - trials.n_last,
        seed=None,
        learner=name_of(controller),
        weights_sha256=controller.fingerprint(),
        filter=None if shield is None else shield.kind,
        settings={} if shield is None else shield.settings(),
        design_sha256=design_fingerprint(controller),
        env=identity,
        driver_share=None if shield is None else trials.driver_share(),
        n_late_failures=n_late,
        early_end=setup.early_end,
        witness=None
        if shield is None
        else witness_of(shield, map_parts(lambda *rows: th.cat(rows), *rounds.seen_starts)),
    )


def _filter_of(model: Any, nominal: Any, latch: bool) -> SafetyFilter | None:
    """A copy of the filter that is to be certified, if one is."""
    if not isinstance(model, SafetyFilter):
        if latch and nominal is None:
            raise ContractError("latch=True is for a filter, which needs a driver. Pass one as nominal=.")
        as_controller(model, "certify", claims=True)
        return None if nominal is None else ValueFilter(model, latch=latch).on_trial()
    if nominal is None:
        raise ContractError(
            "A filter is certified for the controller that drives behind it. Pass that as nominal=, or "
            "nominal='hostile' for one that tries to crash."
        )
    if latch and not model.latch:
        raise ContractError("latch=True is a setting of the filter. Build the filter with it, and leave it out here.")
    (shield := model.on_trial()).reset_counts()
    return shield


def _failure_in(mode: Mode) -> str:
    if mode.arrived is None:
        return "g < 0"
    if mode.ends_with_arrival:
        return "g < 0 before the target is reached, or not reaching it"
    return "g < 0, or " + (
        "being outside the target in the horizon's second half" if mode.must_stay else "not arriving"
    )


def _goal(epsilon: float, confidence: float, n_episodes: int | None, is_closed_loop: bool) -> Goal:
    if not (0 < epsilon < 1 and 0 < confidence < 1):
        raise ContractError(f"epsilon={epsilon} and confidence={confidence} must both lie between 0 and 1.")
    fewest = trials_needed(epsilon, (1 - confidence) * (RISK_SHARES[0] if is_closed_loop else 1))
    usual = max(min(8 * fewest, 2_000_000), 2 * fewest, 1000)
    if n_episodes is not None and n_episodes < fewest:
        raise CertificationError(
            f"n_episodes={n_episodes} is too small a sample. epsilon={epsilon:g} at {exact_percent(confidence)} "
            f"confidence needs {fewest:,} certified starts even if none fails. Pass more; n_episodes={usual:_} usually "
            "suffices."
        )
    if (n := int(n_episodes or usual)) > _MOST_EPISODES:
        raise ContractError(
            f"A proof of {n:,} episodes is past the limit of {_MOST_EPISODES:,}. Pass a larger epsilon, or a "
            "smaller n_episodes."
        )
    return Goal(float(epsilon), 1 - confidence, n)


class _Trials:
    """Cuts the samples that the searches ask for into rounds, and shows their progress."""

    def __init__(self, play: Callable[[Iterable[Any]], Iterator[Outcome]], first: int, n_envs: int, bar: tqdm) -> None:
        self._play, self._next, self._n_envs, self._bar = play, first, n_envs, bar
        self._totals: list[np.ndarray] = []
        self.n_drawn, self.n_last, self._steps = 0, 0, np.zeros(3, int)

    def play(self, n: int, threshold: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A `thresholds.Play`."""
        offsets, first = range(0, n, self._n_envs), self._next
        self._next, self.n_last, self._steps = first + len(offsets), 0, np.zeros(3, int)
        self._bar.set_description(f"Threshold {threshold:.3g}" if np.isfinite(threshold) else "Playing", refresh=False)
        self._bar.reset(n)
        self.require_own_luck()
        for outcome in self._play((i, min(self._n_envs, n - done), threshold) for i, done in enumerate(offsets, first)):
            self._steps += outcome.steps
            self.n_drawn, self.n_last = self.n_drawn + len(outcome.values), self.n_last + len(outcome.values)
            if self._steps[2] == self._steps[0] > 0:
                raise ContractError(
                    "Every action of nominal was NaN or infinite, so only the fallback drove, and a certificate would "
                    "say nothing of that controller. Mend it, or leave nominal out to certify the fallback."
                )
            self._bar.update(len(outcome.values))
            self._totals += [outcome.totals] * (len(self._totals) * self._n_envs < _MOST_COMPARED)
            yield outcome.values, outcome.flags

    def require_own_luck(self) -> None:
        """Refuse the last sample if its episodes went alike within each round."""
        totals, self._totals = self._totals, []
        if not totals:
            return
        # The last round may have fewer copies, and copies may differ.
        totals = [row for row in totals if len(row) > 0.9 * len(totals[0])]
        table = np.array([row[: len(totals[-1])] for row in totals])
        rounds = np.nonzero(is_played := ~np.isnan(table))[0]
        if self._n_envs > 1 and (cause := independence.resemblance(table[is_played], rounds, "luck")):
            raise ContractError(cause)

    def driver_share(self) -> float:
        """Of the steps of the last sample, the share that the filter left unchanged."""
        steps, changed, not_finite = self._steps.tolist()
        if not_finite:
            warnings.warn(
                f"On {percent(not_finite / steps)} of the steps, nominal's action was NaN or infinite, and the "
                "fallback drove. If you mend that, certify anew.",
                stacklevel=3,
            )
        elif changed == steps:
            warnings.warn(
                "The filter changed every action of nominal. Check that they lie in the action space.", stacklevel=3
            )
        return 1 - changed / steps
