"""Whether episodes look like independent draws, as every bound and interval here takes them to be."""

import numpy as np
from scipy import special, stats

_CHANCE = 1e-9
"""How rarely the rank test may accuse an env whose episodes are independent."""
_BY_ENV = (
    "Each copy of the env repeats {what} of its own, so the episodes are not independent draws. Let every reset draw "
    "anew; to choose among fixed states, use with_starts."
)
SHARED = (
    "The copies of the env share their {what}, so the episodes are not independent draws. Give each copy a seed of "
    "its own, and draw noise for each: randn(num_envs, 1), and not randn(1)."
)


def repeats(marks: np.ndarray, envs: np.ndarray, rounds: np.ndarray, what: str) -> str | None:
    """The cause and the remedy, if equal marks gather in one env or one round. A mark tells episodes apart.

    A few fixed starts are no fault, as long as any episode is as likely to repeat any other.
    """
    labels = np.unique(marks, return_inverse=True, equal_nan=False)[1]
    if equal := _pairs(labels):
        for groups, message in ((rounds, SHARED), (envs, _BY_ENV)):
            expected = equal * _pairs(groups) / _pairs(np.zeros_like(groups))
            if _pairs(labels * (groups.max() + 1) + groups) > 1.5 * expected + 4 * expected**0.5 + 12:
                return message.format(what=what)
    return None


def resemblance(marks: np.ndarray, groups: np.ndarray, what: str) -> str | None:
    """The same if marks are only alike within each group, by the rank test of Kruskal and Wallis."""
    n = len(marks)
    if not np.isfinite(marks).all() or len(np.unique(marks)) <= max(n / 2, 1):
        return None
    ranks = stats.rankdata(marks)
    ranks, sizes = (ranks - ranks.mean()) / ranks.std(ddof=1), np.bincount(groups)
    between = (np.bincount(groups, ranks)[sizes > 0] ** 2 / sizes[sizes > 0]).sum()
    is_chance = special.chdtrc(max(np.count_nonzero(sizes) - 1, 1), between) >= _CHANCE
    return None if is_chance else SHARED.format(what=what)


def is_of_sharing(cause: str) -> bool:
    """Whether one copy of the env alone would give independent episodes."""
    return cause.startswith(SHARED.partition("{")[0])


def unexplained(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """What a linear fit leaves of some outputs, as a row for each. Noise stands out there, whatever the starts."""
    inputs, outputs = (table[:, :: -(-table.shape[1] // 32)].astype(float) for table in (inputs, outputs))
    inputs = np.column_stack([inputs - inputs.mean(0), np.ones(len(inputs))])
    return (outputs - inputs @ np.linalg.lstsq(inputs, outputs)[0]).T


def _pairs(labels: np.ndarray) -> float:
    """How many pairs of entries are equal."""
    counts = np.unique(labels, return_counts=True)[1].astype(float)
    return float((counts * (counts - 1)).sum() / 2)
