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
    "The copies of the env share their {what}, as they do when all have one seed, so the episodes are not independent "
    "draws. Give each copy a seed of its own."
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


def resemblance(marks: np.ndarray, envs: np.ndarray, rounds: np.ndarray, what: str) -> str | None:
    """The same for marks that are only alike, as noise makes repeats, by the rank test of Kruskal and Wallis."""
    n = len(marks)
    if not np.isfinite(marks).all() or len(np.unique(marks)) <= max(n / 2, 1):
        return None
    ranks = stats.rankdata(marks)
    ranks = (ranks - ranks.mean()) / ranks.std(ddof=1)
    for groups, message in ((rounds, SHARED), (envs, _BY_ENV)):
        sizes = np.bincount(groups)
        between = (np.bincount(groups, ranks)[sizes > 0] ** 2 / sizes[sizes > 0]).sum()
        if special.chdtrc(max(np.count_nonzero(sizes) - 1, 1), between) < _CHANCE:
            return message.format(what=f"{what}, or nearly the same ones,")
    return None


def _pairs(labels: np.ndarray) -> float:
    """How many pairs of entries are equal."""
    counts = np.unique(labels, return_counts=True)[1].astype(float)
    return float((counts * (counts - 1)).sum() / 2)
