"""Shares as text that never rounds to a certainty."""

from decimal import Decimal


def exact_percent(share: float) -> str:
    """A share that a user chose, such as a confidence, with all its digits."""
    return f"{(100 * Decimal(repr(float(share)))).normalize():f}%"


def percent(share: float) -> str:
    """A measured share, to one decimal, or to as many as it takes not to read as none or all."""
    decimals = 1
    while 0 < share < 1 and round(100 * share, decimals) in (0, 100) and decimals < 14:
        decimals += 1
    return f"{share:.{decimals}%}"
