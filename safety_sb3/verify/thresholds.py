"""The searches for a threshold. Each chooses on one sample and proves on another, and is valid as a whole."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safety_sb3.errors import CertificationError, LostEpisodesError
from safety_sb3.verify.binomial import trials_needed, upper_bound

Batch = tuple[np.ndarray, np.ndarray]
"""The values of some starts, and a row of flags for each, of which the first is for failure."""
Play = Callable[[int, float], Iterable[Batch]]
"""`play(n, threshold)` draws `n` new starts, and plays those at or above the threshold."""

_MOST_SELECTED = 250_000
"""Only a sample that chooses is ever held whole, so this bounds the memory."""

_HOPED, _HOPELESS = 0.2, -4.0
"""A test in sequence gives up once the episodes make `epsilon` some fifty times as likely as a fifth of it."""

RISK_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)
"""What each proof of a closed loop may spend. They add up to 1, so the proofs hold together however they are chosen."""


class Proof(NamedTuple):
    """A threshold, the bound that holds for it, and the counts behind that."""

    threshold: float
    failure_bound: float
    n_certified: int
    n_failures: int
    others: list[int]
    """The counts of the flags after the first."""


@dataclass(frozen=True)
class Goal:
    """At most `epsilon` may fail, a wrong proof has at most the probability `risk`, and a proof draws `n` starts."""

    epsilon: float
    risk: float
    n: int

    @property
    def n_selection(self) -> int:
        """The size of a sample that only chooses."""
        return min(max(self.n // 4, min(self.n, 100)), _MOST_SELECTED)

    def shortfall(self, thresholds: np.ndarray, counts: np.ndarray, failures: np.ndarray, drawn: int) -> Exception:
        """The error for samples of `drawn` starts that proved nothing, told by the threshold that came nearest."""
        risk = self.risk * RISK_SHARES[0]
        i = int(np.argmin(bounds := upper_bound(failures, counts, risk)))
        seen, m, k = f"Nothing can be certified at epsilon={self.epsilon:g}.", int(counts[i]), int(failures[i])
        seen += f" The best threshold was {thresholds[i]:.4g}, where {k:,} of {m:,} starts failed."
        if m and k / m < self.epsilon:
            enough = max(2 * self.n, math.ceil(2 * trials_needed(self.epsilon, risk, k / m) * drawn / m))
            return CertificationError(f"{seen} The sample is too small: about n_episodes={enough:_} would suffice.")
        looser = (
            f", or ask for about epsilon={min(1.2 * bounds[i], (1 + bounds[i]) / 2):.2g}" if bounds[i] < 0.9 else ""
        )
        return CertificationError(f"{seen} More episodes would not help. Train the model further{looser}.")


def _levels(values: np.ndarray) -> np.ndarray:
    """Ascending thresholds: just under the lowest value, and halfway between neighbours, clear of their rounding."""
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    if not len(distinct):
        raise CertificationError(
            "The model's value is not finite at any start: it has made no update, has diverged, or was trained far "
            "from these starts. Train it on this env."
        )
    lowest = distinct[0] - 1e-5 * (np.abs(distinct).max() or 1)
    return np.concatenate([[lowest], (distinct[1:] + distinct[:-1]) / 2]).astype(np.float32)


def _counts(levels: np.ndarray, batches: Iterable[Batch]) -> np.ndarray:
    """A row of how many starts lie at or above each level, and a row for each flag of how many of those have it."""
    table = None
    for values, flags in batches:
        table = np.zeros((1 + flags.shape[1], len(levels) + 1), np.int64) if table is None else table
        bins = np.where(np.isnan(values), 0, np.searchsorted(levels, values, "right"))
        for row, chosen in zip(table, (bins, *(bins[flag] for flag in flags.T)), strict=True):
            np.add.at(row, chosen, 1)
    return np.asarray(table)[:, :0:-1].cumsum(1)[:, ::-1]


def _whole(batches: Iterable[Batch]) -> Batch:
    values, flags = map(np.concatenate, zip(*batches, strict=True))
    return values, flags


def _attempt(threshold: float, play: Play, n: int, risk: float) -> Proof:
    count, failures, *others = _counts(np.array([threshold], np.float32), play(n, threshold))[:, 0].tolist()
    return Proof(threshold, float(upper_bound(failures, count, risk)), count, failures, others)


def _first_that_holds(attempts: Iterable[Proof], goal: Goal) -> Proof:
    refuted = []
    for proof in attempts:
        if proof.failure_bound <= goal.epsilon:
            return proof
        refuted.append((proof.threshold, proof.n_certified, proof.n_failures))
    thresholds, counts, lost = np.array(refuted).T
    raise goal.shortfall(thresholds, counts, lost, goal.n)


def proof_at(threshold: float, play: Play, goal: Goal) -> Proof:
    """For a threshold that was chosen beforehand, so that one proof may spend all the risk."""
    return _first_that_holds([_attempt(threshold, play, goal.n, goal.risk)], goal)


def episodes_if_none_fails(epsilon: float, risk: float) -> int:
    """What `proof_in_sequence` takes at the least."""
    return math.ceil(math.log(risk) / math.log((1 - epsilon) / (1 - _HOPED * epsilon)))


def proof_in_sequence(threshold: float, play: Play, goal: Goal) -> Proof:
    """`proof_at`, but it stops as soon as the starts so far decide, and after `goal.n` at the latest.

    This is Wald's test of the rate `epsilon` against a fifth of it. If the rate is `epsilon` or more, the ratio of
    their likelihoods is a supermartingale, and by Ville's inequality ever reaches `1 / risk` with at most that chance.
    """
    on_success, total = math.log((1 - _HOPED * goal.epsilon) / (1 - goal.epsilon)), 0
    for batch in play(goal.n, threshold):
        total += _counts(np.array([threshold], np.float32), [batch])[:, 0]
        count, failures, *others = np.ravel(total).tolist()
        evidence = (count - failures) * on_success + failures * math.log(_HOPED)
        if evidence >= -math.log(goal.risk):
            return Proof(threshold, goal.epsilon, count, failures, others)
        if evidence < _HOPELESS:
            break
    seen = f"{failures:,} of {count:,} fresh episodes failed, where {goal.epsilon:g} was allowed."
    if 2 * (n_lost := sum(others[2:])) > failures:
        raise LostEpisodesError(f"{seen} Of those, the simulator lost {n_lost:,}. {LostEpisodesError.REMEDY}")
    raise CertificationError(seen)


def lowest_for_fixed_play(play: Play, goal: Goal) -> Proof:
    """For episodes that do not depend on the threshold, so that one sample tests every level.

    Levels are tested downwards, in an order that is fixed before the sample is seen, until one fails. A wrong result
    needs the first bad level in that order to pass, so all tests together spend the risk of one.
    """
    sample = _whole(play(goal.n_selection, -math.inf))
    levels = _levels(sample[0])
    counts, failures = _counts(levels, [sample])[:2] * goal.n / goal.n_selection
    forecasts = upper_bound(failures, counts, goal.risk)
    hopeful = np.flatnonzero(forecasts <= goal.epsilon)
    # The first test must pass, so it keeps clear both of the edge of the set and of levels with few starts.
    first = hopeful[len(hopeful) // 2] if len(hopeful) else np.argmin(forecasts)
    counts, failures, *others = _counts(levels, play(goal.n, -math.inf))
    bounds = upper_bound(failures, counts, goal.risk)
    refuted = np.flatnonzero(bounds[: first + 1] > goal.epsilon)
    i = refuted[-1] + 1 if len(refuted) else 0
    if i > first:
        raise goal.shortfall(levels, counts, failures, goal.n)
    # Where the sample chose the stopping place, its own bound there may flatter. Only epsilon was tested.
    bound = goal.epsilon if i else float(bounds[0])
    return Proof(float(levels[i]), bound, int(counts[i]), int(failures[i]), [int(row[i]) for row in others])


def lowest_for_closed_loop(play: Play, goal: Goal, n_envs: int) -> Proof:
    """For episodes that the threshold changes, and not always for the better. Each level needs episodes of its own."""
    shares = zip(RISK_SHARES, _Looks(play, goal, n_envs).candidates(), strict=False)
    return _first_that_holds((_attempt(level, play, goal.n, goal.risk * share) for share, level in shares), goal)


class _Looks:
    """Small samples that decide which thresholds are worth a proof."""

    RUNGS, HALVINGS = 8, 3

    def __init__(self, play: Play, goal: Goal, n_envs: int) -> None:
        self._play, self._goal, self._first_look = play, goal, max(n_envs, 32)
        self._rates: dict[float, float] = {}
        self._values, _ = self._sample = _whole(play(goal.n_selection, math.inf))

    def _ladder(self) -> list[float]:
        levels = _levels(self._values)
        counts = _counts(levels, [self._sample])[0]
        needed = trials_needed(self._goal.epsilon, self._goal.risk * RISK_SHARES[0]) * len(self._values) / self._goal.n
        levels = levels[: max(1, int((counts >= needed).sum()))]
        # Where all starts are valued highly, the filter's threshold can still lie far below them.
        by_value = np.linspace(min(levels[0], 0), levels[-1], self.RUNGS)
        by_share = levels[np.linspace(0, len(levels) - 1, self.RUNGS).astype(int)]
        return np.unique(np.concatenate([by_value, by_share]).astype(np.float32)).tolist()

    def _is_promising(self, threshold: float) -> bool:
        """Whether a proof would pass with twice the failure rate that is seen. A hopeless look is cut short."""
        goal, drawn, count, failures = self._goal, 0, 0, 0
        in_proof = goal.n * float(np.mean(self._values >= threshold))
        while drawn < goal.n_selection:
            size = min(max(drawn, self._first_look), goal.n_selection - drawn)
            look = _attempt(threshold, self._play, size, goal.risk)
            drawn, count, failures = drawn + size, count + look.n_certified, failures + look.n_failures
            self._rates[threshold] = (failures + 1) / (count + 1)
            if (
                upper_bound(2 * failures * goal.n / goal.n_selection, in_proof, goal.risk * RISK_SHARES[0])
                > goal.epsilon
            ):
                return False
        return True

    def candidates(self) -> Iterator[float]:
        """Thresholds to prove, lowest first. If none looks promising, the best of them."""
        ladder, below, found = self._ladder(), None, False
        for rung in ladder:
            if not self._is_promising(rung):
                below = rung
                continue
            passed = [rung]
            for _ in range(self.HALVINGS if below is not None and not found else 0):
                middle = float(np.float32((below + passed[-1]) / 2))  # type: ignore[operator]
                if self._is_promising(middle):
                    passed.append(middle)
                else:
                    below = middle
            found = True
            yield from dict.fromkeys([passed[-1], passed[len(passed) // 2 - 1], rung])
        if not found:
            yield min(self._rates, key=self._rates.__getitem__)
